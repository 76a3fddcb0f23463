"""The baseline: what one writes with tarfile, zstandard and NumPy alone."""

import io
import itertools
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import fsspec
import numpy as np
import torch
import zstandard

from benchmarks.corpus import BATCH_SIZE, SEQ_LEN


def write(
    documents: Iterable[np.ndarray], folder: str | Path, shard_documents: int = 10_000
) -> list[str]:
    """One `np.savez` member for each document, in one-frame tar.zst shards. Returns their paths."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    paths = []
    for shard, members in itertools.groupby(
        enumerate(documents), lambda numbered: numbered[0] // shard_documents
    ):
        paths.append(f"{folder}/shard-{shard:05d}.tar.zst")
        with (
            open(paths[-1], "wb") as file,
            zstandard.ZstdCompressor(level=3).stream_writer(file) as stream,
            tarfile.open(fileobj=stream, mode="w|") as tar,
        ):
            for number, tokens in members:
                npz = io.BytesIO()
                np.savez(npz, tokens=tokens)
                info = tarfile.TarInfo(f"{number:09d}.npz")
                info.size = npz.tell()
                npz.seek(0)
                tar.addfile(info, npz)
    return paths


def read_documents(
    shards: Iterable[str], field: str = "tokens", storage_options: dict | None = None
) -> Iterator[np.ndarray]:
    """The documents of tar.zst shards on any fsspec URL, in stored order."""
    for url in shards:
        with (
            fsspec.open(url, "rb", **(storage_options or {})) as file,
            zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True) as stream,
            tarfile.open(fileobj=stream, mode="r|") as tar,
        ):
            for member in tar:
                if member.name.endswith(".npz"):
                    yield np.load(io.BytesIO(tar.extractfile(member).read()))[field].ravel()


def pack(
    documents: Iterable[np.ndarray], batch_size: int = BATCH_SIZE, seq_len: int = SEQ_LEN
) -> Iterator[dict[str, torch.Tensor]]:
    """Join documents and cut them into batches. Peers with no packer of their own use this too."""
    size = batch_size * seq_len
    pieces, held = [], 0
    for tokens in documents:
        while held + len(tokens) >= size:
            yield _batch([*pieces, tokens[: size - held]], batch_size, seq_len)
            tokens, pieces, held = tokens[size - held :], [], 0
        pieces.append(tokens)
        held += len(tokens)
    if held:
        batch = _batch([*pieces, np.zeros(size - held, pieces[0].dtype)], batch_size, seq_len)
        batch["labels"].view(-1)[held:] = -100
        yield batch


def _batch(pieces: list[np.ndarray], batch_size: int, seq_len: int) -> dict[str, torch.Tensor]:
    ids = np.concatenate(pieces, dtype=np.int64)
    ends = np.cumsum([len(piece) for piece in pieces])
    starts = np.union1d(ends[ends < len(ids)], np.arange(0, len(ids), seq_len))
    positions = np.arange(len(ids))
    positions -= np.repeat(starts, np.diff(starts, append=len(ids)))
    labels = ids.copy()
    labels[starts] = -100
    arrays = {"input_ids": ids, "labels": labels, "position_ids": positions}
    return {name: torch.from_numpy(a.reshape(batch_size, seq_len)) for name, a in arrays.items()}


def loop(
    shards: Iterable[str], field: str = "tokens", storage_options: dict | None = None
) -> Iterator[dict[str, torch.Tensor]]:
    """The plain loop: packed batches, unshuffled."""
    return pack(read_documents(shards, field, storage_options))
