"""Shards as other programs write and read them: with tarfile, zstandard, json and NumPy alone."""

import gzip
import io
import json
import subprocess
import sys
import tarfile

import numpy as np
import zstandard

import tokenstream as ts
from tokenstream.formats.index.manifest import decode_manifest


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def npz(*, deflate=False, **arrays):
    (np.savez_compressed if deflate else np.savez)(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def json_array(value):
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def tar(members, format=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=format) as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def frames_at(data, cuts):
    edges = zip([0, *cuts], [*cuts, len(data)], strict=True)
    return b"".join(zstandard.compress(data[start:end]) for start, end in edges)


def frame_for_each_member(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return frames_at(data, [member.offset for member in archive][1:])


def frame_without_size(data):
    compressor = zstandard.ZstdCompressor(write_checksum=True).compressobj()
    return compressor.compress(data) + compressor.flush()


COMPRESSIONS = {
    "tar": bytes,
    "one_frame": zstandard.compress,
    "frame_without_size": frame_without_size,
    "frame_for_each_member": frame_for_each_member,
    "frames_anywhere": lambda data: frames_at(data, list(range(700, len(data), 700))),
    "gzip": lambda data: gzip.compress(data, mtime=0),
    "two_gzips": lambda data: b"".join(gzip.compress(d, mtime=0) for d in (data[:999], data[999:])),
}


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def make_documents(count, seed=0, prefix="doc", longest=40):
    rng = np.random.default_rng(seed)
    return {
        f"{prefix}{number:04d}": rng.integers(1, 65536, rng.integers(1, longest)).tolist()
        for number in range(count)
    }


def token_tar(documents):
    return tar({f"{k}.npz": npz(tokens=np.array(ids, np.uint16)) for k, ids in documents.items()})


def add_shard(folder, name, count=6, compress=zstandard.compress):
    """A foreign shard whose keys and tokens depend on its name. Returns its documents."""
    documents = make_documents(count, list(name.encode()), prefix=name)
    put(folder / f"{name}.tar.zst", compress(token_tar(documents)))
    return documents


def plain_members(data):
    """A shard's members by name, in order, read without tokenstream."""
    if data.startswith(b"\x28\xb5\x2f\xfd"):
        data = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read()
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def arrays(data):
    with np.load(io.BytesIO(data), allow_pickle=False) as stored:
        return dict(stored)


def files(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def rewrite_manifest(folder, edit):
    """Let `edit` change a folder's manifest in place, and store it with a valid checksum."""
    path = folder / "tokenstream.json"
    edit(manifest := decode_manifest(path.read_bytes(), "a test's"))
    path.write_bytes(manifest.encode())


def pieces(batches):
    """Each row's documents as (key, ids), without padding."""
    for batch in batches:
        for keys, ids, positions in zip(
            batch.sample_keys, batch["input_ids"].numpy(), batch["position_ids"], strict=True
        ):
            parts = np.split(ids, np.flatnonzero(positions == 0)[1:], axis=-1)
            yield from zip(keys, (part.tolist() for part in parts), strict=False)


def packed(source, seq_len=64, **options):
    """The documents that PackedDataset gives, by key. None may be longer than `seq_len`."""
    found = list(
        pieces(
            ts.PackedDataset(source, seq_len=seq_len, batch_size=4, packing="best_fit", **options)
        )
    )
    assert len(dict(found)) == len(found)
    return dict(found)


def sampled(source, field="tokens", **options):
    """The documents that SampleDataset gives, by key."""
    found = [
        (sample["__key__"], sample["npz"][field].reshape(-1).tolist())
        for sample in ts.SampleDataset(source, **options)
    ]
    assert len(dict(found)) == len(found)
    return dict(found)


def command(*arguments):
    """Run the CLI in a new process, which fails if it loads torch."""
    code = (
        "import atexit, os, sys; from tokenstream.cli import main; "
        "atexit.register(lambda: 'torch' in sys.modules and os._exit(99)); main()"
    )
    run = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(run, capture_output=True, text=True)
