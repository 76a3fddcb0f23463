"""The samples that seeds are made of, and a data set of them that targets alter and then read."""

import json
import os
import shutil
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


def with_checksum(body: dict[str, Any]) -> bytes:
    body = {name: value for name, value in body.items() if name != "checksum"}
    return json.dumps({**body, "checksum": digest(body)}).encode()
