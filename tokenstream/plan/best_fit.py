"""Best-fit decreasing within each window: no document is cut unless it is longer than a row.

The windows' members depend on the seed but not on the epoch, so every epoch has the same number
of rows. Each epoch reshuffles the windows, their rows, and documents of equal length.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenstream.plan.shuffle import permutation, random_keys, shuffle_groups
from tokenstream.plan.windows import (
    PADDING,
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


class Packing(NamedTuple):
    """The windows of a source."""

    rows: Integers
    group: Integers
    first_part: Integers  # one longer than `rows`
    parts: Integers  # [parts, 3]: the run, and its first and last document + 1


def plan_windows(
    runs: Runs, lengths: Sequence[Integers], seq_len: int, window_size: int, seed: Seed
) -> Packing:
    """Choose each window's documents and count its rows. `lengths` has an array for each run."""
    order = runs.order(seed)
    numbers = window_numbers(runs.memory[order], window_size)
    rows, group, first_part, parts = [], [], [0], []
    for members in np.split(order, np.flatnonzero(np.diff(numbers)) + 1) if len(order) else []:
        joined = np.concatenate([lengths[run] for run in members]).astype(np.int64)
        edges = list(pairwise(np.cumsum([0, *(len(lengths[run]) for run in members)]).tolist()))
        count, ends = slices_of(int(runs.memory[members].sum()), window_size), np.cumsum(joined)
        inner = np.searchsorted(ends, [int(ends[-1]) * k // count for k in range(1, count)])
        for low, high in pairwise([0, *inner.tolist(), len(joined)]):
            if window_rows := count_rows(joined[low:high], seq_len):
                parts += [
                    (run, max(low, first) - first, min(high, last) - first)
                    for run, (first, last) in zip(members.tolist(), edges, strict=True)
                    if first < high and last > low
                ]
                rows.append(window_rows)
                group.append(runs.group[members[0]])
                first_part.append(len(parts))
    columns = (np.array(column, np.int64) for column in (rows, group, first_part))
    return Packing(*columns, parts=np.array(parts, np.int64).reshape(-1, 3))  # type: ignore[misc]


def count_rows(lengths: Integers, seq_len: int) -> int:
    full, rest = np.divmod(lengths, seq_len)
    return int(full.sum()) + max(_fit(np.sort(rest[rest > 0])[::-1], seq_len), default=-1) + 1


class BestFitPass:
    def __init__(self, packing: Packing, seq_len: int, seed: Seed) -> None:
        self._packing, self._seq_len, self._seed = packing, seq_len, seed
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

    def arrange(self, window: Window, lengths: Sequence[Integers]) -> Pieces:
        firsts = np.cumsum([0, *map(len, lengths)])
        members = [
            first + np.arange(p.start, p.stop)
            for first, p in zip(firsts, window.parts, strict=False)
        ]
        documents, seq_len = np.concatenate(members), self._seq_len
        document, start, length = _split(documents, np.concatenate(lengths)[documents], seq_len)
        if self._seed is not None:
            order = permutation(len(document), *self._seed, "pieces", window.start)
            document, start, length = document[order], start[order], length[order]

        by_length = np.argsort(-length, kind="stable")
        full = int(np.count_nonzero(length == seq_len))
        row = np.empty_like(length)
        row[by_length[:full]] = np.arange(full)
        row[by_length[full:]] = full + np.array(_fit(length[by_length[full:]], seq_len), np.int64)
        spare = seq_len - np.bincount(row, weights=length).astype(np.int64)

        if self._seed is None:
            # By each row's last piece, which keeps the pieces of a split document in order.
            rank = np.zeros_like(spare)
            np.maximum.at(rank, row, np.arange(len(row)))
        else:
            rank = random_keys(len(spare), *self._seed, "rows", window.start).view(np.int64)
        padded = np.flatnonzero(spare)
        order = np.argsort(rank[np.concatenate([row, padded])], kind="stable")
        return Pieces(
            np.concatenate([document, np.full(len(padded), PADDING)])[order],
            np.concatenate([start, np.zeros_like(padded)])[order],
            np.concatenate([length, spare[padded]])[order],
        )


def _split(documents: Integers, lengths: Integers, seq_len: int) -> Pieces:
    counts = -(-lengths // seq_len)
    start = (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)) * seq_len
    length = np.minimum(np.repeat(lengths, counts) - start, seq_len)
    return Pieces(np.repeat(documents, counts), start, length)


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
