"""Concatenation in order 1: documents end to end, cut into rows. Run totals locate any row."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from tokenstream.plan.lanes import lane_rows
from tokenstream.plan.shuffle import random_keys, shuffle_between
from tokenstream.plan.windows import (
    Integers,
    Part,
    Pieces,
    Runs,
    Seed,
    Window,
    padded,
    slices_of,
    window_numbers,
)

# A run that two windows share is shuffled only within stretches of this many tokens before it is
# cut, so that each window decompresses little more than its own blocks.
_STRETCH = 1 << 16


class ConcatPass:
    def __init__(self, runs: Runs, seq_len: int, lanes: int, window_size: int, seed: Seed) -> None:
        self._seq_len = seq_len
        self._lanes = lanes
        self._window_size = window_size
        self._seed = seed
        self._order = runs.order(seed)
        self._memory = runs.memory[self._order]
        self._edges = np.concatenate([[0], np.cumsum(runs.tokens[self._order])])
        self.rows = -(-int(self._edges[-1]) // seq_len)

    def windows(self, lane: int, start: int, stop: int) -> Iterator[Window]:
        cuts = self._lane_cuts(lane)
        for number in range(np.searchsorted(cuts, start, "right") - 1, np.searchsorted(cuts, stop)):
            for low, high in pairwise(self._slice_cuts(int(cuts[number]), int(cuts[number + 1]))):
                if high > start and low < stop:
                    yield Window(low, high, self._parts(low, high))

    def arrange(self, window: Window, lengths: Sequence[Integers]) -> Pieces:
        taken, first = [], 0
        for part, run_lengths in zip(window.parts, lengths, strict=True):
            document, start, length = self._take(part, run_lengths)
            taken.append((document + first, start, length))
            first += len(run_lengths)
        document, start, length = (np.concatenate(column) for column in zip(*taken, strict=True))
        if self._seed is not None:
            # A document that the window's edge cuts stays at that edge, beside its other half.
            last_length = np.concatenate(lengths)[document[-1]]
            first_is_cut, last_is_cut = start[0] > 0, start[-1] + length[-1] < last_length
            order = shuffle_between(
                len(document), first_is_cut, last_is_cut, *self._seed, window.start
            )
            document, start, length = document[order], start[order], length[order]
        return padded(Pieces(document, start, length), window.stop - window.start)

    def _take(self, part: Part, lengths: Integers) -> Pieces:
        """The pieces that cover tokens `part.start` to `part.stop` of a run."""
        order, ends = np.arange(len(lengths)), np.cumsum(lengths)
        if self._seed is not None and part.stop - part.start < ends[-1]:
            keys = random_keys(len(lengths), *self._seed, "run", part.run)
            order = np.argsort(keys)
            stretch = (ends - lengths) // _STRETCH
            # A stable sort of narrow integers is a radix sort.
            stretch = stretch.astype(np.min_scalar_type(stretch[-1]))
            order = order[np.argsort(stretch[order], kind="stable")]
            ends = np.cumsum(lengths[order])
        starts = ends - lengths[order]
        low, high = np.maximum(starts, part.start), np.minimum(ends, part.stop)
        kept = high > low
        return Pieces(order[kept], (low - starts)[kept], (high - low)[kept])

    def _lane_cuts(self, lane: int) -> Integers:
        """Where a lane's windows begin and end. Inside the lane, that is between runs."""
        rows = lane_rows(self.rows, self._lanes, lane)
        start, stop = rows.start * self._seq_len, rows.stop * self._seq_len
        first, last = self._runs_between(start, stop)
        # Lanes that began with equal windows would all need their next one at the same moment.
        head_start = lane % 3 * self._window_size // 3
        numbers = window_numbers(self._memory_between(start, stop), self._window_size, head_start)
        inner = self._edges[first + 1 : last][np.diff(numbers) > 0]
        return np.concatenate([[start], inner, [stop]])

    def _slice_cuts(self, start: int, stop: int) -> list[int]:
        """Cut a stretch that is too large for a window, between rows."""
        count = slices_of(int(self._memory_between(start, stop).sum()), self._window_size)
        inner = (start + (stop - start) * k // count for k in range(1, count))
        return sorted({start, stop, *(max(start, cut - cut % self._seq_len) for cut in inner)})

    def _runs_between(self, start: int, stop: int) -> tuple[int, int]:
        first = np.searchsorted(self._edges, start, "right") - 1
        return int(first), min(int(np.searchsorted(self._edges, stop)), len(self._order))

    def _memory_between(self, start: int, stop: int) -> Integers:
        """Each run's memory, in proportion for the two that may lie partly outside."""
        first, last = self._runs_between(start, stop)
        memory = self._memory[first:last].copy()
        for at in {first, last - 1}:
            low, high = int(self._edges[at]), int(self._edges[at + 1])
            inside = min(stop, high) - max(start, low)
            memory[at - first] = int(memory[at - first]) * inside // (high - low)
        return memory

    def _parts(self, start: int, stop: int) -> tuple[Part, ...]:
        first, last = self._runs_between(start, stop)
        edges = pairwise(self._edges[first : last + 1].tolist())
        return tuple(
            Part(run, max(start, low) - low, min(stop, high) - low)
            for run, (low, high) in zip(self._order[first:last].tolist(), edges, strict=True)
        )
