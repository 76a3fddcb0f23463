"""A read-only file object over ranged reads."""

import io
from collections.abc import Callable
from typing import Any

_SHORTEST_READ = 2**16
_LONGEST_READ_AHEAD = 2**23


class RangeFile(io.RawIOBase):
    """Reads further ahead the longer it is read in order, and little after a seek."""

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range, self._size = read_range, size
        self._position = self._held_from = 0
        self._held = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(f"Cannot seek to {position}, before the start of the file.")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        if self._position >= self._size or not target:
            return 0
        offset = self._position - self._held_from
        if not 0 <= offset < len(self._held):
            ahead = min(4 * offset, _LONGEST_READ_AHEAD) if offset == len(self._held) else 0
            end = self._position + max(len(target), ahead, _SHORTEST_READ)
            self._held = self._read_range(self._position, min(end, self._size))
            self._held_from, offset = self._position, 0
        count = min(len(target), len(self._held) - offset)
        target[:count] = memoryview(self._held)[offset : offset + count]
        self._position += count
        return count

    def readall(self) -> bytes:
        start, self._position = self._position, max(self._position, self._size)
        return self._read_range(start, self._size) if start < self._size else b""
