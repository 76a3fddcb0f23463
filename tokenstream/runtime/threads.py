"""Background threads that never hold up Ctrl-C."""

import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_CLOSE_WAIT_SECONDS = 0.5


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Promise(Generic[T]):
    """A result that another thread will give. A Future costs ten times as much, for each window."""

    _value: T

    def __init__(self) -> None:
        self._error: BaseException | None = None
        self._is_open = True
        self._settled = threading.Lock()
        self._settled.acquire()

    def keep(self, value: T) -> None:
        self._value, self._is_open = value, False
        self._settled.release()

    def fail(self, error: BaseException) -> None:
        self._error, self._is_open = error, False
        self._settled.release()

    def result(self) -> T:
        if self._is_open:
            with self._settled:
                pass
        if self._error is not None:
            raise self._error
        return self._value


class ThreadPool:
    """A first-in, first-out pool of daemon threads.

    ThreadPoolExecutor joins its threads at exit, so one stalled request would block Ctrl-C.
    """

    # Kept on the class: an iterator may be closed at exit, once this module's names are gone.
    _is_exiting = staticmethod(sys.is_finalizing)

    def __init__(self, size: int, name: str) -> None:
        self._size, self._name, self._pid = size, f"tokenstream-{name}", os.getpid()
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.RLock()
        self._closed = False

    def submit(self, function: Callable[..., R], *args: Any) -> "Future[R]":
        future: Future[R] = Future()
        self._add(future, function, args)
        return future

    def start(self, function: Callable[..., None], *args: Any) -> None:
        """For a function that hands on its own result, and raises nothing."""
        self._add(None, function, args)

    def _add(self, future: "Future[Any] | None", function: Callable[..., Any], args: Any) -> None:
        with self._lock:
            if self._closed:
                if future is not None:
                    future.cancel()
                return
            if len(self._threads) < self._size:
                thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)
            self._tasks.put((future, function, args))

    def close(self, *, wait: bool = True) -> None:
        """Cancel the tasks that have not begun, and wait briefly for the rest."""
        if self._is_exiting() or os.getpid() != self._pid:
            return
        with self._lock:
            self._closed = True
            self._tasks.put(None)
        deadline = time.monotonic() + _CLOSE_WAIT_SECONDS
        while wait and self._threads:
            if (thread := self._threads.pop()) is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))

    def _work(self) -> None:
        while task := self._tasks.get():
            self._run(*task)
            del task  # An idle thread must not keep its last result alive.
        self._tasks.put(None)

    def _run(self, future: "Future[Any] | None", function: Callable[..., Any], args: Any) -> None:
        if future is None:
            if not self._closed:
                function(*args)
        elif self._closed:
            future.cancel()
        elif future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*args))
            except BaseException as error:
                future.set_exception(error)


def prefetch_map(
    function: Callable[[T], R], items: Iterable[T], *, threads: int, ahead: int | None = None
) -> Generator[R, None, None]:
    """Like `map`, on threads, with at most `ahead` results in the making or waiting."""
    pool = ThreadPool(threads, "map")
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= (ahead or 2 * threads):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.close()
