"""One of a pretokenized file's partners, headers or stored tables. The first byte says which."""

import gzip
import json
import os
import shutil
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

import tokenstream as ts
from fuzz.samples import pretokenized
from fuzz.targets import BaseTarget
from tokenstream.catalog.pretokenized import views
from tokenstream.formats import compression, npy
from tokenstream.formats.tokens.table import decode_placement

# The file that is replaced, and the source that reads it.
_FILES = (
    ("a.idx", "a"),
    ("b.ds.index", "b.ds"),
    ("b.ds.metadata", "b.ds"),
    ("c.csv.gz", "c.npy"),
    ("d.bin", "d.bin"),
)
_COLUMNS = ("gaps", "lengths", "block_samples", "block_at", "first")


class Target(BaseTarget):
    def __init__(self, scratch: Path) -> None:
        super().__init__(scratch)
        self._folder = scratch / "files"
        self._stored = pretokenized(self._folder)

    def seeds(self) -> list[bytes]:
        stored = self._stored | {"c.csv.gz": gzip.decompress(self._stored["c.csv.gz"])}
        table = json.dumps([[0, 1], [3, 4], [2], [0], [0]]).encode()
        found = [*(stored[name] for name, _ in _FILES), table]
        return [bytes([number]) + data for number, data in enumerate(found)]

    def run(self, data: bytes) -> object:
        if not data or data[0] >= len(_FILES):
            return _read_table(data[1:])
        (name, url), data = _FILES[data[0]], data[1:]
        (self._folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        shutil.rmtree(os.environ["TOKENSTREAM_CACHE"], ignore_errors=True)
        source = ts.Source(self._folder / url, delimiter_id=9 if name == "d.bin" else None)
        usual, results = views.FEW_TOKENS, []
        try:
            for views.FEW_TOKENS in (0, usual):
                with suppress(ts.TokenstreamError):
                    results += islice(ts.PackedDataset(source, seq_len=8, order=2, threads=1), 4)
        finally:
            views.FEW_TOKENS = usual
            (self._folder / name).write_bytes(self._stored[name])
        return results


def _read_table(text: bytes) -> object:
    try:
        columns = [np.array(column, np.uint64) for column in json.loads(text)]
    except (ValueError, TypeError, OverflowError, RecursionError):
        return None
    entries = [("meta", np.frombuffer(b"null", np.uint8)), *zip(_COLUMNS, columns, strict=False)]
    return decode_placement(compression.compress_frame(npy.write_npz(entries), 1), 1, "t")
