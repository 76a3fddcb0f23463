"""A data set written by many tasks, where a rerun continues from the last finished one.

A task that has stored its files leaves a receipt under `_index/`, with a digest of what it was
asked to do. The manifest is made from the results in task order, so it does not depend on which
worker ran what, or on how many runs it took.

    job = Job(storage, url, fan_out)
    with job.exclusive(), job.claiming(digest_of_options, overwrite=overwrite) as place:
        results = job.run("convert", partial(write_shards, place), tasks)
        job.finish([shard for result in results for shard in result["shards"]], info)
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from tokenstream.errors import NotFoundError, StorageError
from tokenstream.formats.index.manifest import (
    Manifest,
    ShardEntry,
    digest,
    index_name,
)
from tokenstream.runtime.processes import FanOut
from tokenstream.runtime.threads import prefetch_map
from tokenstream.storage import Storage, urls
from tokenstream.writers.claims import CLAIM_NAME
from tokenstream.writers.folder import Folder
from tokenstream.writers.lease import LEASE_NAME, lease
from tokenstream.writers.place import DATA_SET, SCRATCH, FileNames, Place, is_scratch

_RECEIPT_VERSION = 1

# JSON data. "shards" lists ShardEntry values. "files" and "scratch" map the names of other files,
# lasting or not, to their sizes.
Result = dict[str, Any]


class Task(NamedTuple):
    work: Any
    digest: str  # Changes when the task's output would.
    weight: float  # Its share of the progress bar.


class Job:
    def __init__(
        self, storage: Storage, url: str, fan_out: FanOut, names: FileNames = DATA_SET
    ) -> None:
        self._storage = storage
        self.folder = Folder(storage, url, names)
        self.url = self.folder.url
        in_memory = urls.protocol(self.url) == "memory"
        self.fan_out = fan_out.without_local_processes() if in_memory else fan_out
        self.tasks_reused = 0  # Those that `run` found done.

    def is_idle(self) -> bool:
        """Whether no run holds the folder, and none has left anything to tidy."""
        url_of = self.folder.root.url_of
        return not any(self._storage.stat(url_of(name)) for name in (LEASE_NAME, CLAIM_NAME))

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Others that ask for this folder wait, so look at what it holds again once inside."""
        with lease(self._storage, self.url, self.folder.owner) as release_lease:
            self.folder.recover()
            yield
            if self.folder.is_finished:
                # The claim goes last: it is how a rerun knows the output for that of its own job.
                release_lease()
                self.folder.release()

    def missing_from(self, manifest: Manifest) -> list[str]:
        """The manifest's files that are gone, or have another size."""
        return _missing({"shards": manifest.shards}, self.folder.root.sizes())

    @contextmanager
    def claiming(self, identity: str, *, overwrite: bool, extend: bool = False) -> Iterator[Place]:
        """Claim the folder, or continue an interrupted job of the same `identity`.

        Tasks must write to the place that this yields, which is not `url` if that holds an output.
        """
        place = self.folder.claim(overwrite=overwrite, job=identity, extend=extend)
        with self._working_in(place):
            yield place

    @contextmanager
    def appending(self, identity: str) -> Iterator[Place]:
        """`claiming` for shards that will join those that are there, by `Base.append`."""
        with self._working_in(self.folder.claim_to_append(identity)) as place:
            yield place

    @contextmanager
    def _working_in(self, place: Place) -> Iterator[Place]:
        try:
            yield place
        except BaseException:
            with suppress(StorageError):
                place.remove_leftovers()
                if not any(map(is_scratch, place.sizes())):
                    self.folder.discard()  # With no work to keep, other options need no overwrite.
            raise

    def adopt(self, stage: str, done: Iterable[tuple[int, str, Result]]) -> None:
        """Write a receipt for each (task number, digest, result) that was done without one."""

        def store(work_done: tuple[int, str, Result]) -> None:
            number, task_digest, result = work_done
            _write_receipt(self.folder.root, _receipt_name(stage, number), task_digest, result)

        list(prefetch_map(store, done, threads=16))

    def run(
        self,
        stage: str,
        function: Callable[[int, Any], Result],
        tasks: Iterable[Task],
        advance: Callable[[float], None] = lambda weight: None,
        check: Callable[[Result], None] = lambda result: None,
    ) -> list[Result]:
        """`function(task number, task.work)` for each task with no valid receipt, in task order.

        `check` sees each result as it comes, and may raise to end the job.
        """
        place = self.folder.place
        sizes = place.sizes()
        results: dict[int, Result] = {}
        started: list[tuple[int, float]] = []

        def done(number: int, weight: float, result: Result) -> None:
            check(result)
            results[number] = result
            advance(weight)

        def undone() -> Iterator[tuple[int, Task, str]]:
            for number, task in enumerate(tasks):
                name = _receipt_name(stage, number)
                if name in sizes and (result := _receipt(place, name, task, sizes)) is not None:
                    self.tasks_reused += 1
                    done(number, task.weight, result)
                else:
                    started.append((number, task.weight))
                    yield number, task, name

        perform = partial(_perform, function, place)
        with closing(self.fan_out.map(perform, undone())) as running:
            for index, result in running:
                done(*started[index], result)
        return [results[number] for number in range(len(results))]

    def finish(self, shards: list[ShardEntry], info: dict[str, Any], note: Any = None) -> Manifest:
        """Finish the folder as a data set of `shards`. `Folder.note_of` tells of `note`."""
        self.require_shards(shards)
        return self.folder.finish(shards, info, note)

    def finish_with(self, files: dict[str, int], last_files: Mapping[str, Iterable[bytes]]) -> None:
        """Finish an output of another kind: the `files` of these sizes, and then `last_files`."""
        self._require_stored({"files": files})
        self.folder.finish_with(files, last_files)

    def require_shards(self, shards: list[ShardEntry]) -> None:
        self._require_stored({"shards": shards})

    def _require_stored(self, result: Result) -> None:
        if missing := _missing(result, self.folder.place.sizes()):
            self.folder.owner.check()
            raise NotFoundError(
                f"{urls.redact(self.url)} lacks {missing[0]}, which a worker wrote. The output "
                "must be storage that all workers share, such as a bucket or a network disk."
            )


