"""tokenstream, the plain loop and zstd alone, as measurements for `isolation.Runner`."""

import io
import itertools
import json
import os
import tarfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import zstandard

from benchmarks import plain, timing, training
from benchmarks.corpus import BATCH_SIZE, SEQ_LEN, TRAINING_BATCH_SIZE, loss_mask
from benchmarks.timing import list_files, packed
from tokenstream import DataLoader, Mix, PackedDataset, ShardWriter, index


def write_tokenstream(documents, folder, shard_documents, format="tar.zst"):
    with ShardWriter(folder, format=format) as writer:
        for tokens in documents:
            writer.write_tokens(tokens)


def write_with_masks(documents, folder, shard_documents):
    rng = np.random.default_rng(0)
    with ShardWriter(folder) as writer:
        for tokens in documents:
            writer.write_tokens(tokens, loss_mask=loss_mask(len(tokens), rng))


def write_codec_shards(documents, folder, shard_documents):
    """As other programs write them: one zstd frame a shard, with no index."""
    numbered = enumerate(documents)
    for shard, segments in itertools.groupby(numbered, lambda pair: pair[0] // shard_documents):
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for number, codes in segments:
                video, index = f"video{number // 10:06d}", number % 10
                meta = {
                    "segment_idx": index,
                    "start_s": 10.0 * index,
                    "end_s": 10.0 * index + len(codes) / 50,
                    "duration_s": len(codes) / 50,
                    "num_chunks": 1,
                    "xcodec2_token_count": len(codes),
                    "video_id": video,
                    "language": "en",
                }
                npz = io.BytesIO()
                np.savez(npz, xcodec2=codes, _meta=np.frombuffer(json.dumps(meta).encode(), "u1"))
                _add(tar, f"segments/{video}/{index:06d}.npz", npz.getvalue())
            _add(tar, "manifest.json", json.dumps({"shard_id": shard}).encode())
        path = Path(folder, f"shard_1700000000_{shard:08x}.tar.zst")
        path.write_bytes(zstandard.compress(archive.getbuffer(), 3))


def _add(tar, name, data):
    info = tarfile.TarInfo(name)
    info.size = len(data)
    tar.addfile(info, io.BytesIO(data))


def tokenstream_loader(**options):
    def read(url, workers, cache, batch_size=BATCH_SIZE):
        data = PackedDataset(url, seq_len=SEQ_LEN, batch_size=batch_size, **options)
        return DataLoader(data, num_workers=workers)

    return read


def plain_loader(field):
    def read(url, workers, cache):
        shards = list_files(url, ".tar.zst")

        def documents():
            worker = torch.utils.data.get_worker_info()
            return plain.read_documents(shards[worker.id :: workers] if worker else shards, field)

        return packed(documents, workers)

    return read


WRITERS = {
    "tar.zst": write_tokenstream,
    "tar": partial(write_tokenstream, format="tar"),
    "masked": write_with_masks,
    "plain": plain.write,
    "codec": write_codec_shards,
}
LOADERS = {
    "concat-1": tokenstream_loader(packing="concat", order=1),
    "concat-2": tokenstream_loader(packing="concat", order=2),
    "best_fit-1": tokenstream_loader(packing="best_fit", order=1, overlong="split"),
    "best_fit-2": tokenstream_loader(packing="best_fit", order=2, overlong="split"),
    "plain": plain_loader("tokens"),
    "plain-codec": plain_loader("xcodec2"),
}


def write(name, **arguments):
    return timing.time_writer(WRITERS[name], **arguments)


def read(name, **arguments):
    return timing.time_loader(LOADERS[name], **arguments)


def train(names, url, steps):
    loaders = {name: partial(LOADERS[name], url, 0, None, TRAINING_BATCH_SIZE) for name in names}
    return training.time_steps(loaders, steps)


def read_mix(urls, tokens):
    def loader(url, workers, cache):
        mix = Mix([(url, weight) for weight, url in enumerate(urls, 1)], epoch_tokens=tokens)
        return DataLoader(PackedDataset(mix, seq_len=SEQ_LEN, batch_size=BATCH_SIZE, order=1))

    return timing.time_loader(loader, "")


def index_shards(url, cache):
    os.environ["TOKENSTREAM_CACHE"] = cache
    started = time.perf_counter()
    index(url)
    return {"seconds": time.perf_counter() - started}


def decompress(url):
    """The time that one core takes to decompress the shards, from memory into a small buffer."""
    shards = [Path(path).read_bytes() for path in list_files(url, ".tar.zst")]
    buffer = np.empty(1 << 20, np.uint8)
    cpu, started = time.process_time(), time.perf_counter()
    for shard in shards:
        reader = zstandard.ZstdDecompressor().stream_reader(shard, read_across_frames=True)
        while reader.readinto(buffer):
            pass
    return {"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - cpu}
