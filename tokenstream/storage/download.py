"""Reads from one remote object that survive faults and notice when it is replaced."""

import logging
from collections.abc import Generator
from contextlib import closing

from tokenstream.errors import DamagedError, NotFoundError
from tokenstream.runtime.threads import prefetch_map
from tokenstream.storage import urls
from tokenstream.storage.backend import Backend, FileInfo, Reply
from tokenstream.storage.retry import Backoff, Effort, Fault

log = logging.getLogger(__name__)

_FIRST_RANGE = 4 * 2**20
_RANGE = 8 * 2**20
_RANGES_IN_FLIGHT = 4

_warned_about: set[str] = set()


class Download:
    """Every reply must agree with the first on the object's size and version."""

    def __init__(
        self, backend: Backend, url: str, effort: Effort, expected: FileInfo | None = None
    ) -> None:
        self._backend, self._url, self._effort = backend, url, effort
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
            yield from [first] if first else []
        elif self._ranged:
            # Where replies do not describe the object, it is looked at before and after.
            before = self._stat() if self.size is None else None
            size = self.size = before.size if before else self.size or 0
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
        if info := self._backend.stat(self._url, self._effort):
            return info
        raise NotFoundError(f"{urls.redact(self._url)} was removed while it was being read.")

    def _chunks(self, position: int, end: int | None) -> Generator[bytes, None, None]:
        backoff = Backoff(self._effort)
        while True:
            reached = position
            try:
                with closing(self._backend.get(self._url, position, end, self._effort)) as reply:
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
                    backoff = Backoff(self._effort)
                backoff.wait(fault)

    def _accept(self, reply: Reply, start: int, end: int | None) -> None:
        self._effort.known = True
        if reply.version and self._version and reply.version != self._version:
            raise self._replaced()
        if reply.size is not None and self.size not in (None, reply.size):
            raise self._replaced()
        self._version = self._version or reply.version
        self.size = self.size if reply.size is None else reply.size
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
