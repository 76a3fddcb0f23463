"""Seeded orders that never change between releases.

Saved positions depend on these orders, so they come from SplitMix64 in plain integer arithmetic
and not from a NumPy generator, whose streams may change.
"""

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenstream import kernels

GOLDEN_64 = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio


def seed_number(*seed: int | str) -> int:
    return xxhash.xxh3_64_intdigest("/".join(map(str, seed)).encode())


def random_keys(count: int, *seed: int | str) -> NDArray[np.uint64]:
    """`count` distinct, evenly spread integers, fixed by the parts of `seed`."""
    return kernels.shuffle.random_keys(count, seed_number(*seed))


def permutation(count: int, *seed: int | str) -> NDArray[np.int64]:
    """The numbers below `count`, in the order of their `random_keys`."""
    return kernels.shuffle.permutation(count, seed_number(*seed))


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
