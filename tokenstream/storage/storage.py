"""The one door through which tokenstream reads and writes URLs."""

import io
import os
import re
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, BinaryIO, TypeVar, overload

from tokenstream.errors import DamagedError, NotFoundError, TokenstreamError
from tokenstream.runtime.counters import Counters
from tokenstream.storage import local, registry, urls
from tokenstream.storage.backend import Backend, FileInfo, PendingFile
from tokenstream.storage.cache.ranges import Cache
from tokenstream.storage.download import Download, RangeFile
from tokenstream.storage.pending import LocalFile, SpooledFile
from tokenstream.storage.retry import (
    WRONG_BYTES_TRIES,
    DeniedError,
    Retrier,
    refetch_on_damage,
    timeout_seconds,
)
from tokenstream.storage.urls import cut_chain, scrub

T = TypeVar("T")
Files = list[FileInfo]

_BUFFER = 2**16


class Storage:
    """Local paths and URLs of any kind, with retries. Picklable, thread-safe and fork-safe.

    `counters` totals "requests", "bytes_fetched", "retries", "cache_hits" and "cache_misses".
    A `parse` or `check` raises DamagedError for wrong bytes. Remote ones are then fetched a few
    times more.
    """

    def __init__(
        self, storage_options: Mapping[str, Any] | None = None, *, counters: Counters | None = None
    ) -> None:
        if not isinstance(storage_options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}")
        self._options = dict(storage_options or {})
        self.counters = counters or Counters()
        self.cache = Cache()
        self._backends: dict[tuple[int, str], Backend] = {}
        self._known_servers: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_backends": {}, "_known_servers": self._known_servers.copy()}

    @overload
    def read(self, url: str) -> bytes: ...

    @overload
    def read(self, url: str, *, parse: Callable[[bytes], T]) -> T: ...

    def read(self, url: str, *, parse: Callable[[bytes], Any] = bytes) -> Any:
        """A whole small object, in one request; or what `parse` makes of it."""
        if urls.is_local(url):
            data = local.read(_path(url))
            self._count(len(data))
            return parse(data)
        with self._remote("read", url) as (backend, url, retrier):
            try:
                return self._fetch(
                    url, lambda: Download(backend, url, retrier).read(0, None), parse
                )
            except DeniedError as error:
                if not backend.hides_absence(url, retrier):
                    raise
                raise NotFoundError(f"{error} A missing file gets the same answer.") from None

    def read_range(
        self,
        url: str,
        start: int,
        end: int,
        *,
        check: Callable[[bytes], object] | None = None,
        cache_key: str | None = None,
        object_size: int | None = None,
    ) -> bytes:
        """`parse_range` for a caller that wants the bytes themselves."""

        def checked(data: bytes) -> bytes:
            if check:
                check(data)
            return data

        return self.parse_range(
            url, start, end, parse=checked, cache_key=cache_key, object_size=object_size
        )

    def parse_range(
        self,
        url: str,
        start: int,
        end: int,
        *,
        parse: Callable[[bytes], T],
        cache_key: str | None = None,
        object_size: int | None = None,
    ) -> T:
        """What `parse` makes of exactly the bytes from `start` to `end`, read in one request.

        `cache_key` names the content: remote bytes are then fetched once for each machine.
        """
        if not 0 <= start <= end:
            raise ValueError(f"{start} to {end} is not a range of bytes in {urls.redact(url)}")
        if urls.is_local(url):
            return parse(self._read_local(url, start, end, object_size, local.take_bytes))

        def fetch() -> bytes:
            with self._remote("read", url) as (backend, normal, retrier):
                download = Download(backend, normal, retrier)
                data = download.read(start, end) if end > start else b""
            _check_size(url, len(data), start, end, size=download.size, expected=object_size)
            return data

        if cache_key is None or not self.cache.limit:
            return self._fetch(url, fetch, parse)
        if hit := self._cached(cache_key, end - start, parse):
            return hit[0]
        # A holder that is suspended, or stuck on a server of its own, must not stop us for good.
        with self.cache.lock(cache_key, timeout=2 * timeout_seconds()):
            if hit := self._cached(cache_key, end - start, parse):
                return hit[0]
            self.counters.add("cache_misses")
            data, parsed = self._fetch(url, fetch, lambda data: (data, parse(data)))
            self.cache.put(cache_key, data)
            return parsed

    def read_view(
        self,
        url: str,
        start: int,
        end: int,
        *,
        check: Callable[[bytes | memoryview], object],
        cache_key: str,
        object_size: int,
    ) -> memoryview:
        """`read_range` for the hot path, where a local read spares the heap its page faults."""
        if not urls.is_local(url):
            data = self.read_range(
                url, start, end, check=check, cache_key=cache_key, object_size=object_size
            )
            return memoryview(data)
        view = self._read_local(url, start, end, object_size, local.take_view)
        check(view)
        return view

    def stream(self, url: str, start: int = 0) -> Generator[bytes, None, None]:
        """The object in order, in large chunks. Raises if it is replaced meanwhile."""
        if urls.is_local(url):
            for chunk in local.stream(_path(url), start):
                self._count(len(chunk))
                yield chunk
        else:
            with self._remote("read", url) as (backend, url, retrier):
                yield from Download(backend, url, retrier).stream(start)

    def open(self, url: str, *, offset: int = 0, size: int | None = None) -> BinaryIO:
        """A seekable, buffered, read-only file: the object, or `size` bytes of it from `offset`."""
        info = self.stat(url)
        if info is None:
            self.read_range(url, 0, 1)  # Its error says why.
            raise NotFoundError(f"{urls.redact(url)} is not a file.")

        def read_range(start: int, end: int) -> bytes:
            if urls.is_local(url):
                return self.read_range(url, start, end, object_size=info.size)
            with self._remote("read", url) as (backend, normal, retrier):
                data = Download(backend, normal, retrier, info).read(start, end)
            _check_size(url, len(data), start, end, size=None, expected=None)
            return data

        rest = max(0, info.size - offset)
        part = RangeFile(
            lambda start, end: read_range(offset + start, offset + end),
            rest if size is None else min(size, rest),
        )
        return io.BufferedReader(part, _BUFFER)

    def stat(self, url: str) -> FileInfo | None:
        """None when there is no such file, as for a folder."""
        if urls.is_local(url):
            return local.stat(_path(url))
        with self._remote("read", url) as (backend, url, retrier):
            try:
                return backend.stat(url, retrier)
            except DeniedError:
                if backend.hides_absence(url, retrier):
                    return None
                raise

    def list(self, url: str) -> Files:
        """The files at any depth below a folder, sorted by URL. Empty when it is absent."""
        if urls.is_local(url):
            return local.list_files(urls.normalize(url))
        with self._remote("list", url) as (backend, url, retrier):
            return sorted(backend.files(url, retrier, deep=True))

    def glob(self, pattern: str) -> Files:
        if urls.is_local(pattern):
            return local.glob(urls.normalize(pattern))
        from fsspec.utils import glob_translate

        folder = pattern = urls.normalize(pattern)
        while urls.has_glob(folder):
            if urls.parent(folder) == folder:
                raise ValueError(f"{urls.redact(pattern)} has a wildcard in its bucket or host.")
            folder = urls.parent(folder)
        if folder == pattern:
            return [info] if (info := self.stat(pattern)) else []
        wanted = urls.relative(pattern, folder)
        matches = re.compile(glob_translate(wanted)).match
        with self._remote("list", folder) as (backend, folder, retrier):
            found = backend.files(folder, retrier, deep="/" in wanted or "**" in wanted)
        hidden_too = urls.name(pattern).startswith(".")
        return sorted(
            info
            for info in found
            if matches(urls.relative(info.url, folder))
            and (hidden_too or not urls.name(info.url).startswith("."))
        )

    def write(self, url: str, data: bytes, *, exclusive: bool = False) -> None:
        """Store `data` whole or not at all. With `exclusive`, an existing file is an error."""
        if urls.is_local(url):
            with LocalFile(_path(url), exclusive=exclusive) as file:
                file.write(data)
        else:
            self._upload(url, io.BytesIO(data), memoryview(data).nbytes, exclusive=exclusive)

    def create(self, url: str) -> PendingFile:
        if urls.is_local(url):
            return LocalFile(_path(url))
        with self._remote("write", url) as (backend, url, _):
            backend.check_writable(url)
        return SpooledFile(urls.redact(url), partial(self._upload, url))

    def remove(self, url: str) -> None:
        """A missing file is fine."""
        if urls.is_local(url):
            local.remove(_path(url))
        else:
            with self._remote("remove", url) as (backend, url, retrier):
                backend.remove(url, retrier)

    def _upload(self, url: str, file: IO[bytes], size: int, *, exclusive: bool = False) -> None:
        with self._remote("write", url) as (backend, url, retrier):
            backend.check_writable(url)
            backend.put(url, file, size, retrier, exclusive=exclusive)

    @contextmanager
    def _remote(self, verb: str, url: str) -> Iterator[tuple[Backend, str, Retrier]]:
        url = urls.normalize(url)
        shown = urls.redact(url)
        server = "/".join(shown.split("/")[:3])
        retrier = Retrier(f"{verb} {shown}", self.counters, known=server in self._known_servers)
        try:
            key = (os.getpid(), urls.protocol(url) + ("::" if "::" in url else ""))
            if key not in self._backends:
                self._backends[key] = registry.backend_for(url, self._options)
            yield self._backends[key], url, retrier
        except (TokenstreamError, ValueError, TypeError) as error:
            if len(error.args) == 1:
                error.args = (scrub(str(error), self._options),)
            cut_chain(error)
            raise
        finally:
            if retrier.known:
                self._known_servers.add(server)

    def _read_local(
        self,
        url: str,
        start: int,
        end: int,
        object_size: int | None,
        take: Callable[[int, int, int], local.Data],
    ) -> local.Data:
        data, size = local.read_range(_path(url), start, end, take)
        _check_size(url, len(data), start, end, size=size, expected=object_size)
        self._count(len(data))
        return data

    def _count(self, size: int) -> None:
        self.counters.add("requests")
        self.counters.add("bytes_fetched", size)

    def _fetch(self, url: str, fetch: Callable[[], bytes], parse: Callable[[bytes], T]) -> T:
        """Damage that `fetch` reports, such as a wrong size, is final. That of `parse` is not."""
        data = fetch()

        def fetch_again() -> None:
            nonlocal data
            self.counters.add("retries")
            data = fetch()

        return refetch_on_damage(
            url, lambda: parse(data), tries=WRONG_BYTES_TRIES, before_retry=fetch_again
        )

    def _cached(self, key: str, size: int, parse: Callable[[bytes], T]) -> tuple[T] | None:
        """None for a miss. A hit is in a tuple, since `parse` may give anything."""
        data = self.cache.get(key)
        if data is None or len(data) != size:
            return None
        try:
            parsed = parse(data)
        except DamagedError:
            self.cache.drop(key)
            return None
        self.counters.add("cache_hits")
        return (parsed,)


def _path(url: str) -> str:
    return url if url.startswith("/") else urls.normalize(url)


def _check_size(
    url: str, received: int, start: int, end: int, *, size: int | None, expected: int | None
) -> None:
    """Raise unless the whole range came, from an object whose `size` is the `expected` one."""
    is_other_size = size is not None and expected is not None and size != expected
    if received == end - start and not is_other_size:
        return
    if size is None:
        found = f"ends before byte {end:,}"
    elif is_other_size:
        found = f"has {size:,} bytes where {expected:,} were expected"
    else:
        found = f"has {size:,} bytes where at least {end:,} were expected"
    raise DamagedError(
        f"{urls.redact(url)} {found}: it was cut short or replaced. Restore it from a copy."
    )
