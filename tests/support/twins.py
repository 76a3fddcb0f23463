"""Comparing a kernel with its twin."""

import copy

import numpy as np

REFUSED = object()
# What a damaged file may hold in place of an offset or a length.
WRONG_NUMBERS = [-(2**63), -(2**48), -9, -1, 0, 1, 3, 50, 2**24, 2**31, 2**47, 2**62, 2**63 - 1]


def agreed(both, name, *arguments, writes=None):
    """The result of both, or REFUSED if both raise ValueError.

    `writes` is the place of the argument that they fill. It is then returned too, from each.
    """
    results, outs = [], []
    for module in both:
        own = list(arguments)
        if writes is not None:
            own[writes] = copy.copy(own[writes])
            outs.append(own[writes])
        try:
            results.append(getattr(module, name)(*own))
        except ValueError:
            results.append(REFUSED)
    compiled, twin = results
    assert (compiled is REFUSED) == (twin is REFUSED), (name, arguments)
    if isinstance(twin, tuple):
        for ours, theirs in zip(compiled, twin, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
    return compiled if writes is None else (compiled, outs)


def spoil(random, array):
    """Put a wrong number somewhere in an int64 array."""
    if array.size:
        array.flat[random.integers(array.size)] = random.choice(WRONG_NUMBERS)
