"""Tables that pyarrow has to decode: Parquet, and Arrow that is compressed."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate

import numpy as np

from tokenstream.catalog.catalog import Run
from tokenstream.catalog.containers.base import Container, FetchedRun, check_run, table_label
from tokenstream.catalog.containers.flat import FlatRun, check_totals, pretokenized
from tokenstream.catalog.containers.sequential import RunsInOrder
from tokenstream.catalog.pretokenized import tables
from tokenstream.formats.index.table import RunTable, inconsistent
from tokenstream.formats.tokens.columns import Values
from tokenstream.formats.tokens.table import DocumentTable, decode_placement
from tokenstream.storage import Storage


class Decoded(Container):
    """The runs of a row group are read in order, as those of a gzip are."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self._runs = RunsInOrder(storage, partial(_plain_bytes, storage))

    def parse_table(self, run: Run, data: bytes | memoryview) -> RunTable:
        file, label = pretokenized(run.shard), table_label(run.shard)
        placement = decode_placement(data, 1, label)
        check_totals(run, placement)
        start, stop = run.byte_range
        if sum(placement.block_tokens) * file.bytes_per_token != stop - start:
            raise inconsistent(label, f"the blocks of run {run.number} do not fill it")
        return DocumentTable(placement, file.kinds, file.key_prefix)

    def fetch(self, run: Run, table: Callable[[], RunTable], *, salvage: bool) -> FetchedRun:
        found, dtype = table(), tables.record_dtype(pretokenized(run.shard))
        assert isinstance(found, DocumentTable)
        records = np.frombuffer(self._runs.checked(run, partial(check_run, run)), dtype)
        edges = [0, *accumulate(found.placement.block_tokens)]

        def read(block: int, start: int = 0, stop: int | None = None) -> Values:
            own = records[edges[block] : edges[block + 1]][start:stop]
            return [np.ascontiguousarray(own[name]) for name in dtype.names or ()]

        return FlatRun(run.shard, found, {}, read, are_combined=True)


def _plain_bytes(storage: Storage, run: Run) -> Iterator[bytes]:
    restarts = {first: rest for first, *rest in run.shard.entry.get("restarts", [])}
    group, row = restarts.get(run.number, (0, 0))
    return tables.plain_bytes(storage, pretokenized(run.shard), group, row)
