"""From a planned window to its buffer: which bytes to fetch, and what to do if some are lost."""

from collections.abc import Callable, Iterable
from functools import partial

from tokenstream.catalog.catalog import Run
from tokenstream.catalog.containers import FetchedRun
from tokenstream.catalog.skipping import SKIPPABLE, SkipPolicy
from tokenstream.plan.dealing import Visit
from tokenstream.plan.windows import Part
from tokenstream.runtime.memory import Pool
from tokenstream.runtime.sharing import SharedValues
from tokenstream.runtime.threads import ThreadPool
from tokenstream.tokens.buffer import WindowBuffer
from tokenstream.tokens.filling import OpenRun, fill_buffer
from tokenstream.tokens.indexes import RunIndexes
from tokenstream.tokens.source import TokenSource

_RUNS_KEPT = 6


class WindowLoader:
    """Safe to share between threads. With `fetchers`, a window's runs are fetched side by side."""

    def __init__(self, policy: SkipPolicy, fetchers: ThreadPool | None) -> None:
        self.indexes = RunIndexes(skips=policy.skips)
        self._policy = policy
        self._fetchers = fetchers
        self._pool = Pool()
        # Neighbouring lanes share a run, and so do the windows of a small source.
        self._whole_runs = SharedValues[FetchedRun](_RUNS_KEPT)

    def load(self, source: TokenSource, visit: Visit) -> WindowBuffer:
        runs = list(self._for_each(partial(self._open, source), visit.window.parts))
        return fill_buffer(source, visit, runs, self._policy, self._pool)

    def _for_each(
        self, function: Callable[[Part], OpenRun | None], parts: tuple[Part, ...]
    ) -> Iterable[OpenRun | None]:
        if self._fetchers is None or len(parts) == 1:
            return map(function, parts)
        return [job.result() for job in [self._fetchers.submit(function, part) for part in parts]]

    def _open(self, source: TokenSource, part: Part) -> OpenRun | None:
        """None for a run that is passed over whole, since its table is lost."""
        run = source.catalog.run(part.run)
        try:
            if run.shard.has_ranges and (source.is_wide or run.is_huge):
                return self._open_in_part(source, run, part)
            fetch = partial(self.indexes.reader(source).fetch, run, salvage=self._policy.skips)
            fetched = self._whole_runs.get((source, part.run), fetch)
            indexed = self.indexes.index(source, part.run, fetched.table)
            return OpenRun(fetched, indexed, indexed.blocks)
        except SKIPPABLE as error:
            self._policy.handle(error, (run.label, run.number), run.estimated_blocks)
            return None

    def _open_in_part(self, source: TokenSource, run: Run, part: Part) -> OpenRun:
        indexed = self.indexes.get(source, part.run)
        blocks = around = range(0)  # Of a huge run, each block is fetched when it is needed.
        if source.is_wide:
            blocks = indexed.blocks_of(part)
            # Whole windows are the same ranges in every pass, so the cache has them.
            around = indexed.window_around(blocks) if source.is_remote else blocks
        reader, salvage = self.indexes.reader(source), self._policy.skips
        fetched = reader.fetch_part(run, indexed.table, blocks, around, salvage=salvage)
        if indexed.table.is_outline:
            indexed = self.indexes.index(source, part.run, fetched.table)
        return OpenRun(fetched, indexed, blocks if source.is_wide else indexed.blocks)
