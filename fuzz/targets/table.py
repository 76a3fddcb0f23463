"""A run's table, as JSON with a list for each column. One that is accepted is read with its run."""

import json
from pathlib import Path

import numpy as np
import zstandard

from fuzz.samples import DataSet, with_checksum
from fuzz.targets import BaseTarget
from tokenstream.formats import npy
from tokenstream.formats.index.builder import table_ranges
from tokenstream.formats.index.manifest import checksum, index_name
from tokenstream.formats.index.table import RunTable, check_table

TEXTS = ("header", "keys", "meta")


def encode(columns: dict[str, object]) -> bytes:
    arrays = []
    for name, values in columns.items():
        if name in TEXTS:
            array = np.frombuffer(json.dumps(values).encode(), np.uint8)
        else:
            array = np.array(values, np.uint64)
            array = array.astype(np.min_scalar_type(array.max(initial=0)))
        arrays.append((name, array))
    return zstandard.compress(npy.write_npz(arrays))


class Target(BaseTarget):
    takes_json = True

    def __init__(self, scratch: Path) -> None:
        super().__init__(scratch)
        self._set = DataSet(scratch / "set", "tar")  # A plain tar holds no copy of its table.
        (self._entry,) = self._set.manifest["shards"]
        self._index_path = self._set.folder / index_name(self._entry)
        index = self._index_path.read_bytes()
        ((start, end),) = table_ranges(self._entry)
        self._head, self._table = index[:start], index[start:end]

    def seeds(self) -> list[bytes]:
        stored = npy.read_npz(zstandard.decompress(self._table), "t")
        columns = {
            name: json.loads(bytes(array.data)) if name in TEXTS else array.load("t").tolist()
            for name, array in stored.items()
        }
        return [json.dumps(columns).encode()]

    def run(self, data: bytes) -> object:
        try:
            frame = encode(json.loads(data))
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            frame = zstandard.compress(data)
        check_table(RunTable(frame, "t"), self._entry, 0, "t")
        index = self._head + frame
        self._entry["index"], self._entry["runs"]["table_size"] = checksum(index), [len(frame)]
        self._index_path = self._index_path.rename(self._set.folder / index_name(self._entry))
        self._index_path.write_bytes(index)
        return self._set.read_with(with_checksum(self._set.manifest))
