"""Seeded orders, from SplitMix64."""

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


def random_keys(count: int, seed: int) -> NDArray[np.uint64]:
    keys: NDArray[np.uint64] = np.arange(1, count + 1, dtype=np.uint64)
    keys = keys * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    keys ^= keys >> np.uint64(31)
    return keys


def permutation(count: int, seed: int) -> Integers:
    """The numbers below `count`, in the order of their keys."""
    # The keys are distinct, so every sorting algorithm gives the same answer.
    return np.argsort(random_keys(count, seed)).astype(np.int64, copy=False)


def shuffle_stretch(
    lengths: Integers, start: int, stop: int, seed: int
) -> tuple[Integers, Integers, Integers]:
    """The pieces that cover tokens `start` to `stop` of documents that lie end to end, shuffled.

    Returns each one's document, its start there and its length. A piece that an end cuts stays
    at that end, beside its other half.
    """
    ends = np.cumsum(lengths)
    if not 0 <= start < stop <= ends[-1:].sum() or lengths.min() < 0 or lengths.max() >= 1 << 48:
        raise ValueError("the stretch lies outside the documents")
    first, last = ends.searchsorted([start + 1, stop]).tolist()
    document = first + np.flatnonzero(lengths[first : last + 1])
    starts = ends[document] - lengths[document]
    low, high = np.maximum(starts, start), np.minimum(ends[document], stop)
    order = np.arange(len(document))
    free = order[int(low[0] > starts[0]) : len(order) - int(high[-1] < ends[last])]
    free[...] = free[permutation(len(free), seed)]
    return document[order], (low - starts)[order], (high - low)[order]
