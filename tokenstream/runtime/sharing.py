"""A cache for threads, in which each value is made once however many ask at the same moment."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from tokenstream.runtime.threads import Promise

T = TypeVar("T")


class SharedValues(Generic[T]):
    """Keeps the last used values up to a total `size_of`, and any that somebody still holds."""

    def __init__(self, room: int = 0, size_of: Callable[[T], int] = lambda value: 1) -> None:
        self.room = room
        self._size_of = size_of
        self._lock = threading.Lock()
        self._alive: WeakValueDictionary[Hashable, T] = WeakValueDictionary()
        self._in_the_making: dict[Hashable, Promise[T]] = {}
        self._kept: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._size = 0

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if (value := self._alive.get(key)) is not None:
                self._keep(key, value)
                return value
            others = self._in_the_making.get(key)
            if others is None:
                own = self._in_the_making[key] = Promise()
        if others is not None:
            return others.result()
        try:
            value = make()
            with self._lock:
                self._alive[key] = value
                self._keep(key, value)
            own.keep(value)
            return value
        except BaseException as error:
            own.fail(error)
            raise
        finally:
            with self._lock:
                del self._in_the_making[key]

    def _keep(self, key: Hashable, value: T) -> None:
        if key in self._kept:
            self._kept.move_to_end(key)
        elif self.room:
            self._kept[key] = value, self._size_of(value)
            self._size += self._kept[key][1]
            while self._size > self.room and len(self._kept) > 1:
                self._size -= self._kept.popitem(last=False)[1][1]
