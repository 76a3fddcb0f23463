"""Large, short-lived arrays that cost few page faults and go back to the system when freed."""

import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_HUGE_PAGE = 2 << 20
_SMALLEST_MAPPING = 64 << 10
_FAULT_IN_AT_ONCE = getattr(mmap, "MAP_POPULATE", 0)


def zeros(shape: tuple[int, ...], dtype: DTypeLike, *, releasable: bool = False) -> NDArray[Any]:
    """Like `np.zeros`, but outside the heap, where arrays of a few MB leave holes behind.

    So do thousands of smaller ones. Those stay outside it too if they are to be `releasable`.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size >= _HUGE_PAGE * 3 // 4 and hasattr(mmap, "MADV_HUGEPAGE"):
        pages = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        start = -_address(pages) % _HUGE_PAGE
        with suppress(OSError):  # A kernel may have no huge pages.
            # A short tail stays in small pages, so that little memory is wasted.
            pages.madvise(mmap.MADV_HUGEPAGE, start, (size + _HUGE_PAGE * 3 // 4) & -_HUGE_PAGE)
        return np.ndarray(shape, dtype, pages, start)
    if releasable and size >= _SMALLEST_MAPPING:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _FAULT_IN_AT_ONCE)
        return np.ndarray(shape, dtype, pages)
    return np.zeros(shape, dtype)


def release(array: NDArray[Any], start: int, stop: int) -> None:
    """Give back the whole pages of `array[start:stop]`, if `zeros` mapped it. They become void."""
    if isinstance(pages := array.base, mmap.mmap):
        origin, width = array.ctypes.data - _address(pages), array.strides[0]
        low = -(-(origin + start * width) // mmap.PAGESIZE) * mmap.PAGESIZE
        high = (origin + stop * width) // mmap.PAGESIZE * mmap.PAGESIZE
        if low < high:
            pages.madvise(mmap.MADV_DONTNEED, low, high - low)


def _address(pages: mmap.mmap) -> int:
    return int(np.frombuffer(pages, np.uint8).ctypes.data)
