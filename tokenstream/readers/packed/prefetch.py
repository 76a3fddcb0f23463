"""Rows of the stream as stretches of buffers, which threads fill ahead of their use."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import lru_cache, partial
from itertools import islice
from typing import NamedTuple
from weakref import WeakValueDictionary

from tokenstream.catalog.runs import SKIPPABLE, FetchedRun, RunReader
from tokenstream.catalog.skipping import SkipPolicy
from tokenstream.plan.dealing import Dealer, Visit, visits
from tokenstream.plan.mixing import Mixer
from tokenstream.plan.windows import Pass, Window
from tokenstream.runtime.threads import ThreadPool, usable_cores
from tokenstream.storage import urls
from tokenstream.tokens.buffer import DAMAGED, WindowBuffer, blank_buffer, fill_buffer
from tokenstream.tokens.source import TokenSource

BufferSlice = tuple[WindowBuffer, int, int]

_REMOTE_WINDOWS = 6  # in the making at once; they mostly wait for the network
_REMOTE_REQUESTS = 16
_RUNS_KEPT = 6
_WINDOWS_AHEAD = 4  # shared among the lanes, beyond the one that each loads when half way through


class EpochRange(NamedTuple):
    """Where an epoch lies in its sources' passes."""

    rows: int
    first_row: int  # above 0 where epochs are cut from one endless mixture
    number: int  # part of the seed of each pass


class Prefetcher:
    def __init__(
        self,
        sources: Sequence[TokenSource],
        mixer: Mixer,
        epoch: EpochRange,
        policy: SkipPolicy,
        threads: int | None,
    ) -> None:
        self._sources, self._mixer, self._epoch = sources, mixer, epoch
        self._lanes = lanes = mixer.lanes
        self._policy, self._seq_len = policy, sources[0].spec.seq_len
        remote = any(not urls.is_local(s.url) for one in sources for s in one.catalog.shards)
        self._fillers = ThreadPool(
            threads or (_REMOTE_WINDOWS if remote else min(usable_cores(), 4)), "fill"
        )
        self._fetchers = ThreadPool(_REMOTE_REQUESTS, "fetch") if remote else None
        readers = [RunReader(source.storage) for source in sources]

        # Neighbouring lanes share a run, and so do the windows of a small source.
        @lru_cache(maxsize=_RUNS_KEPT)
        def fetch(source: int, run: int) -> FetchedRun:
            return readers[source].fetch(sources[source].catalog.run(run), salvage=policy.skips)

        self._fetch = fetch
        self._passes = [
            lru_cache(maxsize=4)(partial(source.plan, lanes, epoch.number, number))
            for number, source in enumerate(sources)
        ]
        self._deal = Dealer(mixer).deal
        self._cursors: dict[tuple[int, int], _Cursor] = {}
        # Lanes that meet inside one window share it.
        self._loads: WeakValueDictionary[tuple[int, ...], Future[WindowBuffer]] = (
            WeakValueDictionary()
        )
        self._filler = [(blank_buffer(sources[0], Window(0, self._seq_len, ())), 0, self._seq_len)]

    def begin(self, rows: Iterable[int]) -> None:
        """Start loading the first window of each lane, in the order that `rows` will need them."""
        dealer = Dealer(self._mixer)
        for row in islice(rows, 2 * self._lanes * len(self._sources)):
            if row < self._epoch.rows:
                source, lane, draw = dealer.deal(self._epoch.first_row + row)
                if (source, lane) not in self._cursors:
                    self._open(source, lane, draw)

    def row(self, row: int) -> list[BufferSlice]:
        """One slice, or more where the row crosses into the next window. Rows must rise."""
        if row >= self._epoch.rows:
            return self._filler
        source, lane, draw = self._deal(self._epoch.first_row + row)
        cursor = self._cursors.get((source, lane)) or self._open(source, lane, draw)
        start = draw * self._seq_len
        stop = start + self._seq_len
        if stop <= cursor.quiet_until:
            return [(cursor.buffer, start - cursor.origin, stop - cursor.origin)]
        return cursor.slices(start, stop, _WINDOWS_AHEAD // len(self._cursors))

    def close(self) -> None:
        if self._fetchers:
            self._fetchers.close(wait=False)
        self._fillers.close()
        if self._fetchers:
            self._fetchers.close()
        self._cursors.clear()
        self._fetch.cache_clear()

    def _open(self, source: int, lane: int, draw: int) -> "_Cursor":
        draws = range(
            draw, self._mixer.count(source, self._epoch.first_row + self._epoch.rows, lane)
        )
        rows = self._sources[source].rows
        upcoming = visits(self._passes[source], rows, self._seq_len, self._lanes, lane, draws)
        cursor = self._cursors[source, lane] = _Cursor(upcoming, partial(self._load, source))
        return cursor

    def _load(self, source: int, visit: Visit) -> "Future[WindowBuffer]":
        key = source, visit.repeat, visit.window.start
        if (future := self._loads.get(key)) is None:
            plan = self._passes[source](visit.repeat)
            future = self._loads[key] = self._fillers.submit(self._fill, source, plan, visit.window)
        return future

    def _fill(self, number: int, plan: Pass, window: Window) -> WindowBuffer:
        source = self._sources[number]
        fetch, wanted = partial(self._fetch, number), [part.run for part in window.parts]
        try:
            if self._fetchers:
                runs = [job.result() for job in [self._fetchers.submit(fetch, r) for r in wanted]]
            else:
                runs = [fetch(run) for run in wanted]
        except SKIPPABLE as error:
            # Without every run's table, nothing in the window can be placed.
            self._policy.handle(error, str(error))
            return blank_buffer(source, window, DAMAGED)
        return fill_buffer(source, plan, window, runs, self._policy)


class _Cursor:
    """One lane's way through one source."""

    buffer: WindowBuffer

    def __init__(
        self, upcoming: Iterator[Visit], load: Callable[[Visit], "Future[WindowBuffer]"]
    ) -> None:
        self._upcoming, self._load = upcoming, load
        self._queue: deque[tuple[Visit, Future[WindowBuffer]]] = deque()  # the current window first
        self.origin = 0
        self.quiet_until = -1  # Up to here, rows lie in `buffer` and there is nothing to start.
        self._extend(1)

    def slices(self, start: int, stop: int, ahead: int) -> list[BufferSlice]:
        slices = []
        while start < stop:
            while self._queue[0][0].stop <= start:
                self._queue.popleft()
                self._extend(1, reaching=start)
            visit, future = self._queue[0]
            middle = (visit.start + visit.stop) // 2
            self._extend(1 + ahead + (stop > middle))
            self.buffer, self.origin = future.result(), visit.origin
            self.quiet_until = visit.stop if stop > middle else middle
            slices.append((self.buffer, start - visit.origin, min(stop, visit.stop) - visit.origin))
            start = visit.stop
        return slices

    def _extend(self, size: int, reaching: int = -1) -> None:
        while len(self._queue) < size and (visit := next(self._upcoming, None)):
            if visit.stop > reaching:
                self._queue.append((visit, self._load(visit)))
