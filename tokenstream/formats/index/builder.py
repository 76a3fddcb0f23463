"""A shard's index file, and the builder that cuts blocks into runs while it is written or scanned.

The file is a magic number, a version, each run's table, then the shard's own metadata as JSON.
That of a pretokenized file ends in the checksums of its files instead.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from tokenstream.errors import DamagedError, check_version
from tokenstream.formats import layouts
from tokenstream.formats.index.encoding import Block, encode_table
from tokenstream.formats.index.manifest import FieldSummary, RunColumns, ShardEntry, checksum
from tokenstream.formats.index.table import RunTable

VERSION = 1
BLOCK_SIZE = 512 << 10  # plain bytes after which a block ends, at the next sample boundary
RUN_PAYLOAD = 4352 << 10  # likewise for a run, at the next block boundary

_RUN_PLAIN_SIZE = 32 << 20  # ends a run of tiny samples, which is mostly tar headers
_MAGIC = b"TSINDEX\0"
_HEADER_SIZE = len(_MAGIC) + 4


def table_ranges(shard: ShardEntry) -> list[tuple[int, int]]:
    """Where each run's table lies in the index file."""
    return list(pairwise(accumulate(shard["runs"]["table_size"], initial=_HEADER_SIZE)))


def check_index(data: bytes, shard: ShardEntry, label: str) -> None:
    if data.startswith(_MAGIC):
        version = int.from_bytes(data[len(_MAGIC) : _HEADER_SIZE], "little")
        check_version(f"The index {label}", version, VERSION)
    if checksum(data) != shard["index"]:
        raise DamagedError(
            f"The index {label} of the shard {shard['name']} fails its checksum. "
            "Restore it from a copy, or remove it and run `tokenstream index` on the folder."
        )


def shard_metadata(data: bytes, shard: ShardEntry) -> bytes:
    """The bytes of the shard's `manifest.json` member, if it has one."""
    return data[_HEADER_SIZE + sum(shard["runs"]["table_size"]) :]


def encode_index(tables: Sequence[bytes], rest: bytes = b"") -> bytes:
    return b"".join((_MAGIC, VERSION.to_bytes(4, "little"), *tables, rest))


class IndexBuilder:
    """Call `add_block` until `run_is_full`, then `end_table` and `end_run`; at last, `finish`."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._payload = self._plain_size = 0
        self._tables: list[bytes] = []
        self._runs = RunColumns(
            size=[], checksum=[], samples=[], payload=[], table_size=[], table_at=[]
        )
        self._fields: dict[str, FieldSummary] = {}
        self._all_packed_json = True

    @property
    def run_is_full(self) -> bool:
        return self._payload >= RUN_PAYLOAD or self._plain_size >= _RUN_PLAIN_SIZE

    @property
    def run_is_empty(self) -> bool:
        return not self._blocks

    def add_block(self, block: Block) -> None:
        self._blocks.append(block)
        self._payload += block.samples.payload
        self._plain_size += block.plain_size

    def end_table(self) -> bytes:
        table = encode_table(self._blocks)
        self._summarise_fields(RunTable(table, "A new index"))
        self._tables.append(table)
        self._runs["samples"].append(sum(len(block.samples) for block in self._blocks))
        self._runs["payload"].append(self._payload)
        self._runs["table_size"].append(len(table))
        self._all_packed_json = self._all_packed_json and all(
            layouts.is_packed_key(key) for block in self._blocks for key in block.samples.keys
        )
        self._blocks, self._payload, self._plain_size = [], 0, 0
        return table

    def end_run(self, size: int, run_checksum: str, table_at: int | None = None) -> None:
        self._runs["size"].append(size)
        self._runs["checksum"].append(run_checksum)
        if table_at is not None:
            self._runs["table_at"].append(table_at)

    def finish(
        self, name: str, size: int, container: str, metadata: bytes | None = None
    ) -> tuple[ShardEntry, bytes]:
        """The shard's entry in a manifest, and its index file."""
        data = encode_index(self._tables, metadata or b"")
        rows = self._fields.get(layouts.PACKED_IDS)
        packed = self._all_packed_json and rows is not None and rows["json"]
        entry = ShardEntry(
            name=name,
            size=size,
            container=container,
            index=checksum(data),
            layout=layouts.PACKED_JSON if packed else "",
            version="",
            runs=self._runs,
            fields=self._fields,
        )
        return entry, data

    def _summarise_fields(self, table: RunTable) -> None:
        for summary in self._fields.values():
            summary["values"].append(0)
        for field in dict.fromkeys(kind.field for kind in table.kinds):
            values = [0] * (len(self._tables) + 1)
            new = FieldSummary(dtypes=[], json=False, flat=True, samples=0, values=values)
            summary, arrays = self._fields.setdefault(field, new), table.arrays(field)
            kinds = [table.kinds[kind] for kind in np.bincount(arrays.kind).nonzero()[0].tolist()]
            summary["dtypes"] = sorted({*summary["dtypes"], *(kind.dtype for kind in kinds)})
            summary["json"] |= any(kind.storage == "json" for kind in kinds)
            summary["flat"] &= bool((arrays.shape[:, :-1] == 1).all())
            summary["samples"] += len(arrays.sample)
            summary["values"][-1] = int(arrays.shape.prod(axis=1).sum())
