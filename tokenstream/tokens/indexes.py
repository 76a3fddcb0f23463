"""What the tables say of a source's runs, kept while windows need it."""

import copy
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from tokenstream.catalog.runs import SKIPPABLE, RunReader
from tokenstream.formats.index.table import Integers, RunTable
from tokenstream.plan.strata import window_blocks
from tokenstream.plan.windows import Part
from tokenstream.runtime.sharing import SharedValues
from tokenstream.tokens.documents import Documents, find_documents, first_documents, kept_samples
from tokenstream.tokens.source import TokenSource

_TABLE_BYTES_KEPT = 64 << 20
_INDEXED_SAMPLES_KEPT = 60_000  # about 200 bytes each
_FILTERED_SAMPLES_KEPT = 32 << 20


class IndexedRun:
    """A run's table, and the documents that a source finds in it."""

    def __init__(
        self, source: TokenSource, run: int, table: RunTable, documents: Documents
    ) -> None:
        self._source = source
        self._run = run
        self.table = table
        self.documents = documents

    @cached_property
    def excluded(self) -> NDArray[np.bool_]:
        """For each sample."""
        if not (keys := self._source.excluded_keys):
            return np.zeros(self.table.sample_count, bool)
        return np.array([key in keys for key in self.table.keys], bool)

    @cached_property
    def window_blocks(self) -> Integers:
        """Order 2 reads a run in windows of these blocks: the first of each, and then the count."""
        if not self._source.catalog.run(self._run).shard.has_ranges:
            return np.array([0, len(self.table.block_size)])
        memory = self._source.runs.memory[self._run]
        return window_blocks(self.documents.length, self._first_documents, memory)

    @cached_property
    def _first_documents(self) -> Integers:
        return first_documents(self.table, self.documents)

    @cached_property
    def _ends(self) -> Integers:
        return np.cumsum(self.documents.length)

    def window_cuts(self) -> Integers:
        """The tokens at which those windows begin, and then all of them."""
        return np.append(0, self._ends)[self._first_documents[self.window_blocks]]

    def blocks_of(self, part: Part) -> range:
        """The blocks that hold a part of order 2."""
        first, last = part.start, part.stop - 1
        if self._source.spec.packing != "best_fit":
            first, last = np.searchsorted(self._ends, [first, last], "right").tolist()
        samples = self.documents.arrays.sample[[first, last]]
        first, last = self.table.sample_block[samples].tolist()
        return range(first, last + 1)

    def window_around(self, blocks: range) -> range:
        first, last = blocks[0], blocks[-1]
        low, high = np.searchsorted(self.window_blocks, [first, last], "right").tolist()
        return range(self.window_blocks[low - 1], self.window_blocks[high])


class RunIndexes:
    """Safe to share between threads. Make one in each process."""

    def __init__(self, *, skips: bool = False) -> None:
        self._skips = skips
        self._readers: dict[int, RunReader] = {}
        self._tables = SharedValues[RunTable](_TABLE_BYTES_KEPT, lambda table: table.size)
        self._runs = SharedValues[IndexedRun](
            _INDEXED_SAMPLES_KEPT, lambda run: run.table.sample_count
        )
        # Filtering takes Python for each sample, so its result outlives the decoded table.
        self._kept_samples = SharedValues[NDArray[np.bool_]](_FILTERED_SAMPLES_KEPT, len)

    def reader(self, source: TokenSource) -> RunReader:
        if (key := id(source.storage)) not in self._readers:
            self._readers.setdefault(key, RunReader(source.storage))
        return self._readers[key]

    def get(self, source: TokenSource, run: int) -> IndexedRun:
        def make() -> IndexedRun:
            table = self._tables.get((source, run), partial(self._table, source, run))
            # What is looked up in a table stays with it, and is several times its size.
            return self.index(source, run, copy.copy(table))

        return self._runs.get((source, run), make)

    def index(self, source: TokenSource, run: int, table: RunTable) -> IndexedRun:
        label, kept = source.catalog.run(run).label, None
        if source.spec.filter:
            kept = self._kept_samples.get(
                (source, run), partial(kept_samples, table, source.spec, label)
            )
        return IndexedRun(source, run, table, find_documents(table, source.spec, label, kept))

    def window_cuts(self, source: TokenSource, run: int) -> Integers:
        try:
            return self.get(source, run).window_cuts()
        except SKIPPABLE:
            if not self._skips:
                raise
            return np.array([0, source.runs.tokens[run]])  # Loading this window counts the loss.

    def _table(self, source: TokenSource, number: int) -> RunTable:
        run, reader = source.catalog.run(number), self.reader(source)
        try:
            return reader.table(run)
        except SKIPPABLE:
            if not self._skips or not run.shard.entry["runs"]["table_at"]:
                raise
            return reader.fetch(run).table  # The shard has a copy.
