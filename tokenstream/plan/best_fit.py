"""Best-fit decreasing within each window: no document is cut unless it is longer than a row.

The windows' members depend on the seed but not on the epoch, so every epoch has the same number
of rows. Each epoch reshuffles the windows, their rows, and documents of equal length.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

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

_ROW_BITS = 32
_DOCUMENTS_IN_A_WINDOW = 4000  # Fewer leave more padding.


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
    runs: Runs, lengths: Sequence[Integers], seq_len: int, window_size: int, seed: Seed
) -> Packing:
    """Choose each window's documents and count its rows. `lengths` has an array for each run."""
    return _packing(_neighbouring_runs(runs, lengths, window_size, seed), lengths, seq_len)


def plan_wide_windows(
    runs: Runs,
    lengths: Sequence[Integers],
    cuts: Sequence[Integers],
    seq_len: int,
    window_size: int,
    seed: tuple[int | str, ...],
) -> Packing:
    """For order 2: each window is made of small stretches from all over the source.

    `cuts` has, for each run, the documents at which its stretches begin, and then their number.
    """
    return _packing(_scattered_stretches(runs, lengths, cuts, window_size, seed), lengths, seq_len)


def _neighbouring_runs(
    runs: Runs, lengths: Sequence[Integers], window_size: int, seed: Seed
) -> Iterator[tuple[int, list[Part]]]:
    """Each window's group and parts."""
    order = runs.order(seed)
    numbers = window_numbers(runs.memory[order], window_size)
    for members in np.split(order, np.flatnonzero(np.diff(numbers)) + 1) if len(order) else []:
        ends = np.cumsum(np.concatenate([lengths[run] for run in members]), dtype=np.int64)
        edges = list(pairwise(np.cumsum([0, *(len(lengths[run]) for run in members)]).tolist()))
        count = slices_of(int(runs.memory[members].sum()), window_size)
        inner = np.searchsorted(ends, [int(ends[-1]) * k // count for k in range(1, count)])
        for low, high in pairwise([0, *inner.tolist(), len(ends)]):
            parts = [
                Part(run, max(low, first) - first, min(high, last) - first)
                for run, (first, last) in zip(members.tolist(), edges, strict=True)
                if first < high and last > low
            ]
            yield runs.group[members[0]], parts


def _scattered_stretches(
    runs: Runs,
    lengths: Sequence[Integers],
    cuts: Sequence[Integers],
    window_size: int,
    seed: tuple[int | str, ...],
) -> Iterator[tuple[int, list[Part]]]:
    stretches = [
        Part(run, start, stop)
        for run in np.flatnonzero(runs.tokens).tolist()
        for start, stop in pairwise(cuts[run].tolist())
        if lengths[run][start:stop].any()
    ]
    documents = sum(part.stop - part.start for part in stretches)
    count = max(documents // _DOCUMENTS_IN_A_WINDOW, slices_of(int(runs.memory.sum()), window_size))
    count = min(count, len(stretches))
    # Each window gets one stretch from each stratum of `count` of them.
    windows: list[list[Part]] = [[] for _ in range(count)]
    for first in range(0, len(stretches), count or 1):
        takers = permutation(count, *seed, first).tolist()
        for number, part in zip(takers, stretches[first : first + count], strict=False):
            windows[number].append(part)
    return enumerate(windows)


def _packing(
    windows: Iterable[tuple[int, list[Part]]], lengths: Sequence[Integers], seq_len: int
) -> Packing:
    rows, tokens, groups, first_part = [], [], [], [0]
    parts: list[Part] = []
    for group, own in windows:
        if not own:
            continue
        stretches = [lengths[part.run][part.start : part.stop] for part in own]
        joined = np.concatenate(stretches).astype(np.int64)
        if window_rows := count_rows(joined, seq_len):
            parts += own
            rows.append(window_rows)
            tokens.append(joined.sum())
            groups.append(group)
            first_part.append(len(parts))
    return Packing(
        rows=np.array(rows, np.int64),
        tokens=np.array(tokens, np.int64),
        group=np.array(groups, np.int64),
        first_part=np.array(first_part, np.int64),
        parts=np.array(parts, np.int64).reshape(-1, 3),
    )


def count_rows(lengths: Integers, seq_len: int) -> int:
    full, rest = np.divmod(lengths, seq_len)
    return int(full.sum()) + max(_fit(np.sort(rest[rest > 0])[::-1], seq_len), default=-1) + 1


class Whole:
    """Lays out all of a window's documents."""

    def __init__(self, seq_len: int, seed: Seed) -> None:
        self._seq_len = seq_len
        self._seed = seed

    def arrange(self, window: Window, lengths: Sequence[Integers]) -> Pieces:
        firsts = np.cumsum([0, *map(len, lengths)])
        members = [
            first + np.arange(p.start, p.stop)
            for first, p in zip(firsts, window.parts, strict=False)
        ]
        documents = np.concatenate(members)
        whole = Pieces(documents, np.zeros_like(documents), np.concatenate(lengths)[documents])
        return pack(whole, self._seq_len, self._seed, window.start)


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
        return pack(rest, self.seq_len, self.seed, self.window.start)


def _cut_to_fill_rows(pieces: Pieces, seq_len: int) -> Pieces:
    """As if they were concatenated."""
    places, total = np.cumsum(pieces.length) - pieces.length, int(pieces.length.sum())
    cuts = np.union1d(places, np.arange(0, total, seq_len))
    owner = np.searchsorted(places, cuts, "right") - 1
    starts = pieces.start[owner] + cuts - places[owner]
    return Pieces(pieces.document[owner], starts, np.diff(cuts, append=total))


def pack(whole: Pieces, seq_len: int, seed: Seed, salt: int) -> Pieces:
    """The pieces in full rows, with padding. Those longer than a row are split."""
    document, start, length = _split(whole, seq_len)
    if seed is not None:
        order = permutation(len(document), *seed, "pieces", salt)
        document, start, length = document[order], start[order], length[order]

    by_length = np.argsort(-length, kind="stable")
    full = int(np.count_nonzero(length == seq_len))
    row = np.empty_like(length)
    row[by_length[:full]] = np.arange(full)
    row[by_length[full:]] = full + np.array(_fit(length[by_length[full:]], seq_len), np.int64)
    spare = seq_len - np.bincount(row, weights=length).astype(np.int64)

    if seed is None:
        # By each row's last piece, which keeps the pieces of a split document in order.
        rank = np.zeros_like(spare)
        np.maximum.at(rank, row, np.arange(len(row)))
    else:
        rank = random_keys(len(spare), *seed, "rows", salt).view(np.int64)
    short = np.flatnonzero(spare)
    order = np.argsort(rank[np.concatenate([row, short])], kind="stable")
    return Pieces(
        np.concatenate([document, np.full(len(short), PADDING)])[order],
        np.concatenate([start, np.zeros_like(short)])[order],
        np.concatenate([length, spare[short]])[order],
    )


def _split(whole: Pieces, seq_len: int) -> Pieces:
    counts = -(-whole.length // seq_len)
    inside = (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)) * seq_len
    length = np.minimum(np.repeat(whole.length, counts) - inside, seq_len)
    return Pieces(
        np.repeat(whole.document, counts), np.repeat(whole.start, counts) + inside, length
    )


def _fit(lengths: Integers, seq_len: int) -> list[int]:
    """The row of each of `lengths`, given longest first: the fullest row that has room for it."""
    needs: list[int] = (lengths << _ROW_BITS).tolist()
    open_rows: list[int] = []  # sorted; the room left in the high bits, the row in the low ones
    new_row, placed = seq_len << _ROW_BITS, []
    for need in needs:
        at = bisect_left(open_rows, need)
        if at < len(open_rows):
            row = open_rows.pop(at) - need
        else:
            row, new_row = new_row - need, new_row + 1
        placed.append(row & ((1 << _ROW_BITS) - 1))
        if row >= needs[-1]:
            insort(open_rows, row)
    return placed
