"""bf16 arrays inside npy files. NumPy has no such type, so a one-field record type marks them."""

import math
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenstream.errors import DamagedError
from tokenstream.formats import limits, npy
from tokenstream.formats.bf16.container import Profile, compress_bytes, decompress_bytes

PLAIN = np.dtype([("bf16", "<u2")])
# Bytes: the number of axes, each axis's length as a uint64, then a bf16 container.
CODED = np.dtype([("bf16z", "u1")])


def encode(array: NDArray[Any], profile: Profile | None) -> NDArray[Any]:
    shape = struct.pack(f"<B{array.ndim}Q", array.ndim, *array.shape)
    return np.frombuffer(shape + compress_bytes(array.tobytes(), profile), CODED)


def coded_shape(data: memoryview, what: str) -> tuple[int, ...]:
    try:
        shape = struct.unpack_from(f"<{data[0]}Q", data, 1)
        np.broadcast_to(0, shape)  # NumPy's own check of the shape
    except (IndexError, ValueError, struct.error):
        raise _damaged(what) from None
    if 0 in shape:
        npy.check_empty_shape(shape, what)
    limits.BLOCK.check(PLAIN.itemsize * math.prod(shape), f"{what}, once decoded,")
    return shape


def decode(data: memoryview, profile: Profile | None, what: str) -> NDArray[Any]:
    shape = coded_shape(data, what)
    size = PLAIN.itemsize * math.prod(shape)
    values = decompress_bytes(data[1 + 8 * len(shape) :], profile, what, expected_size=size)
    return np.frombuffer(values, PLAIN).reshape(shape)


def _damaged(what: str) -> DamagedError:
    return DamagedError(f"{what} has a damaged bf16 shape. Restore the shard from a copy.")
