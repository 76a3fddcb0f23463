"""The samples that seeds are made of, and a data set of them that targets alter and then read."""

import gzip
import json
import os
import shutil
import struct
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import tokenstream as ts
from tokenstream.formats.index.manifest import MANIFEST_NAME, digest

SAMPLES = [
    {"__key__": "a", "npz": {"tokens": np.arange(5, dtype="u2"), "grid": np.ones((2, 3), "u1")}},
    {"__key__": "b/é", "json": {"tokens": [7, 8, 9], "language": "en"}, "txt": "some text"},
    {"__key__": "c", "tokens.npy": np.arange(4, dtype="i4").reshape(1, 4)},
]


class DataSet:
    def __init__(self, folder: Path, format: str) -> None:
        self.folder = folder
        if format == "pretokenized":
            pretokenized(folder)
            for name in ("c.npy", "c.csv.gz"):  # Beside an npy file, the others would not count.
                (folder / name).unlink()
            ts.index(folder)
        else:
            with ts.ShardWriter(folder, format=format, eos_id=1) as writer:
                for sample in SAMPLES:
                    writer.write(sample)
        self.manifest = json.loads((folder / MANIFEST_NAME).read_bytes())
        del self.manifest["checksum"]

    def read_with(self, manifest: bytes) -> list[Any]:
        """What each reader gives under this manifest, if it does not refuse."""
        (self.folder / MANIFEST_NAME).write_bytes(manifest)
        shutil.rmtree(os.environ["TOKENSTREAM_CACHE"], ignore_errors=True)
        source, results = self.folder, []
        tokens = ts.Source(source, field="tokens")
        for read in (
            lambda: ts.SampleDataset(source),
            lambda: ts.PackedDataset(tokens, seq_len=8, packing="concat", lanes=1, threads=1),
            lambda: ts.PackedDataset(tokens, seq_len=8, packing="best_fit", order=2, threads=1),
            lambda: ts.PackedDataset(tokens, seq_len=8, packing="concat", order=2, threads=1),
            lambda: [ts.inspect(source), ts.verify(source)],
        ):
            with suppress(ts.TokenstreamError):
                results.append(list(islice(read(), 4)))
        return results


def pretokenized(folder: Path) -> dict[str, bytes]:
    """Three documents as Megatron, datatrove, Dolma and llm.c store them."""
    ids, lengths = np.array([9, 1, 2, 9, 9, 3, 4, 5], "<u2").tobytes(), np.array([3, 1, 4])
    ends = np.cumsum(lengths)
    megatron = lengths.astype("<i4"), 2 * (ends - lengths), np.arange(4)
    files = {
        **dict.fromkeys(("a.bin", "b.ds", "c.npy"), ids),
        "a.idx": b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 3, 4) + b"".join(map(bytes, megatron)),
        "b.ds.index": ends.tobytes(),
        "b.ds.loss": bytes([1] * 8),
        "b.ds.metadata": b"gpt2|2\n8\n8 T",
        "c.csv.gz": gzip.compress(b"0,3,a,s,1\r\n3,4,b,s,2\r\n4,8,c,s,3\r\n"),
        "d.bin": struct.pack("<3I", 20240520, 1, 8).ljust(1024, b"\0") + ids,
    }
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return files


def with_checksum(body: dict[str, Any]) -> bytes:
    body = {name: value for name, value in body.items() if name != "checksum"}
    return json.dumps({**body, "checksum": digest(body)}).encode()
