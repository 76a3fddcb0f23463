"""Best-fit decreasing within each window: no document is cut unless it is longer than a row.

The windows' members depend on the seed but not on the epoch, so every epoch has the same number
of rows. Each epoch reshuffles the windows, their rows, and documents of equal length.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenstream import kernels
from tokenstream.plan.shuffle import permutation, random_keys, shuffle_groups
from tokenstream.plan.windows import (
    PADDING,
    Arranger,
    Integers,
    Part,
    Pieces,
    Runs,
    Seed,
    Window,
    slices_of,
    window_numbers,
)
from tokenstream.runtime.threads import prefetch_map, usable_cores

_DOCUMENTS_IN_A_WINDOW = 4000  # Fewer leave more padding.
_DOCUMENTS_IN_A_TASK = 500_000

Lengths = Sequence[NDArray[Any]]  # of the documents of each run, in any unsigned type or int64


class Packing(NamedTuple):
    """The windows of a source."""

    rows: Integers
    tokens: Integers
    group: Integers
    first_part: Integers  # one longer than `rows`
    parts: Integers  # [parts, 3]: the run, and its first and last document + 1

    def totals_by_first_part(self) -> dict[Part, tuple[int, int]]:
        """Each window's rows and tokens."""
        firsts = [Part(*part) for part in self.parts[self.first_part[:-1]].tolist()]
        totals = zip(self.rows.tolist(), self.tokens.tolist(), strict=True)
        return dict(zip(firsts, totals, strict=True))


def plan_windows(
    runs: Runs, lengths: Lengths, seq_len: int, window_size: int, seed: Seed
) -> Packing:
    """Choose each window's documents, from neighbours in the shuffled runs, and count its rows."""
    order = runs.order(seed)
    numbers = window_numbers(runs.memory[order], window_size)
    edges = np.flatnonzero(np.diff(numbers, prepend=-1, append=-1)).tolist()
    shuffled, memory = order.tolist(), runs.memory[order].tolist()
    parts: list[tuple[int, int, int]] = []
    groups, first_part = [], [0]
    for first, last in pairwise(edges):
        count = slices_of(sum(memory[first:last]), window_size)
        for own in _sliced(shuffled[first:last], lengths, count):
            parts += own
            groups.append(shuffled[first])
            first_part.append(len(parts))
    columns = np.array(first_part, np.int64), np.array(parts, np.int64).reshape(-1, 3)
    return _packing(runs.group[groups], *columns, lengths, seq_len)


