"""Small ASR sets in which the samples of each clip are fixed by its text."""

import io
import json
import tarfile
import zlib

import numpy as np
import soundfile

RATE = 8000


def samples_of(text, seconds):
    rng = np.random.default_rng(zlib.crc32(text.encode()))
    return rng.integers(-9000, 9000, round(seconds * RATE)).astype(np.int16)


def encode(samples, kind="FLAC", rate=RATE, **options):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=kind, **options)
    return file.getvalue()


def write_tar(path, members, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def read_tar(path):
    with tarfile.open(path) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines), "utf-8")
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def clip(name, text, seconds=0.5, kind="FLAC", **fields):
    """A manifest line and its file."""
    line = {"audio_filepath": name, "duration": seconds, "text": text, **fields}
    return line, encode(samples_of(text, seconds), kind)


def nemo_set(folder, shards=2, per_shard=6, label="clip", kind="FLAC"):
    """NeMo's own layout, with combined and sharded manifests. Returns the lines."""
    every = []
    for shard in range(shards):
        clips = [
            clip(
                f"{label}_{n}.flac", f"{label} {n}", (2 + n * 7 % 9) / 10, kind, shard_id=shard, n=n
            )
            for n in range(shard * per_shard, (shard + 1) * per_shard)
        ]
        write_tar(folder / f"audio_{shard}.tar", {c["audio_filepath"]: data for c, data in clips})
        lines = [line for line, _ in clips]
        write_lines(folder / "sharded_manifests" / f"manifest_{shard}.json", lines)
        every += lines
    write_lines(folder / "tarred_audio_manifest.json", every)
    return every


def sequential_set(folder, shards=3, per_shard=3):
    """The older layout: the same names in every tar, and wav called .flac. Returns the lines."""
    every = []
    for shard in range(shards):
        clips = [
            clip(f"{n:06d}.flac", f"shard {shard} clip {n}", kind="WAV") for n in range(per_shard)
        ]
        name = f"shard_{shard:05d}"
        write_tar(folder / f"{name}.tar", {line["audio_filepath"]: data for line, data in clips})
        write_lines(folder / f"{name}.jsonl", [line for line, _ in clips])
        every += [line for line, _ in clips]
    return every


def item(folder, **more):
    """An `input_cfg` item for a `nemo_set` of two shards."""
    return {
        "type": "nemo_tarred",
        "manifest_filepath": f"{folder}/tarred_audio_manifest.json",
        "tarred_audio_filepaths": f"{folder}/audio__OP_0..1_CL_.tar",
        **more,
    }


def texts(lines):
    return sorted(line["text"] for line in lines)


def clips_of(batches):
    """(text, 16-bit samples) of each clip that is not filler."""
    return [
        (text, (batch.audio[row, : batch.audio_lengths[row]].numpy() * 32768).astype(np.int16))
        for batch in batches
        for row, text in enumerate(batch.text)
        if batch.weights[row]
    ]


def paired_texts(batches):
    """The sorted texts, having checked that each came with its own audio."""
    clips = clips_of(batches)
    for text, samples in clips:
        assert len(samples), text
        assert np.array_equal(samples, samples_of(text, len(samples) / RATE)), text
    return sorted(text for text, _ in clips)
