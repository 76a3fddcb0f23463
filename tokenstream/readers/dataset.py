"""Data sets that are one planned stream of rows: exact length, any ranks, exact resume."""

import os
from collections.abc import Generator, Iterator, Mapping
from typing import Any, TypeVar, cast

from torch.utils.data import get_worker_info

from tokenstream.plan.position import Position, differences, read_state, refusal
from tokenstream.readers.base import Dataset, worker_slot
from tokenstream.readers.reader import Reader

T = TypeVar("T")


class StreamDataset(Dataset[T]):
    """A subclass checks its arguments and opens its stream.

    That happens when it is made, so that every worker inherits the same view of the data.
    """

    def __init__(self, reader: Reader[T]) -> None:
        super().__init__(reader.rank_finder, reader.epoch_setting)
        self._stream_reader = reader

    def __copy__(self) -> "StreamDataset[T]":
        twin = cast("StreamDataset[T]", super().__copy__())
        vars(twin)["_stream_reader"] = self._stream_reader.copy(vars(twin)["_epoch"])
        return twin

    def __len__(self) -> int:
        """The steps in a whole epoch, on this and every other rank."""
        return self._stream_reader.steps_from(0)

    def __iter__(self) -> Iterator[T]:
        return _Iterator(self)


def reader_of(dataset: StreamDataset[T]) -> Reader[T]:
    """For loaders. It is no attribute, since those would be public."""
    return dataset._stream_reader  # noqa: SLF001


class _Iterator(Iterator[T]):
    """A pass outside tokenstream's DataLoader. torchdata's StatefulDataLoader saves its state."""

    def __init__(self, dataset: StreamDataset[T]) -> None:
        self._dataset = dataset  # A subclass may own the files, and remove them when it goes.
        self._reader = reader = reader_of(dataset)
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
        if get_worker_info():
            # Only this worker's copy would change, and the next epoch would be in another order.
            saved, own = read_state(state), read_state(self.state_dict())
            # Where the data has grown, so may the defaults, and the next epoch differs anyway.
            is_same_data = not differences(saved.identity, own.identity)
            if is_same_data and saved.lanes != own.lanes:
                raise refusal(f"lanes: {saved.lanes} in the state, {own.lanes} here")
            if is_same_data and saved.order != own.order:
                raise refusal(f"order: {saved.order} in the state, {own.order} here")
            if saved.notes.get("start") != own.notes.get("start"):
                raise refusal("it was continued from another, which needs tokenstream.DataLoader")
        self._next = self._reader.load_state(state)
        self._batches = None

    @property
    def _stride(self) -> int:
        # Each worker saves its own next row. A lone reader's state fits any global batch.
        return self._workers * self._global_batch if self._workers > 1 else 0
