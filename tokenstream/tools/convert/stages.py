"""The passes of `convert`, and the tasks of each.

Tasks depend on the inputs and the options alone, so the output does not depend on the workers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from tokenstream.catalog.listing import Shard
from tokenstream.errors import DamagedError
from tokenstream.formats.index.manifest import ShardEntry, content_digest, digest
from tokenstream.runtime.progress import progress_bar
from tokenstream.storage import urls
from tokenstream.tools import sorting
from tokenstream.tools.convert import copies, shuffle
from tokenstream.tools.convert.inputs import Item, Stored
from tokenstream.tools.convert.tasks import Converter
from tokenstream.writers.jobs import Job, Result, Task
from tokenstream.writers.packed_json import ROWS_PER_SHARD

_TASK_SIZE = 256_000_000
_TASK_FILES = 10_000
_SPILLING_TASK_SIZE = 64_000_000
_SHARDS_IN_A_TASK = 4  # A task's last shard is short.
_SHUFFLED_SHARD_SIZE = 256_000_000

_MEMORY = 32_000_000  # What a task holds while it spills or sorts.
_SORTING_TASK_SIZE = 24_000_000
# Each reads from every scratch file. Beyond these, tasks grow and sort on their disk, so that the
# requests grow with the data and not with its square.
_MOST_SORTING_TASKS = 256


@dataclass(frozen=True, kw_only=True)
class Arrangement:
    """Which samples go where. By default all stay, in their order and their shards."""

    seed: int | None = None  # of the shuffle
    shard_size: int | None = None
    dedupe: bool = False

    @property
    def largest_shard(self) -> int | None:
        return self.shard_size or (None if self.seed is None else _SHUFFLED_SHARD_SIZE)


class Outcome(NamedTuple):
    shards: list[ShardEntry]
    read: int
    duplicates: int
    renamed: int
    metadata_left_out: int


def input_tasks(items: Sequence[Item], arrangement: Arrangement, *, packs: bool) -> list[Task]:
    """The items, in order, grouped into the tasks that read them."""
    size = max(_TASK_SIZE, _SHARDS_IN_A_TASK * (arrangement.shard_size or 0))
    if arrangement.seed is not None:
        size = _SPILLING_TASK_SIZE
    gathers_tars = packs or arrangement.largest_shard is not None
    groups: list[list[Item]] = []
    room = 0
    for item in items:
        is_loose = item.runs is not None or urls.name(item.file.url).lower().endswith(
            (".npz", ".npy")
        )
        alone = not gathers_tars and not is_loose
        if alone or room <= 0 or len(groups[-1]) >= _TASK_FILES:
            groups.append([])
            room = 0 if alone else size
        groups[-1].append(item)
        room -= item.size
    return [
        Task(
            Stored(group),
            digest([_identity(item) for item in group]),
            sum(item.size for item in group),
        )
        for group in groups
    ]


def _identity(item: Item) -> list[object]:
    file = item.file
    if isinstance(file, Shard) and item.runs is not None:
        versions = (
            [list(part[1:]) for part in file.pretokenized.files] if file.pretokenized else None
        )
        indexes = [each.entry["index"] for each in (file, *file.rest)]
        return [urls.redact(file.url), versions, indexes, file.skips_head, item.runs.start]
    if isinstance(file, Shard):
        return [urls.redact(file.url), content_digest([file.entry])]
    return [urls.redact(file.url), file.size, file.version]


def write_shards(
    job: Job, converter: Converter, tasks: list[Task], arrangement: Arrangement, progress: bool
) -> Outcome:
    passes = _Passes(job, converter, progress)
    unique = None
    if arrangement.dedupe:
        tasks, unique = passes.without_copies(tasks)
    if arrangement.seed is None:
        read = written = passes.write(tasks)
    else:
        read = passes.spill(tasks, arrangement.seed)
        written = passes.write(passes.shuffled(tasks, read, arrangement.shard_size))
        passes.require(written, _total(read, "records"))
    if unique is not None:
        passes.require(written, unique)
    return Outcome(
        shards=[shard for result in written for shard in result["shards"]],
        read=_total(read, "read"),
        duplicates=_total(read, "duplicates"),
        renamed=_total(written, "renamed"),
        metadata_left_out=_total(read, "metadata_left_out"),
    )


@dataclass(frozen=True)
class _Passes:
    job: Job
    converter: Converter
    progress: bool

    def without_copies(self, tasks: list[Task]) -> tuple[list[Task], int]:
        """The same tasks, each told of its copies, and how many records they have left."""
        place = self.converter.place
        spill = partial(copies.spill_fingerprints, place, _MEMORY)
        hashed = self._run("hash", "Hashing", partial(self.converter.feed, spill), tasks)
        find = partial(copies.find_copies, place, _MEMORY, self._files(hashed))
        found = self._run("find", "Finding copies", find, _sorting_tasks(tasks, hashed))
        self.require(found, _total(hashed, "records"))
        # Whether a record is a copy depends on the other tasks' input too.
        files, inputs = self._files(found), digest([task.digest for task in tasks])
        thinned = [
            Task(copies.WithoutCopies(work, number, files, _MEMORY), inputs, weight)
            for number, (work, _, weight) in enumerate(tasks)
        ]
        return thinned, _total(found, "records") - _total(found, "duplicates")

    def spill(self, tasks: list[Task], seed: int) -> list[Result]:
        spill = partial(shuffle.spill, self.converter.place, _MEMORY, seed)
        return self._run("spill", "Reading", partial(self.converter.feed, spill), tasks)

    def shuffled(
        self, tasks: list[Task], spilled: list[Result], shard_size: int | None
    ) -> list[Task]:
        files = self._files(spilled)
        return [
            task._replace(work=shuffle.Shuffled(files, task.work, _MEMORY))
            for task in _sorting_tasks(tasks, spilled, _SHARDS_IN_A_TASK * (shard_size or 0))
        ]

    def write(self, tasks: list[Task]) -> list[Result]:
        converter = self.converter
        if converter.layout != "packed_json":
            return self._run("convert", "Converting", converter.write_shard, tasks)
        counted = self._run("count", "Counting rows", converter.count_rows, tasks[:-1])
        shard_counts = (math.ceil(result["rows"] / ROWS_PER_SHARD) for result in counted)
        numbered = [
            Task((task.work, first), digest([task.digest, first]), task.weight)
            for task, first in zip(tasks, accumulate(shard_counts, initial=0), strict=False)
        ]
        return self._run("convert", "Converting", converter.write_rows, numbered)

    def require(self, results: list[Result], expected: int) -> None:
        if (count := _total(results, "records")) != expected:
            raise DamagedError(
                f"{urls.redact(self.job.url)} got {count:,} of {expected:,} samples, since its "
                "scratch files or its input were altered. Remove the folder and run again."
            )

    def _run(
        self, stage: str, title: str, function: Callable[[int, Any], Result], tasks: list[Task]
    ) -> list[Result]:
        total = sum(task.weight for task in tasks)
        with progress_bar(title, total, show=self.progress and bool(tasks)) as advance:
            return self.job.run(stage, function, tasks, advance)

    def _files(self, spilled: list[Result]) -> list[str]:
        place = self.converter.place
        return [place.url_of(name) for result in spilled for name in result["scratch"]]


def _sorting_tasks(tasks: list[Task], spilled: list[Result], least: int = 0) -> list[Task]:
    """A range of bins for each, from what `tasks` have spilled."""
    memory = _total(spilled, "memory")
    size = max(_SORTING_TASK_SIZE, least, math.ceil(memory / _MOST_SORTING_TASKS))
    source = digest([[task.digest for task in tasks], spilled])
    return [Task(bins, digest([source, bins]), 1) for bins in sorting.bin_ranges(memory, size)]


def _total(results: list[Result], count: str) -> int:
    """A receipt of an earlier release has fewer counts."""
    return sum(result.get(count, 0) for result in results)
