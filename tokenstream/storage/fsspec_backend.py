"""Any other file system that fsspec knows."""

import asyncio
import errno
import posixpath
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Any, TypeVar

import fsspec

from tokenstream.errors import ExistsError, NotFoundError, StorageError, TokenstreamError
from tokenstream.storage import urls
from tokenstream.storage.backend import Backend, FileInfo, Reply, is_partial, partial_name
from tokenstream.storage.retry import Fault, Retrier, is_transient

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
        span = {} if (start, end) == (0, None) else {"start": start, "end": end}
        data = self._call(url, retrier, lambda fs, path: bytes(fs.cat_file(path, **span)))
        retrier.counters.add("bytes_fetched", len(data))
        return Reply(iter([data]), None, "")

    def stat(self, url: str, retrier: Retrier) -> FileInfo | None:
        def describe(fs: Any, path: str) -> FileInfo | None:
            fs.invalidate_cache()
            info = fs.info(path)
            return None if info["type"] == "directory" else _file_info(url, info)

        try:
            return retrier.run(lambda: self._call(url, retrier, describe))
        except NotFoundError:
            return None

    def files(self, url: str, retrier: Retrier, *, deep: bool) -> list[FileInfo]:
        def find(fs: Any, path: str) -> list[FileInfo]:
            fs.invalidate_cache()
            found = fs.find(path, maxdepth=None if deep else 1, detail=True)
            folder = path.strip("/")
            return [
                _file_info(urls.join(url, name.strip("/")[len(folder) :].lstrip("/")), info)
                for name, info in found.items()
                if name.strip("/") != folder and not is_partial(posixpath.basename(name))
            ]

        try:
            return retrier.run(lambda: self._call(url, retrier, find))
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
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, KeyError):
            raise NotFoundError(f"Cannot {retrier.action}: it does not exist.") from None
        except (TokenstreamError, ImportError):
            raise
        except Exception as error:
            reason = urls.scrub(f"{type(error).__name__}: {error}", self._options)
            if _is_worth_retrying(error):
                raise Fault(reason) from None
            if not opened and isinstance(error, ValueError | TypeError):
                raise ValueError(f"Cannot {retrier.action}: {reason}") from None
            raise StorageError(f"Cannot {retrier.action}: {reason}") from None


def _is_worth_retrying(error: Exception) -> bool:
    answer = getattr(error, "response", error)
    for name in ("status", "status_code", "code"):
        status = getattr(answer, name, None)
        if isinstance(status, int) and status >= 400:
            return is_transient(status)
    # By name, since aiohttp and httpx need not be loaded.
    class_names = {kind.__name__ for kind in type(error).__mro__}
    return (
        isinstance(error, ConnectionError | TimeoutError | asyncio.TimeoutError | EOFError)
        or getattr(error, "errno", None) in (errno.EIO, errno.EBUSY, errno.ENETUNREACH)
        or bool(class_names & {"ClientConnectionError", "ClientPayloadError", "TransportError"})
    )


def _file_info(url: str, info: Mapping[str, Any]) -> FileInfo:
    version = next((info[field] for field in _VERSION_FIELDS if info.get(field)), "")
    if hasattr(version, "timestamp"):  # `info` and `find` may spell one moment differently.
        version = version.timestamp()
    return FileInfo(url, int(info["size"]), str(version))