def plan_wide_windows(
    runs: Runs,
    lengths: Lengths,
    stretches: Integers,
    seq_len: int,
    window_size: int,
    seed: tuple[int | str, ...],
) -> Packing:
    """For order 2: each window is made of small stretches from all over the source.

    `stretches` has those that hold tokens, in stored order, as rows of (run, start, stop).
    """
    documents = int((stretches[:, 2] - stretches[:, 1]).sum())
    count = max(documents // _DOCUMENTS_IN_A_WINDOW, slices_of(int(runs.memory.sum()), window_size))
    count = min(count, len(stretches))
    # Each window gets one stretch from each stratum of `count` of them.
    takers = np.empty(len(stretches), np.int64)
    for first in range(0, len(stretches), count or 1):
        takers[first : first + count] = permutation(count, *seed, first)[: len(takers) - first]
    first_part = np.append(0, np.cumsum(np.bincount(takers, minlength=count)))
    parts = stretches[np.argsort(takers, kind="stable")]
    return _packing(np.arange(count), first_part, parts, lengths, seq_len)


def _sliced(members: list[int], lengths: Lengths, count: int) -> list[list[tuple[int, int, int]]]:
    """The parts of `count` windows that share the tokens of these runs evenly."""
    if count == 1:
        return [[(run, 0, len(lengths[run])) for run in members]]
    ends = np.cumsum(np.concatenate([lengths[run] for run in members]), dtype=np.int64)
    edges = list(pairwise([0, *accumulate(len(lengths[run]) for run in members)]))
    inner = np.searchsorted(ends, [int(ends[-1]) * k // count for k in range(1, count)])
    return [
        [
            (run, max(low, first) - first, min(high, last) - first)
            for run, (first, last) in zip(members, edges, strict=True)
            if first < high and last > low
        ]
        for low, high in pairwise([0, *inner.tolist(), len(ends)])
    ]


def _packing(
    group: Integers, first_part: Integers, parts: Integers, lengths: Lengths, seq_len: int
) -> Packing:
    """Count the windows' rows, on all cores, and leave out those that have none."""

    def count(windows: tuple[int, int]) -> tuple[Integers, Integers]:
        edges = first_part[windows[0] : windows[1] + 1]
        own = parts[edges[0] : edges[-1]].tolist()
        stretches = [lengths[run][start:stop] for run, start, stop in own]
        return kernels.fit.count_rows(stretches, edges - edges[0], seq_len)

    documents = np.append(0, np.cumsum(parts[:, 2] - parts[:, 1]))[first_part[:-1]]
    cuts = np.flatnonzero(np.diff(documents // _DOCUMENTS_IN_A_TASK)) + 1
    tasks = pairwise([0, *cuts.tolist(), len(group)])
    counted = prefetch_map(count, tasks, threads=usable_cores()) if len(cuts) else map(count, tasks)
    rows, tokens = map(np.concatenate, zip(*counted, strict=True))
    sizes, has_rows = np.diff(first_part), rows > 0
    return Packing(
        rows=rows[has_rows],
        tokens=tokens[has_rows],
        group=group[has_rows],
        first_part=np.append(0, np.cumsum(sizes[has_rows])),
        parts=parts[has_rows.repeat(sizes)],
    )


class Whole:
    """Lays out all of a window's documents."""

    def __init__(self, seq_len: int, seed: Seed) -> None:
        self._seq_len = seq_len
        self._seed = seed

    def arrange(self, window: Window, lengths: Lengths) -> Pieces:
        firsts, stretches, before = [], [], 0
        for part, own in zip(window.parts, lengths, strict=True):
            firsts.append(before + part.start)
            stretches.append(own[part.start : part.stop])
            before += len(own)
        pieces = kernels.fit.split(stretches, np.array(firsts, np.int64), self._seq_len)
        return _pack(pieces, self._seq_len, self._seed, window.start)


class BestFitPass(Whole):
    def __init__(self, packing: Packing, seq_len: int, seed: Seed) -> None:
        super().__init__(seq_len, seed)
        self._packing = packing
        self._order = (
            np.arange(len(packing.rows)) if seed is None else shuffle_groups(packing.group, *seed)
        )
        self._edges = np.concatenate([[0], np.cumsum(packing.rows[self._order])]) * seq_len
        self.rows = int(packing.rows.sum())

    def windows(self, lane: int, start: int, stop: int) -> Iterator[Window]:
        edges, packing = self._edges, self._packing
        for at in range(np.searchsorted(edges, start, "right") - 1, np.searchsorted(edges, stop)):
            first, last = packing.first_part[self._order[at] : self._order[at] + 2]
            parts = tuple(Part(*part) for part in packing.parts[first:last].tolist())
            yield Window(int(edges[at]), int(edges[at + 1]), parts)


class Leftover(NamedTuple):
    """What a lane had not read of a window when the row length changed, packed anew."""

    earlier: Arranger
    window: Window
    tokens: range  # of the window as `earlier` laid it out
    seq_len: int
    seed: Seed

    def arrange(self, window: Window, lengths: Sequence[Integers]) -> Pieces:
        pieces = self.earlier.arrange(self.window, lengths)
        places = np.cumsum(pieces.length) - pieces.length
        is_left = (places >= self.tokens.start) & (places < self.tokens.stop)
        is_real = pieces.document != PADDING
        left = np.flatnonzero(is_left & is_real)
        left = left[np.lexsort((pieces.start[left], pieces.document[left]))]
        document, start, length = (column[left] for column in pieces)
        # The pieces of a long document join up again, as far as they are all left.
        follows = np.zeros(len(left), bool)
        follows[1:] = (document[1:] == document[:-1]) & (start[1:] == (start + length)[:-1])
        firsts = np.flatnonzero(~follows)
        joined = Pieces(document[firsts], start[firsts], np.add.reduceat(length, firsts))
        sizes = np.bincount(pieces.document[is_real], pieces.length[is_real])
        # Pieces of 3,000 tokens would each take a row of 5,000. They are no whole documents anyway.
        is_bulky = (joined.length < sizes[joined.document]) & (2 * joined.length > self.seq_len)
        bulky = _cut_to_fill_rows(Pieces(*(column[is_bulky] for column in joined)), self.seq_len)
        columns = [np.concatenate([a[~is_bulky], b]) for a, b in zip(joined, bulky, strict=True)]
        in_order = np.lexsort(columns[1::-1])  # by document, then start
        rest = Pieces(*(column[in_order] for column in columns))
        owner, inside, length = kernels.fit.split(
            [rest.length], np.zeros(1, np.int64), self.seq_len
        )
        split = rest.document[owner], rest.start[owner] + inside, length
        return _pack(split, self.seq_len, self.seed, self.window.start)


def _cut_to_fill_rows(pieces: Pieces, seq_len: int) -> Pieces:
    """As if they were concatenated."""
    places, total = np.cumsum(pieces.length) - pieces.length, int(pieces.length.sum())
    cuts = np.union1d(places, np.arange(0, total, seq_len))
    owner = np.searchsorted(places, cuts, "right") - 1
    starts = pieces.start[owner] + cuts - places[owner]
    return Pieces(pieces.document[owner], starts, np.diff(cuts, append=total))


def _pack(pieces: Sequence[Integers], seq_len: int, seed: Seed, salt: int) -> Pieces:
    """The pieces in full rows, with padding. With no seed, a document's pieces stay in order."""
    count = len(pieces[0])
    if seed is None:
        return Pieces(*kernels.fit.pack(pieces, np.arange(count), None, seq_len))
    keys = random_keys(count, *seed, "rows", salt).view(np.int64)
    return Pieces(
        *kernels.fit.pack(pieces, permutation(count, *seed, "pieces", salt), keys, seq_len)
    )
