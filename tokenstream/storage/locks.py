"""Locks between the threads and processes of one machine. They die with their holder.

Two things that a general lock library does not promise are needed here: a lock's file goes away on
release, and a forked worker never keeps its parent's lock alive.
"""

import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

_FORK_WAIT_SECONDS = 30

_open_locks: set[int] = set()
_setup = threading.RLock()
_turn = threading.Lock()


def setup_lock() -> AbstractContextManager[object]:
    """Guards this process's late imports and first connections. A fork waits for it."""
    return _setup


@contextmanager
def file_lock(path: str, timeout: float | None) -> Iterator[bool]:
    """Yields whether the lock is held: not on a read-only disk, nor once `timeout` has passed.

    The file is removed on release, so that a lock for each cache key leaves nothing behind.
    """
    owner = os.getpid()
    descriptor = _acquire(path, timeout)
    try:
        yield descriptor is not None
    finally:
        if descriptor is not None and os.getpid() == owner:
            with suppress(OSError):
                os.unlink(path)
            _release(descriptor)


@contextmanager
def locked_file(path: str, timeout: float) -> Iterator[int | None]:
    """A file that many threads change briefly, open and locked. None where `file_lock` is not held.

    This process's threads queue for it, so that only one of them polls.
    """
    turn = _turn
    if not turn.acquire(timeout=timeout):
        yield None
        return
    descriptor = None
    try:
        yield (descriptor := _acquire(path, timeout))
    finally:
        if descriptor is not None:
            _release(descriptor)
        turn.release()


def _acquire(path: str, timeout: float | None) -> int | None:
    started = time.monotonic()
    while True:
        try:
            descriptor = _open(path)
        except OSError:
            return None
        held = False
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed the file after we opened it.
            held = os.path.samestat(os.fstat(descriptor), os.stat(path))
            if held:
                return descriptor
        except (BlockingIOError, FileNotFoundError):
            pass
        except OSError:
            return None
        finally:
            if not held:
                _release(descriptor)
        waited = time.monotonic() - started
        if timeout is not None and waited > timeout:
            return None
        time.sleep(min(0.001 + waited / 8, 0.1))


def _open(path: str) -> int:
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    _open_locks.add(descriptor)
    return descriptor


def _release(descriptor: int) -> None:
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    _open_locks.discard(descriptor)
    os.close(descriptor)


def _before_fork() -> None:
    """A child that was forked in the middle of an import would hang on repeating it."""
    if _setup.acquire(timeout=_FORK_WAIT_SECONDS):
        _setup.release()


def _after_fork() -> None:
    global _setup, _turn
    _setup = threading.RLock()
    _turn = threading.Lock()
    # A child's copy of a descriptor would keep the lock of a killed parent alive.
    while _open_locks:
        with suppress(OSError):
            os.close(_open_locks.pop())


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
