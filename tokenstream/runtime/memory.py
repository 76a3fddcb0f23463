"""Large, short-lived arrays that cost few page faults and go back to the system when freed."""

import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_HUGE_PAGE = 2 << 20


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Like `np.zeros`, but outside the heap, where arrays of a few MB leave holes behind."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _HUGE_PAGE * 3 // 4 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.zeros(shape, dtype)
    pages = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    raw = np.frombuffer(pages, np.uint8)
    start = -raw.ctypes.data % _HUGE_PAGE
    with suppress(OSError):  # A kernel may have no huge pages.
        # A short tail stays in small pages, so that little memory is wasted.
        pages.madvise(mmap.MADV_HUGEPAGE, start, (size + _HUGE_PAGE * 3 // 4) & -_HUGE_PAGE)
    return np.ndarray(shape, dtype, pages, start)
