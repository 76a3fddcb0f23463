"""Best-fit decreasing. Each piece, longest first, goes in the fullest row that has room for it.

Of rows that are equally full, that is the oldest. A *stretch* is an array of documents' lengths.
*Pieces* are three arrays: each one's document, its start there, and its length.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

_PADDING = -1
_ROW_BITS = 32
_LENGTH_BITS = 40


def count_rows(
    stretches: Sequence[NDArray[Any]], first_stretch: Integers, seq_len: int
) -> tuple[Integers, Integers]:
    """Each window's rows and tokens. `first_stretch` has that of each, and then the last's end."""
    if seq_len < 1 or not len(first_stretch):
        raise ValueError("rows must have a length, and windows an end")
    rows, tokens = [], []
    for first, last in pairwise(first_stretch.tolist()):
        if not 0 <= first <= last <= len(stretches):
            raise ValueError("a window lies outside the stretches")
        full, rest = np.divmod(lengths := _joined(stretches[first:last]), seq_len)
        rows.append(full.sum() + max(_fit(np.sort(rest[rest > 0])[::-1], seq_len), default=-1) + 1)
        tokens.append(lengths.sum())
    return np.array(rows, np.int64), np.array(tokens, np.int64)


def split(
    stretches: Sequence[NDArray[Any]], first_document: Integers, seq_len: int
) -> tuple[Integers, ...]:
    """The documents as pieces of at most a row. `first_document` numbers each stretch's first."""
    if seq_len < 1:
        raise ValueError("rows must have a length")
    pairs = zip(first_document.tolist(), stretches, strict=True)
    documents = _joined([first + np.arange(len(stretch)) for first, stretch in pairs])
    counts = -(-(lengths := _joined(stretches)) // seq_len)
    start = (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)) * seq_len
    length = np.minimum(np.repeat(lengths, counts) - start, seq_len)
    return np.repeat(documents, counts), start, length


def pack(
    pieces: Sequence[Integers], order: Integers, keys: Integers | None, seq_len: int
) -> tuple[Integers, ...]:
    """The pieces in full rows, with padding as the document -1.

    `order` is theirs within a row, and among pieces of one length. Rows are sorted by `keys`, which
    are distinct and as many as the pieces; or else by their last piece.
    """
    if {len(each) for each in (*pieces, order if keys is None else keys)} != {len(order)}:
        raise ValueError("the arrays' lengths do not match")
    if ((order < 0) | (order >= len(order))).any():
        raise ValueError("a piece is missing")
    document, start, length = (column[order] for column in pieces)
    if ((length < 1) | (length > min(seq_len, 1 << _LENGTH_BITS))).any():
        raise ValueError("a piece fits no row")
    by_length, row = np.argsort(-length, kind="stable"), np.empty_like(length)
    row[by_length] = _fit(length[by_length], seq_len)
    spare = seq_len - np.bincount(row, weights=length).astype(np.int64)
    if keys is None:
        keys = np.zeros_like(spare)
        np.maximum.at(keys, row, np.arange(len(row)))
    short = np.flatnonzero(spare)
    in_rows = np.argsort(keys[np.concatenate([row, short])], kind="stable")
    return (
        np.concatenate([document, np.full(len(short), _PADDING)])[in_rows],
        np.concatenate([start, np.zeros_like(short)])[in_rows],
        np.concatenate([length, spare[short]])[in_rows],
    )


def _joined(stretches: Sequence[NDArray[Any]]) -> Integers:
    values = np.concatenate([np.zeros(0, np.int64), *(each.astype(np.int64) for each in stretches)])
    if (values >> _LENGTH_BITS).any():
        raise ValueError("a length is impossible")
    return values


def _fit(lengths: Integers, seq_len: int) -> list[int]:
    """The row of each of `lengths`, which are given longest first."""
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
