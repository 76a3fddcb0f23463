"""Local files, read with no layer between the caller and the system call."""

import errno
import glob as globbing
import os
import stat as modes
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

from tokenstream.errors import DamagedError, NotFoundError, StorageError
from tokenstream.runtime.memory import Pool
from tokenstream.storage.backend import FileInfo, is_partial

Data = TypeVar("Data", bytes, memoryview)

_STREAM_CHUNK = 2**20


def read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError as error:
        raise failure("read", path, error) from None


def read_range(
    path: str, start: int, end: int, take: Callable[[int, int, int], Data]
) -> tuple[Data, int]:
    """The bytes that exist from `start` to `end`, and the size of the file.

    `take` is `take_bytes` or `take_view`.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY)  # A file object would double a short read's time.
        try:
            status = os.fstat(descriptor)
            if modes.S_ISDIR(status.st_mode):
                raise IsADirectoryError
            wanted = max(0, min(end, status.st_size) - start)
            return take(descriptor, start, wanted), status.st_size
        finally:
            os.close(descriptor)
    except OSError as error:
        raise failure("read", path, error) from None


def take_bytes(descriptor: int, start: int, size: int) -> bytes:
    data = b""
    while len(data) < size and (more := os.pread(descriptor, size - len(data), start + len(data))):
        data += more
    return data


def take_view(pool: Pool, descriptor: int, start: int, size: int) -> memoryview:
    """In memory that is used again, which spares a read of several MB its page faults."""
    view, filled = pool.empty((size,), "u1").data, 0
    while filled < size and (count := os.preadv(descriptor, [view[filled:]], start + filled)):
        filled += count
    return view[:filled]


def stream(path: str, start: int) -> Generator[bytes, None, None]:
    try:
        with open(path, "rb", buffering=0) as file:
            before = os.fstat(file.fileno())
            if start:
                file.seek(start)
            while chunk := file.read(_STREAM_CHUNK):
                yield chunk
            if modes.S_ISREG(before.st_mode) and stat(path) != _info(path, before):
                raise DamagedError(f"{path} was replaced while it was being read. Start again.")
    except OSError as error:
        raise failure("read", path, error) from None


def stat(path: str) -> FileInfo | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            return None
        raise failure("read", path, error) from None
    return None if modes.S_ISDIR(status.st_mode) else _info(path, status)


def list_files(folder: str) -> list[FileInfo]:
    return sorted(_walk(folder, frozenset()))


def glob(pattern: str) -> list[FileInfo]:
    paths = set(globbing.glob(pattern, recursive=True))
    return sorted(info for path in paths if (info := _listed(path)))


def remove(path: str) -> None:
    try:
        os.unlink(path)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise failure("remove", path, error) from None


def _walk(folder: str, above: frozenset[tuple[int, int]]) -> Iterator[FileInfo]:
    try:
        status = os.stat(folder)
        entries = list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise failure("list", folder, error) from None
    if (identity := (status.st_dev, status.st_ino)) in above:  # A link back to an outer folder.
        return
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, above | {identity})
        elif not is_partial(entry.name) and (info := _listed(entry.path)):
            yield info


def _listed(path: str) -> FileInfo | None:
    """A broken link is listed, so that reading it fails and a shard is not passed over."""
    info = stat(path)
    if info is None and os.path.islink(path) and not os.path.exists(path):
        return FileInfo(path, os.lstat(path).st_size, "")
    return info


def _info(path: str, status: os.stat_result) -> FileInfo:
    return FileInfo(path, status.st_size, str(status.st_mtime_ns))


def failure(verb: str, path: str, error: OSError) -> StorageError:
    if verb == "read" and isinstance(error, FileNotFoundError | NotADirectoryError):
        return NotFoundError(f"{path} does not exist.")
    if verb == "read" and isinstance(error, IsADirectoryError):
        return NotFoundError(f"{path} is a folder, not a file.")
    return StorageError(f"Cannot {verb} {path}: {error.strerror or error}.")
