"""`on_error`: whether damage stops a run, or is logged, counted and capped."""

import logging
from collections.abc import Hashable

from tokenstream.arguments import whole_number
from tokenstream.errors import DamagedError, NotFoundError
from tokenstream.runtime.counters import Counters

DEFAULT_MAX_SKIPPED = 100
# What `on_error="skip"` may pass over. A network that is down is not damage.
SKIPPABLE = (DamagedError, NotFoundError)

_log = logging.getLogger("tokenstream")


class SkipPolicy:
    def __init__(
        self, on_error: str, max_skipped: int, counters: Counters, unit: str = "blocks"
    ) -> None:
        if on_error not in ("raise", "skip"):
            raise ValueError(f"on_error must be 'raise' or 'skip', not {on_error!r}")
        self.skips = on_error == "skip"
        self._limit = whole_number(max_skipped, "max_skipped")
        self._counters, self._unit = counters, unit
        self._seen: dict[Hashable, object] = {}

    @property
    def is_spent(self) -> bool:
        return len(self._seen) > self._limit

    def handle(self, error: Exception, place: Hashable, count: int = 1) -> None:
        """Raise `error`, or record that `count` units at `place` are passed over, only once."""
        if not self.skips:
            raise error
        mark = object()
        is_new = self._seen.setdefault(place, mark) is mark  # atomic, so it needs no lock
        self._seen.update(dict.fromkeys((place, unit) for unit in range(1, count)))
        if self.is_spent:
            raise DamagedError(
                f"More than max_skipped={self._limit} {self._unit} are damaged. The last: {error} "
                "`tokenstream verify` lists every damaged shard."
            ) from error
        if is_new:
            self._counters.add(f"skipped_{self._unit}", count)
            _log.warning("Passing over damaged data. %s", error)
