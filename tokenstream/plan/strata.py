"""Concatenation in order 2: each lane reads one stratum of the source, a little at a time.

The stored tokens form a ring. Each pass cuts it, from a new starting point, into equal strata, one
for each lane. So the lanes sample the whole source evenly, however it is sorted or cut into shards.
A lane shuffles the runs of its stratum, the windows of each run, and the documents of each window.
Whatever a stratum's edge cuts stays at that edge, so no document is cut inside a row.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from tokenstream import kernels
from tokenstream.plan.lanes import lane_rows
from tokenstream.plan.shuffle import random_keys, seed_number, shuffle_between, spread
from tokenstream.plan.windows import Integers, Part, Pieces, Runs, Window, padded, slices_of

WINDOW_SIZE = 512 << 10
# A larger window comes from one huge document, and is read in several.
LARGEST_WINDOW = 16 << 20


def window_blocks(lengths: Integers, first_documents: Integers, memory: int) -> Integers:
    """The blocks at which a run's windows begin, and then the number of its blocks.

    `first_documents` has that of each block, and then the number of documents.
    """
    edges = np.append(0, np.cumsum(lengths, dtype=np.int64))[first_documents]
    count, total = slices_of(int(memory), WINDOW_SIZE), max(1, int(edges[-1]))
    middles = (edges[:-1] + edges[1:]) // 2
    numbers = np.minimum(middles * count // total, count - 1)
    return np.concatenate([[0], np.flatnonzero(np.diff(numbers)) + 1, [len(middles)]])


class StratifiedPass:
    def __init__(
        self,
        runs: Runs,
        seq_len: int,
        lanes: int,
        seed: tuple[int | str, ...],
        cuts_of: Callable[[int], Integers],
    ) -> None:
        """`cuts_of(run)` gives the tokens at which its windows begin, and then all of them."""
        self._runs = runs
        self._seq_len = seq_len
        self._lanes = lanes
        self._seed = seed
        self._cuts_of = cuts_of
        self._edges = np.concatenate([[0], np.cumsum(runs.tokens)])
        self._total = int(self._edges[-1])
        self.rows = -(-self._total // seq_len)

        # At a row's start, which keeps prepacked rows whole.
        self._ring_start = int(random_keys(1, *seed, "start")[0]) % self.rows * seq_len
        sizes = (self.rows // lanes + (np.arange(lanes) < self.rows % lanes)) * seq_len
        by_stratum = np.argsort(spread(lanes))
        self._stratum_start = np.empty(lanes, np.int64)
        self._stratum_start[by_stratum] = np.cumsum(sizes[by_stratum]) - sizes[by_stratum]

    def windows(self, lane: int, start: int, stop: int) -> Iterator[Window]:
        rows = lane_rows(self.rows, self._lanes, lane)
        lane_start, lane_stop = rows.start * self._seq_len, rows.stop * self._seq_len
        parts = self._parts(lane, lane_stop - lane_start)
        parts = parts[shuffle_between(len(parts), True, True, *self._seed, "lane", lane)]
        ends = lane_start + np.cumsum(parts[:, 2] - parts[:, 1])
        last = len(parts) - 1
        for number in range(min(last, int(np.searchsorted(ends, start, "right"))), len(parts)):
            part = Part(*parts[number].tolist())
            at = int(ends[number]) - (part.stop - part.start)
            if at >= stop:
                return
            for piece in self._divided(part, at, keep_first=number == 0, keep_last=number == last):
                end = at + piece.stop - piece.start
                if end == ends[-1]:
                    end = lane_stop  # The last stratum ends in padding.
                if end > start and at < stop:
                    yield Window(at, end, (piece,))
                at = end

    def arrange(self, window: Window, lengths: Sequence[Integers]) -> Pieces:
        (part,), seed = window.parts, seed_number(*self._seed, window.start)
        pieces = Pieces(*kernels.shuffle.shuffle_stretch(lengths[0], part.start, part.stop, seed))
        size = window.stop - window.start
        return pieces if size == part.stop - part.start else padded(pieces, size)

    def _parts(self, lane: int, size: int) -> Integers:
        """The lane's stratum in stored order, as rows of (run, start, stop)."""
        first = int(self._stratum_start[lane])
        size = min(size, self._total - first)
        start = (self._ring_start + first) % self._total
        parts = self._stored_parts(start, min(start + size, self._total))
        if start + size <= self._total:
            return parts
        return np.concatenate([parts, self._stored_parts(0, start + size - self._total)])

    def _stored_parts(self, start: int, stop: int) -> Integers:
        first, last = np.searchsorted(self._edges, [start + 1, stop]).tolist()
        runs = np.arange(first - 1, last)
        runs = runs[self._runs.tokens[runs] > 0]
        origins = self._edges[runs]
        low, high = np.maximum(start, origins), np.minimum(stop, self._edges[runs + 1])
        return np.stack([runs, low - origins, high - origins], axis=1)

    def _divided(self, part: Part, at: int, *, keep_first: bool, keep_last: bool) -> Iterator[Part]:
        """A run's part as windows, in the order of reading. `at` is its place in the pass."""
        inside = {cut for cut in self._cuts_of(part.run).tolist() if part.start < cut < part.stop}
        cuts = [part.start, *sorted(inside), part.stop]
        order = shuffle_between(len(cuts) - 1, keep_first, keep_last, *self._seed, "run", at)
        memory, tokens = int(self._runs.memory[part.run]), int(self._runs.tokens[part.run])
        for number in order.tolist():
            start, stop = cuts[number : number + 2]
            inner: Sequence[int] = ()
            if (stop - start) * memory > LARGEST_WINDOW * tokens:
                step = -(-WINDOW_SIZE * tokens // (memory * self._seq_len)) * self._seq_len
                inner = range(start + step - at % self._seq_len, stop, step)
            for low, high in pairwise([start, *inner, stop]):
                yield Part(part.run, low, high)
            at += stop - start
