"""A data set written by many tasks, where a rerun continues from the last finished one.

A task that has stored its files leaves a receipt under `_index/`, with a digest of what it was
asked to do. The manifest is made from the results in task order, so it does not depend on which
worker ran what, or on how many runs it took.

    job = Job(storage, url, workers=workers)
    with job.exclusive(), job.writing(digest_of_options, overwrite=overwrite):
        results = job.run("convert", function, tasks)
        job.finish([shard for result in results for shard in result["shards"]], info)
"""

import glob
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from tokenstream.errors import NotFoundError, StorageError
from tokenstream.formats.index.manifest import (
    INDEX_FOLDER,
    Manifest,
    ShardEntry,
    digest,
    index_name,
)
from tokenstream.runtime.processes import FanOut
from tokenstream.runtime.threads import prefetch_map
from tokenstream.storage import Storage, urls
from tokenstream.writers.folder import Output
from tokenstream.writers.lease import lease

# Files whose names start like this last only until the job is finished.
SCRATCH = f"{INDEX_FOLDER}/job-"

_RECEIPT_VERSION = 1
_TASK_FILE = re.compile(rf"shard(-\d+)+\.tar(\.zst)?|{INDEX_FOLDER}/.*")

# JSON data. "shards" lists ShardEntry values, and "scratch" maps the names of other files to sizes.
Result = dict[str, Any]


class Task(NamedTuple):
    work: Any
    digest: str  # Changes when the task's output would.
    weight: float  # Its share of the progress bar.


def shard_namer(task_number: int) -> Callable[[int], str]:
    """Names for a task's shards that sort in the data set's order."""
    return f"shard-{task_number:05d}-{{:03d}}".format


class Job:
    def __init__(self, storage: Storage, url: str, fan_out: FanOut) -> None:
        self._storage, self.output = storage, Output(storage, url)
        self.url = self.output.url
        in_memory = urls.protocol(self.url) == "memory"
        self._fan_out = fan_out.without_local_processes() if in_memory else fan_out

    def exclusive(self) -> AbstractContextManager[None]:
        """Others that ask for this folder wait, so look at what it holds again once inside."""
        return lease(self._storage, self.url)

    def missing_from(self, manifest: Manifest) -> list[str]:
        """The manifest's files that are gone, or have another size."""
        return _missing({"shards": manifest.shards}, self._sizes())

    @contextmanager
    def writing(self, identity: str, *, overwrite: bool) -> Iterator[None]:
        """Claim the folder, or continue an interrupted job of the same `identity`."""
        self.output.begin(overwrite=overwrite, job=identity)
        try:
            yield
        except BaseException:
            self._remove_partial_files()
            with suppress(StorageError):
                if not any(name.startswith(SCRATCH) for name in self._sizes()):
                    self.discard()  # With no work to keep, other options need no overwrite.
            raise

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
        sizes = self._sizes()
        results: dict[int, Result] = {}
        started: list[tuple[int, float]] = []

        def done(number: int, weight: float, result: Result) -> None:
            check(result)
            results[number] = result
            advance(weight)

        def undone() -> Iterator[tuple[int, Task, str]]:
            for number, task in enumerate(tasks):
                name = f"{SCRATCH}{stage}-{number:05d}.json"
                url = urls.join(self.url, name)
                if name in sizes and (result := self._receipt(url, task, sizes)) is not None:
                    done(number, task.weight, result)
                else:
                    started.append((number, task.weight))
                    yield number, task, url

        with closing(
            self._fan_out.map(partial(_perform, function, self._storage), undone())
        ) as running:
            for index, result in running:
                done(*started[index], result)
        return [results[number] for number in range(len(results))]

    def finish(self, shards: list[ShardEntry], info: dict[str, Any]) -> Manifest:
        names = self._sizes()
        if missing := _missing({"shards": shards}, names):
            raise NotFoundError(
                f"{urls.redact(self.url)} lacks {missing[0]}, which a worker wrote. The output "
                "must be storage that all workers share, such as a bucket or a network disk."
            )
        kept = {name for shard in shards for name in (shard["name"], index_name(shard))}
        spare = [name for name in names if _TASK_FILE.fullmatch(name) and name not in kept]
        self._remove_partial_files()
        self._remove(name for name in spare if not name.startswith(SCRATCH))
        manifest = self.output.finish(shards, info)
        self._remove(name for name in spare if name.startswith(SCRATCH))
        return manifest

    def discard(self) -> None:
        """Remove what an unfinished job has written."""
        if self.output.finished() is None:
            self._remove(filter(_TASK_FILE.fullmatch, self._sizes()))
            self.output.release()

    def _receipt(self, url: str, task: Task, sizes: dict[str, int]) -> Result | None:
        with suppress(ValueError, TypeError, KeyError, NotFoundError):
            stored = json.loads(self._storage.read(url))
            result: Result = stored["result"]
            if stored == _receipt_for(task, result) and not _missing(result, sizes):
                return result
        self._storage.remove(url)  # Before the task replaces the files that it describes.
        return None

    def _sizes(self) -> dict[str, int]:
        return {urls.relative(f.url, self.url): f.size for f in self._storage.list(self.url)}

    def _remove(self, names: Iterable[str]) -> None:
        doomed = [urls.join(self.url, name) for name in names]
        list(prefetch_map(self._storage.remove, doomed, threads=16))

    def _remove_partial_files(self) -> None:
        """A worker that is killed leaves its hidden temporary files behind."""
        if urls.is_local(self.url):
            for pattern in (".shard-*.partial", f"{INDEX_FOLDER}/.*.partial"):
                for path in glob.glob(os.path.join(glob.escape(self.url), pattern)):
                    self._storage.remove(path)


def _perform(
    function: Callable[[int, Any], Result], storage: Storage, order: tuple[int, Task, str]
) -> Result:
    number, task, receipt_url = order
    result: Result = json.loads(json.dumps(function(number, task.work)))  # As a rerun will see it.
    storage.write(receipt_url, json.dumps(_receipt_for(task, result)).encode())
    return result


def _receipt_for(task: Task, result: Result) -> dict[str, Any]:
    return {
        "version": _RECEIPT_VERSION,
        "task": task.digest,
        "result": result,
        "checksum": digest(result),
    }


def _missing(result: Result, sizes: dict[str, int]) -> list[str]:
    shards = result.get("shards", [])
    expected = {shard["name"]: shard["size"] for shard in shards} | result.get("scratch", {})
    wrong = [name for name, size in expected.items() if sizes.get(name) != size]
    return wrong + [name for name in map(index_name, shards) if name not in sizes]