def _receipt(place: Place, name: str, task: Task, sizes: dict[str, int]) -> Result | None:
    with suppress(ValueError, TypeError, KeyError, NotFoundError):
        stored = json.loads(place.storage.read(place.url_of(name)))
        result: Result = stored["result"]
        if stored == _receipt_for(task.digest, result) and not _missing(result, sizes):
            return result
    place.remove([name])  # Before the task replaces the files that it describes.
    return None


def _perform(
    function: Callable[[int, Any], Result], place: Place, order: tuple[int, Task, str]
) -> Result:
    number, task, receipt_name = order
    result: Result = json.loads(json.dumps(function(number, task.work)))  # As a rerun will see it.
    _write_receipt(place, receipt_name, task.digest, result)
    return result


def _receipt_name(stage: str, number: int) -> str:
    return f"{SCRATCH}{stage}-{number:05d}.json"


def _write_receipt(place: Place, name: str, task_digest: str, result: Result) -> None:
    place.write(name, [json.dumps(_receipt_for(task_digest, result)).encode()])


def _receipt_for(task_digest: str, result: Result) -> dict[str, Any]:
    return {
        "version": _RECEIPT_VERSION,
        "task": task_digest,
        "result": result,
        "checksum": digest(result),
    }


def _missing(result: Result, sizes: dict[str, int]) -> list[str]:
    wrong = [name for name, size in _stated_sizes(result).items() if sizes.get(name) != size]
    return wrong + [name for name in _index_names(result) if name not in sizes]


def _stated_sizes(result: Result) -> dict[str, int]:
    shards = {shard["name"]: shard["size"] for shard in result.get("shards", [])}
    return {**shards, **result.get("files", {}), **result.get("scratch", {})}


def _index_names(result: Result) -> list[str]:
    return [index_name(shard) for shard in result.get("shards", [])]
