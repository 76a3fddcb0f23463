"""Flat files in fixed ranges, whose documents are found when a range is read.

A document that crosses the edge of a range is two pieces with one key, as at the end of a row.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenstream.catalog.catalog import Run
from tokenstream.catalog.containers.base import FetchedRun
from tokenstream.catalog.containers.flat import Flat, FlatRun, pretokenized
from tokenstream.catalog.listing import Shard
from tokenstream.catalog.pretokenized.boundaries import StoredIndex, read_ids
from tokenstream.catalog.pretokenized.layout import PretokenizedFile
from tokenstream.catalog.pretokenized.outline import run_range, tokens_in_a_block
from tokenstream.catalog.skipping import SKIPPABLE
from tokenstream.formats.index.table import Integers, RunTable
from tokenstream.formats.tokens.columns import Values
from tokenstream.formats.tokens.table import DocumentTable, Placement

_LOOK_BACK = 4096  # tokens before a block that come with it, to find its first document's start


class Pieces(Flat):
    def table_without_index(self, run: Run) -> RunTable:
        file = pretokenized(run.shard)
        blocks = run_range(file, run.number)
        edges = np.array([*blocks, blocks.stop])
        if not file.ends:
            starts = edges[:-1]
            return _table(file, edges, starts, starts, starts, is_outline=bool(file.delimiter))
        index = StoredIndex(file, partial(self.read_range, run.shard))
        first, starts = index.covering(blocks.start, blocks.stop)
        # With all of the run's documents known, a block can begin with one if that is near.
        nearest = np.append(starts, blocks.stop)[starts.searchsorted(edges[1:-1])]
        edges[1:-1] = np.where(nearest < edges[2:], nearest, edges[1:-1])
        cuts = np.union1d(edges[:-1], starts[1:])
        owners = starts[1:].searchsorted(cuts, "right")
        return _table(file, edges, cuts, starts[owners], first + owners)

    def fetch_part(
        self, run: Run, table: RunTable, blocks: range, around: range, *, salvage: bool
    ) -> FetchedRun:
        if not table.is_outline:
            return super().fetch_part(run, table, blocks, around, salvage=salvage)
        shard, file = run.shard, pretokenized(run.shard)
        firsts = run_range(file, run.number)
        edges = [*firsts, firsts.stop]
        cuts = [np.array([start]) for start in firsts]
        numbers = cuts.copy()

        def read(block: int) -> Values:
            values, cuts[block], numbers[block] = self._search(shard, *edges[block : block + 2])
            return values

        found = self.each_block(read, blocks, salvage)
        starts = np.concatenate(numbers)
        known = _table(file, np.array(edges), np.concatenate(cuts), starts, starts)
        return FlatRun(shard, known, found, partial(self.read_block, run, known.placement))

    def _search(self, shard: Shard, start: int, stop: int) -> tuple[Values, Integers, Integers]:
        """A block's values; where its pieces begin; and where their documents do."""
        file = pretokenized(shard)
        assert file.delimiter
        back = min(start, _LOOK_BACK)
        try:
            values = self.read_values(shard, file.offsets_of(start), -back, stop - start)
        except SKIPPABLE:  # It may be the neighbour that is damaged, which its own reader tells.
            values, back = self.read_values(shard, file.offsets_of(start), 0, stop - start), 0
        starts = file.delimiter.starts(values[0]) + (start - back)
        first, last = starts.searchsorted([start + 1, stop]).tolist()
        cuts = np.append(start, starts[first:last])
        numbers = cuts.copy()
        if first:
            numbers[0] = starts[first - 1]
        elif last or stop - start < tokens_in_a_block(file):
            numbers[0] = self._start_before(shard, start, back)
        return [column[back:] for column in values], cuts, numbers

    def _start_before(self, shard: Shard, start: int, searched: int) -> int:
        """Of the document at `start`. If that began over a block before, the piece's own."""
        file, read = pretokenized(shard), partial(self.read_range, shard)
        assert file.delimiter
        while 0 < searched < min(start, tokens_in_a_block(file)):
            high, searched = start - searched, min(start, tokens_in_a_block(file), 4 * searched)
            try:
                ids = read_ids(file, read, start - searched, high)
            except SKIPPABLE:
                return start
            if len(starts := file.delimiter.starts(ids)):
                return start - searched + int(starts[-1])
        return 0 if searched == start else start


def _table(
    file: PretokenizedFile,
    edges: Integers,
    cuts: Integers,
    starts: Integers,
    numbers: NDArray[Any],
    *,
    is_outline: bool = False,
) -> DocumentTable:
    """`edges` are those of the blocks, and `cuts` the starts of the pieces, which include them.

    `starts` and `numbers` are those of each piece's document.
    """
    firsts, listed = cuts.searchsorted(edges).tolist(), edges.tolist()
    counts = [stop - start for start, stop in pairwise(firsts)]
    placement = Placement(
        starts=cuts - edges[:-1].repeat(counts),
        lengths=np.append(cuts[1:], listed[-1]) - cuts,
        numbers=numbers,
        block_samples=counts,
        block_tokens=[stop - start for start, stop in pairwise(listed)],
        block_at=[file.offsets_of(start) for start in listed[:-1]],
    )
    table = DocumentTable(placement, file.kinds, file.key_prefix)
    table.is_outline, table.tokens_before = is_outline, cuts - starts
    return table
