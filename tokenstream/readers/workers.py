"""Making a loader's batches in worker processes, from wherever its position is."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch.utils.data

from tokenstream.plan.lanes import Ranks
from tokenstream.plan.position import Position
from tokenstream.readers.base import shared_integers, worker_slot
from tokenstream.readers.stream import PlannedDataset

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


def unchanged(item: Any) -> Any:
    return item


class Workers:
    """torch's workers, with the options of the loader that they serve."""

    def __init__(self, loader: torch.utils.data.DataLoader[Any], data: PlannedDataset[Any]) -> None:
        self.revision = data._revision
        self._task = _Task(data, loader.collate_fn)
        options = {name: getattr(loader, name) for name in _SHARED_OPTIONS}
        self._loader = torch.utils.data.DataLoader(
            self._task, batch_size=None, collate_fn=unchanged, **options
        )

    def read(self, start: Position, ranks: Ranks) -> Generator[Any, None, None]:
        self._task.start[:] = torch.tensor([*start, *ranks], device="cpu")
        batches = iter(self._loader)
        try:
            for batch, counts in batches:
                for name, amount in counts.items():
                    self._task.data._counters.add(name, amount)
                yield batch
        finally:
            # A worker's error keeps the iterator in a cycle, whose collection stalls for seconds.
            if not self._loader.persistent_workers:
                batches._shutdown_workers()  # type: ignore[attr-defined]


class _Task(torch.utils.data.IterableDataset[tuple[Any, dict[str, float]]]):
    def __init__(self, data: PlannedDataset[Any], collate: Callable[[Any], Any]) -> None:
        self.data, self._collate = data, collate
        self.start = shared_integers(4)  # Shared memory is all that reaches a persistent worker.

    def __iter__(self) -> Iterator[tuple[Any, dict[str, float]]]:
        epoch, rows, rank, world_size = self.start.tolist()
        for batch in self.data._read(
            Position(epoch, rows), Ranks(rank, world_size), *worker_slot()
        ):
            yield self._collate(batch), self.data._counters.take()
