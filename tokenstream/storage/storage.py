"""The one door through which tokenstream reads and writes URLs."""

import io
from collections.abc import Callable, Generator, Mapping
from typing import Any, BinaryIO

from tokenstream.errors import DamagedError, ExistsError, NotFoundError
from tokenstream.storage import local, urls
from tokenstream.storage.backend import FileInfo, PendingFile
from tokenstream.storage.cache import Cache
from tokenstream.threads import Counters

Check = Callable[[bytes], object]
Files = list[FileInfo]


class Storage:
    def __init__(
        self, storage_options: Mapping[str, Any] | None = None, *, counters: Counters | None = None
    ) -> None:
        self._options = dict(storage_options or {})
        self.counters = counters or Counters()
        self.cache = Cache()

    def _fs(self, url: str) -> Any:
        import fsspec

        return fsspec.core.url_to_fs(url, **self._options)

    def read(self, url: str, *, check: Check | None = None) -> bytes:
        if urls.is_local(url):
            data = local.read(urls.normalize(url))
        else:
            fs, path = self._fs(url)
            try:
                data = fs.cat_file(path)
            except FileNotFoundError:
                raise NotFoundError(f"{urls.redact(url)} does not exist.") from None
        self.counters.add("requests")
        self.counters.add("bytes_fetched", len(data))
        if check:
            check(data)
        return data

    def read_range(
        self,
        url: str,
        start: int,
        end: int,
        *,
        check: Check | None = None,
        cache_key: str | None = None,
        object_size: int | None = None,
    ) -> bytes:
        if urls.is_local(url):
            data, size = local.read_range(urls.normalize(url), start, end)
        else:
            whole = self.read(url)
            data, size = whole[start:end], len(whole)
        self.counters.add("requests")
        self.counters.add("bytes_fetched", len(data))
        if size < end or object_size not in (None, size):
            raise DamagedError(f"{urls.redact(url)} has {size} bytes, not {object_size or end}.")
        if check:
            check(data)
        return data

    def stream(self, url: str, start: int = 0) -> Generator[bytes, None, None]:
        if urls.is_local(url):
            yield from local.stream(urls.normalize(url), start)
        else:
            yield self.read(url)[start:]

    def open(self, url: str) -> BinaryIO:
        return io.BytesIO(self.read(url))

    def stat(self, url: str) -> FileInfo | None:
        if urls.is_local(url):
            return local.stat(urls.normalize(url))
        fs, path = self._fs(url)
        return FileInfo(url, fs.size(path), "") if fs.isfile(path) else None

    def list(self, url: str) -> Files:
        if urls.is_local(url):
            return local.list_files(urls.normalize(url))
        fs, path = self._fs(url)
        found = fs.find(path, detail=True).items()
        return [FileInfo(url + n[len(path) :], i["size"], "") for n, i in found if n != path]

    def glob(self, pattern: str) -> Files:
        return local.glob(urls.normalize(pattern))

    def write(self, url: str, data: bytes, *, exclusive: bool = False) -> None:
        if urls.is_local(url):
            with local.LocalFile(urls.normalize(url), exclusive=exclusive) as file:
                file.write(data)
            return
        if exclusive and self.stat(url):
            raise ExistsError(f"{urls.redact(url)} already exists.")
        fs, path = self._fs(url)
        fs.pipe_file(path, data)

    def create(self, url: str) -> PendingFile:
        return local.LocalFile(urls.normalize(url)) if urls.is_local(url) else _Held(self, url)

    def remove(self, url: str) -> None:
        if urls.is_local(url):
            local.remove(urls.normalize(url))
        elif self.stat(url):
            fs, path = self._fs(url)
            fs.rm_file(path)


class _Held(PendingFile):
    def __init__(self, storage: Storage, url: str) -> None:
        self._storage, self._url, self._data = storage, url, io.BytesIO()

    def write(self, data: bytes | bytearray | memoryview) -> int:
        return self._data.write(data)

    def commit(self) -> None:
        self._storage.write(self._url, self._data.getvalue())

    def discard(self) -> None:
        self._data.close()
