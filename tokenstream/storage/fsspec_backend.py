"""Any other file system that fsspec knows."""

import posixpath
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import IO, Any, TypeVar

import fsspec
from fsspec.caching import BaseCache, ReadAheadCache

from tokenstream.errors import ExistsError, NotFoundError, TokenstreamError
from tokenstream.storage import urls
from tokenstream.storage.backend import Backend, FileInfo, Reply, is_partial, partial_name
from tokenstream.storage.filesystems.errors import NoRepositoryError, failure
from tokenstream.storage.retry import Retrier

T = TypeVar("T")

_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "created")
_SMALL_FILE = 2**24
_OURS = {
    "r2": "tokenstream.storage.filesystems.r2.R2FileSystem",
    "ipfs": "tokenstream.storage.filesystems.ipfs.IPFSFileSystem",
}


class FsspecBackend(Backend):
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._connected: set[Any] = set()

    def get(self, url: str, start: int, end: int | None, retrier: Retrier) -> Reply:
        def read(fs: Any, path: str) -> bytes:
            try:
                return bytes(_read(fs, path, start, end))
            except KeyError:
                fs.info(path)  # Some archives raise that for a missing member. This tells.
                raise

        data = self._call(url, retrier, read)
        retrier.counters.add("bytes_fetched", len(data))
        return Reply(iter([data]), None, "")

    def stat(self, url: str, retrier: Retrier) -> FileInfo | None:
        def describe(fs: Any, path: str) -> FileInfo | None:
            fs.invalidate_cache()
            info = fs.info(path)
            return None if info["type"] == "directory" else _file_info(url, info)

        try:
            return retrier.run(lambda: self._call(url, retrier, describe))
        except NoRepositoryError:
            raise
        except NotFoundError:
            return None

    def files(self, url: str, retrier: Retrier, *, deep: bool) -> list[FileInfo]:
        def find(fs: Any, path: str) -> list[FileInfo]:
            fs.invalidate_cache()
            folder = path.strip("/")
            return [
                _file_info(urls.join(url, name.strip("/")[len(folder) :].lstrip("/")), info)
                for name, info in _find(fs, path, deep)
                if name.strip("/") != folder and not is_partial(posixpath.basename(name))
            ]

        try:
            return retrier.run(lambda: self._call(url, retrier, find))
        except NoRepositoryError:
            raise
        except NotFoundError:
            return []

    def check_writable(self, url: str) -> None:
        self._open(url)

    def put(
        self, url: str, file: IO[bytes], size: int, retrier: Retrier, *, exclusive: bool
    ) -> None:
        def store(fs: Any, path: str) -> None:
            folder, name = posixpath.split(path)
            with suppress(OSError, NotImplementedError):  # Object stores have no folders.
                fs.makedirs(folder, exist_ok=True)
            file.seek(0)
            if fs.async_impl and size <= _SMALL_FILE:  # An object store: one atomic request.
                fs.pipe_file(path, file.read())
                return
            # fsspec publishes an open file even when an exception ends it, so hide it till whole.
            hidden = posixpath.join(folder, partial_name(name))
            try:
                with fs.open(hidden, "wb") as target:
                    shutil.copyfileobj(file, target, _SMALL_FILE)
                fs.mv(hidden, path)
            except BaseException:
                with suppress(Exception):
                    fs.rm_file(hidden)
                raise

        if exclusive and self.stat(url, retrier):
            raise ExistsError(f"{urls.redact(url)} already exists.")
        retrier.run(lambda: self._call(url, retrier, store))

    def remove(self, url: str, retrier: Retrier) -> None:
        with suppress(NotFoundError):
            retrier.run(lambda: self._call(url, retrier, lambda fs, path: fs.rm_file(path)))

    def _open(self, url: str) -> tuple[Any, str]:
        for protocol, class_path in _OURS.items():
            if f"::{protocol}://" in url:
                fsspec.register_implementation(protocol, class_path, clobber=True)
        fs, path = fsspec.core.url_to_fs(url, **self._options)
        if fs.async_impl and fs.cachable:
            self._connected.add(fs)  # A forked child must not close its parent's connections.
        return fs, path

    def _call(self, url: str, retrier: Retrier, work: Callable[[Any, str], T]) -> T:
        retrier.counters.add("requests")
        opened = False
        try:
            fs, path = self._open(url)
            opened = True
            return work(fs, path)
        except (TokenstreamError, ImportError):
            raise
        except Exception as error:
            raise failure(error, url, retrier.action, self._options, opened=opened) from None


def _read(fs: Any, path: str, start: int, end: int | None) -> Any:
    if (start, end) == (0, None):
        return fs.cat_file(path)
    if end is None or not _is_generic(fs, "cat_file"):
        return fs.cat_file(path, start=start, end=end)
    with fs.open(path, "rb") as file:
        if isinstance(getattr(file, "cache", None), ReadAheadCache):  # It would add 5 MiB.
            file.cache = BaseCache(file.blocksize, file.cache.fetcher, file.size)
            end = min(end, file.size)
        file.seek(start)
        return file.read(max(0, end - start))


def _find(fs: Any, path: str, deep: bool) -> Iterator[tuple[str, Any]]:
    """The name and details of each file. fsspec's generic search omits a folder on any OSError."""
    if not _is_generic(fs, "find"):
        yield from fs.find(path, maxdepth=None if deep else 1, detail=True).items()
        return
    for info in fs.ls(path, detail=True):
        if info["type"] != "directory":
            yield info["name"], info
        elif deep and info["name"].strip("/") != path.strip("/"):
            with suppress(FileNotFoundError):
                yield from _find(fs, info["name"].rstrip("/"), deep)


def _is_generic(fs: Any, method: str) -> bool:
    """Whether the file system leaves a method to fsspec's base class."""
    generic = getattr(fsspec.AbstractFileSystem, method)
    return getattr(getattr(fs, method), "__func__", None) is generic


def _file_info(url: str, info: Mapping[str, Any]) -> FileInfo:
    version = next((info[field] for field in _VERSION_FIELDS if info.get(field)), "")
    if hasattr(version, "timestamp"):  # `info` and `find` may spell one moment differently.
        version = version.timestamp()
    return FileInfo(url, int(info["size"]), str(version))
