"""Exact reads from a stream that arrives in chunks of any size."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from tokenstream.formats import limits

_WORTH_A_SEEK = 32 << 20


class SeekableChunks:
    """A stream that `open_at` can start at any offset, so that long skips read nothing."""

    def __init__(self, open_at: Callable[[int], Iterator[bytes]]) -> None:
        self.open_at = open_at

    def __iter__(self) -> Iterator[bytes]:
        return self.open_at(0)


class ChunkReader:
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._open_at = chunks.open_at if isinstance(chunks, SeekableChunks) else None
        self._chunks = iter(chunks)
        self._chunk = b""
        self._used = 0
        self.position = 0

    def read(self, size: int) -> bytes:
        """The next `size` bytes; fewer only where the stream ends."""
        data = self._chunk[self._used : self._used + size]
        self._used += len(data)
        if len(data) < size:
            parts, missing = [data], size - len(data)
            while missing and (chunk := next(self._chunks, None)) is not None:
                parts.append(chunk[:missing])
                self._chunk, self._used = chunk, len(parts[-1])
                missing -= self._used
            data = b"".join(parts)
        self.position += len(data)
        return data

    def skip(self, size: int) -> bool:
        """Pass over `size` bytes in bounded memory. False if the stream ended first."""
        if self._open_at and size > _WORTH_A_SEEK:
            self.position += size - 1  # The last byte is read, to learn that it is there.
            self._chunks, self._chunk, self._used = self._open_at(self.position), b"", 0
            size = 1
        while size > (rest := len(self._chunk) - self._used):
            size -= rest
            self.position += rest
            chunk = next(self._chunks, None)
            self._chunk, self._used = chunk or b"", 0
            if chunk is None:
                return False
        self._used += size
        self.position += size
        return True


class Recorder:
    """Passes chunks through, and keeps their bytes until they are taken."""

    def __init__(self, chunks: Iterable[bytes], label: str, *, keep: bool = True) -> None:
        self._chunks = chunks
        self._label = label
        self._keep = keep
        self._kept: deque[memoryview] = deque()
        self.taken = 0
        self.seen = 0

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._chunks:
            self.seen += len(chunk)
            if self._keep:
                what = f"{self._label}: the block at byte {self.taken:,}"
                limits.BLOCK.check(self.seen - len(chunk) - self.taken, what)
                self._kept.append(memoryview(chunk))
            yield chunk

    def take(self, end: int) -> Iterator[memoryview]:
        """The bytes from the end of the last take up to the stream's offset `end`."""
        while self.taken < end:
            chunk, wanted = self._kept.popleft(), end - self.taken
            if len(chunk) > wanted:
                self._kept.appendleft(chunk[wanted:])
            self.taken += min(len(chunk), wanted)
            yield chunk[:wanted]
