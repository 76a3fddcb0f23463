"""Making a loader's batches in worker processes, from wherever its position is."""

import os
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch.utils.data

from tokenstream.plan.lanes import Ranks
from tokenstream.plan.position import Position
from tokenstream.readers.base import shared_integers, worker_slot
from tokenstream.readers.reader import Reader

_SHARED_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


# A forked child keeps its parent's iterators for good: collecting one stops the parent's workers.
_iterators: "weakref.WeakSet[Any]" = weakref.WeakSet()
_inherited: list[Any] = []
os.register_at_fork(after_in_child=lambda: _inherited.extend(_iterators))


def unchanged(item: Any) -> Any:
    return item


class Workers:
    """torch's workers, with the options of the loader that they serve."""

    def __init__(self, loader: torch.utils.data.DataLoader[Any], reader: Reader[Any]) -> None:
        self._stream = reader.stream
        process, getpid = os.getpid(), os.getpid  # At exit, this module's names may be gone.
        self._is_own_process: Callable[[], bool] = lambda: getpid() == process
        self._has_failed = False
        self._counters = reader.counters
        self._dataset = _WorkerDataset(reader, loader.collate_fn)
        options = {name: getattr(loader, name) for name in _SHARED_OPTIONS}
        self._loader = torch.utils.data.DataLoader(
            self._dataset, batch_size=None, collate_fn=unchanged, **options
        )

    def can_serve(self, reader: Reader[Any]) -> bool:
        """Workers hold a copy of the stream, and answer only the process that started them."""
        return self._stream is reader.stream and self._is_own_process() and not self._has_failed

    def read(self, start: Position, ranks: Ranks, *, goes_on: bool) -> Generator[Any, None, None]:
        goes_on = goes_on and self._loader.persistent_workers
        self._dataset.start[:] = torch.tensor([*start, *ranks, goes_on], device="cpu")
        batches = None
        try:
            batches = iter(self._loader)
            _iterators.add(batches)
            for batch, counts in batches:
                for name, amount in counts.items():
                    self._counters.add(name, amount)
                yield batch
        except Exception:
            self._has_failed = True  # A worker may have died, and torch would wait for it for good.
            raise
        finally:
            # A worker's error keeps the iterator in a cycle, whose collection stalls for seconds.
            are_done = self._has_failed or not self._loader.persistent_workers
            if batches is not None and are_done and self._is_own_process():
                batches._shutdown_workers()  # type: ignore[attr-defined]  # noqa: SLF001


class _WorkerDataset(torch.utils.data.IterableDataset[tuple[Any, dict[str, float]]]):
    def __init__(self, reader: Reader[Any], collate: Callable[[Any], Any]) -> None:
        self._reader = reader
        self._collate = collate
        self.start = shared_integers(5)  # Shared memory is all that reaches a persistent worker.

    def __iter__(self) -> Iterator[tuple[Any, dict[str, float]]]:
        epoch, rows, rank, world_size, goes_on = self.start.tolist()
        start, ranks = Position(epoch, rows), Ranks(rank, world_size)
        worker, workers = worker_slot()
        for batch in self._reader.read(
            start, ranks, worker=worker, workers=workers, goes_on=bool(goes_on)
        ):
            yield self._collate(batch), self._reader.counters.take()
