"""When to try again, how long to wait, and when to give up."""

import email.utils
import logging
import math
import os
import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from tokenstream.errors import DamagedError, StorageError
from tokenstream.runtime.counters import Counters
from tokenstream.storage import urls

T = TypeVar("T")

log = logging.getLogger("tokenstream")

WRONG_BYTES_TRIES = 5
_FIRST_WAIT_SECONDS = 0.1
_LONGEST_WAIT_SECONDS = 15.0
_FIRST_CONTACT_SECONDS = 10.0
_FIRST_KEYS_SECONDS = 3.0
_QUIET_SECONDS = 5.0
_jitter = random.SystemRandom()  # The global generator belongs to the training run.


def timeout_seconds() -> float:
    """How long a connection may be silent."""
    return _seconds("TOKENSTREAM_TIMEOUT", 30.0) or 30.0


def budget_seconds() -> float:
    """How long one operation is retried while it makes no progress."""
    return _seconds("TOKENSTREAM_RETRY_SECONDS", 600.0)


def is_transient(status: int) -> bool:
    return status in (408, 425, 429) or (status >= 500 and status not in (501, 505, 507))


def refetch_on_damage(
    url: str,
    attempt: Callable[[], T],
    *,
    tries: int,
    before_retry: Callable[[], object] = lambda: None,
) -> T:
    """Repeat `attempt` while it raises DamagedError, since the transfer may be at fault.

    A local file gets one try. An error from `before_retry` is final.
    """
    retries = 0 if urls.is_local(url) else tries - 1
    for _ in range(retries):
        with suppress(DamagedError):
            return attempt()
        before_retry()
    return attempt()


class Fault(Exception):
    """A failure that another attempt may not meet. It never leaves this package."""

    def __init__(self, reason: str, retry_after: str | None = None) -> None:
        super().__init__(reason)
        self.wait_seconds = _parse_retry_after(retry_after)


class Unreachable(Fault):
    """No connection could be made."""


class NoKeys(Fault):
    """Keys could not be found or renewed."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason)
        self.remedy = remedy


class WrongBytes(Fault):
    """An answer that failed its check. That rarely passes with time, so it gets few tries."""


class DeniedError(StorageError):
    """A refusal that some servers also give for a file that does not exist."""


class Retrier:
    """Retries one operation, which `action` names in errors.

    `known` says that the server has answered before. One that never has is more likely mistyped
    than down, so it is not waited for long.
    """

    def __init__(
        self,
        action: str,
        counters: Counters,
        *,
        known: bool = False,
        most_seconds: float = math.inf,
    ) -> None:
        self.action = action
        self.counters = counters
        self.known = known
        self.most_seconds = most_seconds

    def run(self, attempt: Callable[[], T]) -> T:
        backoff = Backoff(self)
        while True:
            try:
                result = attempt()
            except Fault as fault:
                backoff.wait(fault)
            else:
                self.known = True
                return result


class Backoff:
    """The waits in one unbroken series of failures."""

    def __init__(self, retrier: Retrier) -> None:
        self._retrier = retrier
        self._failures = self._wrong = 0
        self._since = 0.0

    def wait(self, fault: Fault) -> None:
        """Sleep until the next attempt is due, or raise if there is to be none."""
        action, now = self._retrier.action, time.monotonic()
        if not self._failures:
            self._since = now
        self._failures += 1
        if isinstance(fault, WrongBytes):
            self._wrong += 1
        if self._wrong >= WRONG_BYTES_TRIES:
            raise DamagedError(f"Cannot {action} after {self._wrong} tries: {fault}.")
        budget, spent = budget_seconds(), now - self._since
        remedy = "To wait longer, raise TOKENSTREAM_RETRY_SECONDS."
        if self._retrier.most_seconds < budget:
            budget, remedy = self._retrier.most_seconds, "Check the server."
        if isinstance(fault, Unreachable) and not self._retrier.known:
            budget = min(budget, _FIRST_CONTACT_SECONDS)
            remedy = "Check the address, and that the server is running."
        if isinstance(fault, NoKeys):
            budget = budget if self._retrier.known else min(budget, _FIRST_KEYS_SECONDS)
            remedy = fault.remedy
        if spent + fault.wait_seconds >= budget:
            asked = f", and asked for a wait of {fault.wait_seconds:.0f} s"
            raise StorageError(
                f"Cannot {action}: {fault}{asked if fault.wait_seconds >= 1 else ''}. "
                f"Gave up after {self._failures} tries in {spent:.0f} s. {remedy}"
            )
        longest = _FIRST_WAIT_SECONDS * 2.0 ** min(self._failures - 1, 20)
        pause = min(longest, _LONGEST_WAIT_SECONDS) * _jitter.uniform(0.5, 1)
        pause = min(fault.wait_seconds + pause, budget - spent)
        level = logging.WARNING if spent + pause > _QUIET_SECONDS else logging.DEBUG
        log.log(level, "Cannot %s: %s. Trying again in %.1f s.", action, str(fault), pause)
        self._retrier.counters.add("retries")
        time.sleep(pause)


def _parse_retry_after(header: str | None) -> float:
    if not header:
        return 0.0
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = email.utils.parsedate_to_datetime(header).timestamp() - time.time()
        except ValueError:
            return 0.0
    return max(0.0, seconds) if math.isfinite(seconds) else 0.0


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip()
    try:
        seconds = float(text) if text else default
    except ValueError:
        seconds = -1
    if not seconds >= 0:
        raise ValueError(f"{variable} must be a number of seconds, not {text!r}")
    return seconds
