"""Seeded orders, from SplitMix64."""

import numpy as np
from numpy.typing import NDArray


def random_keys(count: int, seed: int) -> NDArray[np.uint64]:
    keys: NDArray[np.uint64] = np.arange(1, count + 1, dtype=np.uint64)
    keys = keys * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    keys ^= keys >> np.uint64(31)
    return keys


def permutation(count: int, seed: int) -> NDArray[np.int64]:
    """The numbers below `count`, in the order of their keys."""
    # The keys are distinct, so every sorting algorithm gives the same answer.
    return np.argsort(random_keys(count, seed)).astype(np.int64, copy=False)
