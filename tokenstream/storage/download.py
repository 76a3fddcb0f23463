"""One object read in many requests: as a download that survives faults, or as a seekable file."""

import io
import logging
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

from tokenstream.errors import DamagedError, NotFoundError
from tokenstream.runtime.threads import prefetch_map
from tokenstream.storage import urls
from tokenstream.storage.backend import Backend, FileInfo, Reply
from tokenstream.storage.retry import Backoff, Fault, Retrier

log = logging.getLogger("tokenstream")

_FIRST_RANGE = 4 * 2**20
_RANGE = 8 * 2**20
_RANGES_IN_FLIGHT = 4
_SHORTEST_READ = 2**16
_LONGEST_READ_AHEAD = 2**23

_warned_about: set[str] = set()


class Download:
    """Notices a replaced object: every reply must agree with the first on its size and version."""

    def __init__(
        self, backend: Backend, url: str, retrier: Retrier, expected: FileInfo | None = None
    ) -> None:
        self._backend = backend
        self._url = url
        self._retrier = retrier
        self.size = expected.size if expected else None
        self._version = expected.version if expected else ""
        self._ranged = True

    def read(self, start: int, end: int | None) -> bytes:
        """The bytes that exist from `start` to `end`."""
        return b"".join(self._chunks(start, end))

    def stream(self, start: int) -> Generator[bytes, None, None]:
        first = self.read(start, start + _FIRST_RANGE)
        position = start + len(first)
        if len(first) < _FIRST_RANGE or position == self.size:
            if first:
                yield first
        elif self._ranged:
            # Where replies do not describe the object, it is looked at before and after.
            before = self._stat() if self.size is None else None
            if before:
                self.size = before.size
            size = self.size or 0
            yield first
            del first
            spans = ((at, min(at + _RANGE, size)) for at in range(position, size, _RANGE))
            yield from prefetch_map(
                self._read_all, spans, threads=_RANGES_IN_FLIGHT, ahead=_RANGES_IN_FLIGHT
            )
            if before and self._stat() != before:
                raise self._replaced()
        else:
            yield first
            yield from self._chunks(position, None)

    def _read_all(self, span: tuple[int, int]) -> bytes:
        data = self.read(*span)
        if len(data) != span[1] - span[0]:
            raise self._replaced()
        return data

    def _stat(self) -> FileInfo:
        if info := self._backend.stat(self._url, self._retrier):
            return info
        raise NotFoundError(f"{urls.redact(self._url)} was removed while it was being read.")

    def _chunks(self, position: int, end: int | None) -> Generator[bytes, None, None]:
        backoff = Backoff(self._retrier)
        while True:
            reached = position
            try:
                with closing(self._backend.get(self._url, position, end, self._retrier)) as reply:
                    self._accept(reply, position, end)
                    for chunk in reply.chunks:
                        wanted = chunk if end is None else chunk[: end - position]
                        position += len(wanted)
                        yield wanted
                        if position == end and (len(wanted) < len(chunk) or not reply.ranged):
                            break
                if reply.size is None or position >= min(reply.size, end or reply.size):
                    return
                if position == reached:
                    raise Fault("the server sent fewer bytes than it announced")
            except Fault as fault:
                if position == end:
                    return
                if position > reached:
                    backoff = Backoff(self._retrier)
                backoff.wait(fault)

    def _accept(self, reply: Reply, start: int, end: int | None) -> None:
        self._retrier.known = True
        if reply.version and self._version and reply.version != self._version:
            raise self._replaced()
        if reply.size is not None and self.size not in (None, reply.size):
            raise self._replaced()
        self._version = self._version or reply.version
        if reply.size is not None:
            self.size = reply.size
        self._ranged = reply.ranged
        if start and end and not reply.ranged:
            folder = urls.redact(urls.parent(self._url))
            if folder not in _warned_about:
                _warned_about.add(folder)
                log.warning(
                    "The server of %s ignores Range, so each read fetches its file from the "
                    "start. Use a server that honours Range, or copy the data to a disk.",
                    folder,
                )

    def _replaced(self) -> DamagedError:
        return DamagedError(
            f"{urls.redact(self._url)} was replaced while it was being read. "
            "Restore it, or start again on the new data."
        )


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
