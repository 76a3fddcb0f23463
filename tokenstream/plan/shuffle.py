"""Seeded orders that never change between releases.

Saved positions depend on these orders, so they come from SplitMix64 in plain integer arithmetic
and not from a NumPy generator, whose streams may change.
"""

import numpy as np
import xxhash
from numpy.typing import NDArray

GOLDEN_64 = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio


def random_keys(count: int, *seed: int | str) -> NDArray[np.uint64]:
    """`count` distinct, evenly spread integers, fixed by the parts of `seed`."""
    start = xxhash.xxh3_64_intdigest("/".join(map(str, seed)).encode())
    keys: NDArray[np.uint64] = np.arange(1, count + 1, dtype=np.uint64)
    keys = keys * np.uint64(GOLDEN_64) + np.uint64(start)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    keys ^= keys >> np.uint64(31)
    return keys


def permutation(count: int, *seed: int | str) -> NDArray[np.int64]:
    """The numbers below `count` in an order fixed by `seed`."""
    # The keys are distinct, so every sorting algorithm gives the same answer.
    return np.argsort(random_keys(count, *seed)).astype(np.int64, copy=False)


def shuffle_groups(groups: NDArray[np.int64], *seed: int | str) -> NDArray[np.int64]:
    """A permutation in which items with the same group number stay together and in order."""
    keys = random_keys(int(groups.max(initial=0)) + 1, *seed)
    return np.argsort(keys[groups], kind="stable").astype(np.int64, copy=False)


def shuffle_between(
    count: int, keep_first: bool, keep_last: bool, *seed: int | str
) -> NDArray[np.int64]:
    """A permutation that may leave the first and the last item where they are."""
    low = 1 if keep_first else 0
    high = count - 1 if keep_last else count
    order = np.arange(count)
    order[low:high] = low + permutation(max(0, high - low), *seed)
    return order


def spread(count: int) -> NDArray[np.int64]:
    """The numbers below `count` in an order in which any few neighbours lie far apart.

    Item i is ranked by the fractional part of i times the golden ratio: 0 3 1 4 2 for five.
    """
    points = np.arange(count, dtype=np.uint64) * np.uint64(GOLDEN_64)
    return np.argsort(np.argsort(points)).astype(np.int64, copy=False)
