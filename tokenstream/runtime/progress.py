"""Progress bars."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tokenstream.errors import printable

_LOG_INTERVAL_SECONDS = 10.0


@contextmanager
def progress_bar(
    label: str, total: float | None, *, show: bool = True
) -> Iterator[Callable[[float], None]]:
    """Show progress and time left on stderr. Yields a function that takes the work just done."""
    if not show:
        yield lambda amount: None
    elif sys.stderr.isatty():
        from rich import progress
        from rich.console import Console

        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
        )
        with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(printable(label), total=total)
            yield lambda amount: bar.advance(task, amount)
    else:
        yield _ProgressLog(printable(label), total).advance


class _ProgressLog:
    """A line now and then, for logs where a bar cannot redraw itself."""

    def __init__(self, label: str, total: float | None) -> None:
        self._label, self._total, self._done = label, total, 0.0
        self._started = self._printed = time.monotonic()

    def advance(self, amount: float) -> None:
        self._done += amount
        now = time.monotonic()
        if now - self._printed < _LOG_INTERVAL_SECONDS or not self._done:
            return
        self._printed = now
        if self._total:
            share = min(self._done / self._total, 1.0)
            status = f"{share:.0%}, {(now - self._started) * (1 - share) / share:.0f} s left"
        else:
            status = f"{self._done:,.0f} done"
        print(f"{self._label}: {status}", file=sys.stderr, flush=True)
