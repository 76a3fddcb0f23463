"""Data sets that are one planned stream of rows: exact length, any ranks, exact resume."""

import os
from collections.abc import Generator, Iterator, Mapping
from typing import Any, TypeVar

from torch.utils.data import get_worker_info

from tokenstream.plan.position import Position, refusal
from tokenstream.readers.base import Dataset, worker_slot
from tokenstream.readers.reader import Reader

T = TypeVar("T")


class StreamDataset(Dataset[T]):
    """A subclass checks its arguments and opens its stream.

    That happens when it is made, so that every worker inherits the same view of the data.
    """

    def __init__(self, reader: Reader[T]) -> None:
        super().__init__(reader.rank_finder, reader.epoch_setting)
        self._reader = reader

    def __len__(self) -> int:
        """The steps in a whole epoch, on this and every other rank."""
        return self._reader.steps_from(0)

    def __iter__(self) -> Iterator[T]:
        return _Iterator(self._reader)


def reader_of(dataset: StreamDataset[T]) -> Reader[T]:
    """For loaders. It is no attribute, since those would be public."""
    return dataset._reader  # noqa: SLF001


class _Iterator(Iterator[T]):
    """A pass outside tokenstream's DataLoader. torchdata's StatefulDataLoader saves its state."""

    def __init__(self, reader: Reader[T]) -> None:
        self._reader = reader
        self._ranks = reader.ranks()
        worker, self._workers = worker_slot()
        self._global_batch = reader.global_batch(self._ranks)
        self._next = Position(reader.epoch_setting.get(), worker * self._global_batch)
        self._batches: Generator[T, None, None] | None = None
        self._process = os.getpid()
        if worker == 0:
            with reader.reading(self._ranks):
                pass  # Nothing tells a bare iterator that its pass is over.

    def __next__(self) -> T:
        if self._batches is None or self._process != os.getpid():
            # A forked child has none of its parent's threads, so it starts its own.
            self._process = os.getpid()
            self._batches = self._reader.read(self._next, self._ranks, workers=self._workers)
        try:
            batch = next(self._batches)
        except BaseException:
            self._batches = None  # After an error, a retry must not look like the end.
            raise
        self._next = self._next._replace(rows=self._next.rows + self._workers * self._global_batch)
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {**self._reader.state_at(self._next), "stride": self._stride}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("stride", self._stride) != self._stride:
            raise refusal(
                f"workers x global batch: {state['stride']} in the state, {self._stride} here; "
                "tokenstream.DataLoader can change them"
            )
        lanes = self._reader.stream.lanes
        if get_worker_info() and state.get("lanes") != lanes:
            # Only this worker's copy would change, and the next epoch would be in another order.
            raise refusal(f"lanes: {state.get('lanes')} in the state, {lanes} here")
        self._next = self._reader.load_state(state)
        self._batches = None

    @property
    def _stride(self) -> int:
        # Each worker saves its own next row. A lone reader's state fits any global batch.
        return self._workers * self._global_batch if self._workers > 1 else 0
