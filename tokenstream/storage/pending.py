"""Files that appear whole or not at all, and leave nothing behind when their writer is killed."""

import errno
import fcntl
import os
import socket
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from tokenstream.errors import ExistsError, StorageError
from tokenstream.storage.backend import PendingFile, is_partial, partial_name
from tokenstream.storage.local import failure

_HOST_TAG = f"{zlib.crc32(socket.gethostname().encode()):08x}"
_ABANDONED_SECONDS = 24 * 3600
_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)
_WRITEBACK_STEP = 8 << 20

_next_sweep: dict[str, float] = {}


class LocalFile(PendingFile):
    """Written under a hidden name beside its target, then renamed. Locked while in the making."""

    def __init__(self, path: str, *, exclusive: bool = False) -> None:
        self._path, self._exclusive = path, exclusive
        self._committed = False
        self._size = 0
        self._sent = 0  # How much of it the disk has been told to write.
        folder, name = os.path.split(path)
        try:
            os.makedirs(folder, exist_ok=True)
            _sweep(folder)
            while True:
                self._partial = os.path.join(folder, partial_name(name, _HOST_TAG))
                # Unbuffered, so that a forked child has nothing to flush into it.
                self._file = open(self._partial, "xb", buffering=0)  # noqa: SIM115
                # Not `file_lock`: this locks the data itself, to tell a sweep that it is in use.
                with suppress(OSError):
                    fcntl.flock(self._file, fcntl.LOCK_EX)
                if os.path.exists(self._partial):  # Else a sweep came before the lock.
                    break
                self._file.close()
        except OSError as error:
            raise failure("write", path, error) from None

    def write(self, data: bytes | bytearray | memoryview) -> int:
        try:
            written = _write_all(self._file, data)
        except OSError as error:
            self.discard()
            raise failure("write", self._path, error) from None
        self._size += written
        unsent = self._size - self._sent
        if unsent >= _WRITEBACK_STEP and hasattr(os, "posix_fadvise"):
            # This starts the disk on the new bytes, so that `commit` has little to wait for.
            with suppress(OSError):
                os.posix_fadvise(self._file.fileno(), self._sent, unsent, os.POSIX_FADV_DONTNEED)
            self._sent = self._size
        return written

    def commit(self) -> None:
        if self._committed:
            return
        if self._file.closed:
            raise StorageError(f"Cannot finish {self._path}: it was discarded. Write it again.")
        try:
            os.fsync(self._file.fileno())
            if self._exclusive:
                self._claim_name()
            else:
                os.replace(self._partial, self._path)
            self._committed = True
        except FileExistsError:
            raise ExistsError(f"{self._path} already exists.") from None
        except OSError as error:
            raise failure("write", self._path, error) from None
        finally:
            self.discard()
        _sync_folder(os.path.dirname(self._path))

    def discard(self) -> None:
        with suppress(OSError):
            os.unlink(self._partial)
        with suppress(OSError):
            self._file.close()

    def _claim_name(self) -> None:
        try:
            os.link(self._partial, self._path)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            open(self._path, "xb").close()
            os.replace(self._partial, self._path)


class SpooledFile(PendingFile):
    """Gathered in a temporary file that has no name, then uploaded."""

    def __init__(self, label: str, upload: Callable[[IO[bytes], int], None]) -> None:
        self._label, self._upload = label, upload
        self._committed = False
        self._size = 0
        self._pid = os.getpid()
        try:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        except OSError as error:
            raise self._failure(error) from None

    def write(self, data: bytes | bytearray | memoryview) -> int:
        try:
            written = _write_all(self._file, data)
        except OSError as error:
            self.discard()
            raise self._failure(error) from None
        self._size += written
        return written

    def commit(self) -> None:
        if self._committed:
            return
        if self._file.closed:
            raise StorageError(f"Cannot finish {self._label}: it was discarded. Write it again.")
        try:
            self._upload(self._file, self._size)
            self._committed = True
        finally:
            self.discard()

    def discard(self) -> None:
        with suppress(OSError, ValueError), self._file:
            if os.getpid() == self._pid:
                self._file.truncate(0)  # Or a forked child's copy of it would hold the space.

    def _failure(self, error: OSError) -> StorageError:
        return StorageError(
            f"Cannot keep {self._label} in {tempfile.gettempdir()} until it is uploaded: "
            f"{error.strerror}. Set TMPDIR to a folder with room for a few shards."
        )


def link(source: str, target: str) -> bool:
    """Make `target` a second name of `source`, in one step. False where that cannot be done."""
    folder, name = os.path.split(target)
    partial = os.path.join(folder, partial_name(name, _HOST_TAG))
    try:
        os.makedirs(folder, exist_ok=True)
        os.link(os.path.realpath(source), partial)
        os.replace(partial, target)
    except OSError:
        return False
    finally:
        with suppress(OSError):
            os.unlink(partial)  # A rename keeps both names when they are one file already.
    _sync_folder(folder)
    return True


def _write_all(file: IO[bytes], data: bytes | bytearray | memoryview) -> int:
    view = memoryview(data)
    rest = view.cast("B") if view.nbytes else memoryview(b"")
    while rest:
        rest = rest[file.write(rest) :]
    return view.nbytes


def _sync_folder(folder: str) -> None:
    """Make a rename last, so that after a power cut a manifest never outlives its shards."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _sweep(folder: str) -> None:
    """Remove the partial files of dead writers, in at most 1 % of the time."""
    started = time.monotonic()
    if started < _next_sweep.get(folder, 0):
        return
    with suppress(OSError):
        for name in filter(is_partial, os.listdir(folder)):
            path = os.path.join(folder, name)
            with suppress(OSError), open(path, "r+b") as file:
                # On a shared file system, another machine's lock may not be seen from here.
                age = time.time() - os.fstat(file.fileno()).st_mtime
                if name.endswith(f"{_HOST_TAG}.partial") or age > _ABANDONED_SECONDS:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    os.unlink(path)
    if len(_next_sweep) > 10_000:
        _next_sweep.clear()
    _next_sweep[folder] = started + 100 * (time.monotonic() - started)
