"""Large arrays whose memory is used again, since the system is slow to hand out fresh pages."""

import math
import mmap
import threading
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_HUGE_PAGE = 2 << 20
_SMALLEST_SLAB = 64 << 10
_IDLE_BYTES_KEPT = 8 << 20
_FAULT_IN_AT_ONCE = getattr(mmap, "MAP_POPULATE", 0)


class _Slab(mmap.mmap):
    """Memory outside the heap, where arrays of this size would leave holes behind."""

    start = 0
    room = 0
    is_whole = True


class Pool:
    """Safe to share between threads. Its memory goes back to the system when it is dropped."""

    def __init__(self) -> None:
        # glibc returns freed blocks to the system at once, until it has seen a larger one freed.
        # The decompressor's blocks, which no pool can hold, would fault in anew each time.
        np.empty(4 << 20, np.uint8)
        self._lock = threading.Lock()
        self._idle: list[_Slab] = []  # the last used at the end
        self._lent: dict[int, tuple[object, _Slab]] = {}  # by the id of a weak reference
        self._returned: deque[object] = deque()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Like `np.empty`. The memory returns once no array, view or tensor refers to it."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _SMALLEST_SLAB:
            return np.empty(shape, dtype)
        with self._lock:
            slab = self._take(size)
        try:
            slab = _new_slab(size) if slab is None else slab
        except OSError:  # A process may have some 65,000 mappings, and a caller may keep batches.
            return np.empty(shape, dtype)
        array: NDArray[Any] = np.ndarray(shape, dtype, slab, slab.start)
        # NumPy makes this array the base of all its views. The callback runs no Python, in which
        # a Ctrl-C would be lost.
        reference = weakref.ref(array, self._returned.append)
        self._lent[id(reference)] = reference, slab
        return array

    def _take(self, size: int) -> _Slab | None:
        while self._returned:
            _, slab = self._lent.pop(id(self._returned.popleft()))
            if slab.is_whole:
                self._idle.append(slab)
        for place in range(len(self._idle) - 1, -1, -1):
            if size <= self._idle[place].room <= size + size // 4:
                return self._idle.pop(place)
        # The new slab takes the place of idle ones, so that the pool grows no more than its use.
        surplus = min(size, sum(slab.room for slab in self._idle) - _IDLE_BYTES_KEPT)
        while surplus > 0:
            surplus -= self._idle.pop(0).room
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, ()


def release(array: NDArray[Any], start: int, stop: int) -> None:
    """Give the system the whole pages of `array[start:stop]`, if it is large. They become void."""
    if isinstance(slab := array.base, _Slab):
        low = -(-(slab.start + start * array.strides[0]) // mmap.PAGESIZE) * mmap.PAGESIZE
        high = (slab.start + stop * array.strides[0]) // mmap.PAGESIZE * mmap.PAGESIZE
        if low < high:
            end = -(-(slab.start + array.nbytes) // mmap.PAGESIZE) * mmap.PAGESIZE
            if slab.is_whole and end < len(slab):  # No other array will use the room after it.
                slab.madvise(mmap.MADV_DONTNEED, end, len(slab) - end)
            slab.is_whole = False
            slab.madvise(mmap.MADV_DONTNEED, low, high - low)


def _new_slab(size: int) -> _Slab:
    room = size + size // 16  # so that it fits the next array of about this size too
    if size < _HUGE_PAGE * 3 // 4 or not hasattr(mmap, "MADV_HUGEPAGE"):
        slab = _Slab(-1, room, flags=mmap.MAP_PRIVATE | _FAULT_IN_AT_ONCE)
    else:
        slab = _Slab(-1, room + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        slab.start = -np.frombuffer(slab, np.uint8).ctypes.data % _HUGE_PAGE
        with suppress(OSError):  # A kernel may have no huge pages.
            # A short tail stays in small pages, so that little memory is wasted.
            slab.madvise(mmap.MADV_HUGEPAGE, slab.start, (size + _HUGE_PAGE * 3 // 4) & -_HUGE_PAGE)
    slab.room = room
    return slab
