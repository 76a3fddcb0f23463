"""Named totals that threads can share."""

import os
import threading
import weakref
from typing import Any


class Counters:
    """Named totals. A copy in another process, forked or unpickled, starts from zero."""

    _totals: dict[str, float]

    def __init__(self) -> None:
        self.reset()
        _live_counters.add(self)

    def add(self, name: str, amount: float = 1) -> None:
        with self._lock:
            self._totals[name] = self._totals.get(name, 0) + amount

    def totals(self) -> dict[str, float]:
        with self._lock:
            return dict(self._totals)

    def take(self) -> dict[str, float]:
        """The totals, which then start again from zero."""
        with self._lock:
            totals, self._totals = self._totals, {}
        return totals

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._totals = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Counters, ()


_live_counters: "weakref.WeakSet[Counters]" = weakref.WeakSet()


def _reset_counters() -> None:
    for counters in _live_counters:
        counters.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_counters)
