"""Data sets whose epoch is a planned stream of rows: exact length, any ranks, exact resume."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping
from typing import Any, TypeVar

from torch.utils.data import get_worker_info

from tokenstream.arguments import whole_number
from tokenstream.plan.lanes import Ranks, Steps, count_steps
from tokenstream.plan.position import (
    Identity,
    Position,
    State,
    check_identity,
    read_state,
    refusal,
)
from tokenstream.readers.base import Dataset, worker_slot

T = TypeVar("T")

DEFAULT_LANES = 16

_NOTABLE_OVERLAP = 4
_NOTABLE_OVERLAP_UNSHUFFLED = 32  # Validation sets are small, and most are read on one lane.


class PlannedDataset(Dataset[T], ABC):
    """A subclass says how long the stream is, what fixes it, and how to make its batches.

    It opens its data when it is made, so that every worker inherits the same view of it.
    """

    def __init__(
        self,
        *,
        batch_size: int,
        shuffle: bool,
        seed: int,
        drop_last: bool,
        lanes: int | None,
        rank: int | None,
        world_size: int | None,
        process_group: Any,
    ) -> None:
        super().__init__(
            shuffle=shuffle,
            seed=seed,
            rank=rank,
            world_size=world_size,
            process_group=process_group,
        )
        self._batch_size = whole_number(batch_size, "batch_size", 1)
        self._drop_last = bool(drop_last)
        self._lanes_given = lanes is not None
        default_lanes = DEFAULT_LANES if shuffle else 1
        self._lanes = default_lanes if lanes is None else whole_number(lanes, "lanes", 1)
        self._revision = 0  # A subclass raises it when its data changes, to retire old workers.

    @abstractmethod
    def _epoch_rows(self) -> int: ...

    @abstractmethod
    def _identity(self) -> Identity:
        """The subclass's own options, and a digest and the options of each source."""

    @abstractmethod
    def _batches(self, epoch: int, steps: Steps) -> Generator[T, None, None]:
        """One batch for each step. Closing the generator must stop its threads."""

    def _return_to(self, saved: Identity) -> None:
        """Go back to the snapshots that a state names, where the data has grown since."""

    def _agree_with_ranks(self) -> None:
        """Make sure that all ranks plan from the same shards."""

    def _refresh(self) -> None:
        """Take in the shards that have arrived since the data was opened."""
        raise TypeError(f"{type(self).__name__} cannot be refreshed. Make a new one.")

    def _stats(self) -> dict[str, float]:
        """The counters, with the subclass's own totals and ratios."""
        return self._counters.totals()

    def __len__(self) -> int:
        """The steps in a whole epoch, on this and every other rank."""
        return self._steps_left(0, self._find_ranks(need_rank=False))

    def __iter__(self) -> Iterator[T]:
        return _Iterator(self)

    def _find_ranks(self, *, need_rank: bool = True) -> Ranks:
        ranks = self._ranks.find(need_rank=need_rank)
        if ranks.world_size > 1:
            self._agree_with_ranks()
        return ranks

    def _steps_left(self, rows: int, ranks: Ranks) -> int:
        global_batch = self._batch_size * ranks.world_size
        return count_steps(self._epoch_rows() - rows, global_batch, self._drop_last)

    def _read(
        self, start: Position, ranks: Ranks, worker: int = 0, workers: int = 1
    ) -> Generator[T, None, None]:
        numbers = range(worker, self._steps_left(start.rows, ranks), workers)
        return self._batches(start.epoch, Steps(start.rows, numbers, self._batch_size, ranks))

    def _full_identity(self) -> Identity:
        options, sources = self._identity()
        seed = self._seed if self._shuffle else None
        return Identity({"shuffle": self._shuffle, "seed": seed, **options}, sources)

    def _state(self, position: Position) -> dict[str, Any]:
        self._find_ranks(need_rank=False)
        return State(position, self._lanes, self._full_identity()).to_dict()

    def _load_state(self, saved: Mapping[str, Any]) -> Position:
        state = read_state(saved)
        if self._lanes_given and state.lanes != self._lanes:
            raise refusal(f"lanes: {state.lanes} in the state, {self._lanes} here")
        before = self.__dict__.copy()
        try:
            self._return_to(state.identity)
            check_identity(state.identity, self._full_identity())
        except BaseException:
            self.__dict__.update(before)  # A refused state changes nothing.
            raise
        if state.lanes != self._lanes:
            self._lanes = state.lanes
            self._revision += 1
        return state.position

    def _warn_of_overlap(self, ranks: Ranks) -> None:
        overlap = ranks.world_size // math.gcd(ranks.world_size, self._lanes)
        if overlap >= (_NOTABLE_OVERLAP if self._shuffle else _NOTABLE_OVERLAP_UNSHUFFLED):
            better = ranks.world_size * -(-DEFAULT_LANES // ranks.world_size)
            warnings.warn(
                f"With {ranks.world_size} ranks and {self._lanes} lanes, {overlap} ranks fetch and "
                f"decode each block. The batches are right, but a new run is cheaper with "
                f"lanes={better}.",
                stacklevel=3,
            )


class _Iterator(Iterator[T]):
    """A pass outside tokenstream's DataLoader. torchdata's StatefulDataLoader saves its state."""

    def __init__(self, data: PlannedDataset[T]) -> None:
        self._data, self._ranks = data, data._find_ranks()
        self._worker, self._workers = worker_slot()
        self._global_batch = data._batch_size * self._ranks.world_size
        self._next = Position(data._epoch, self._worker * self._global_batch)
        self._batches: Generator[T, None, None] | None = None
        if self._worker == 0:
            data._warn_of_overlap(self._ranks)

    def __next__(self) -> T:
        if self._batches is None:
            self._batches = self._data._read(self._next, self._ranks, 0, self._workers)
        try:
            batch = next(self._batches)
        except BaseException:
            self._batches = None  # After an error, a retry must not look like the end.
            raise
        self._next = self._next._replace(rows=self._next.rows + self._workers * self._global_batch)
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {**self._data._state(self._next), "stride": self._stride}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("stride", self._stride) != self._stride:
            raise refusal(
                f"workers x global batch: {state['stride']} in the state, {self._stride} here; "
                "tokenstream.DataLoader can change them"
            )
        if get_worker_info() and state.get("lanes") != self._data._lanes:
            # Only this worker's copy would change, and the next epoch would be in another order.
            raise refusal(f"lanes: {state.get('lanes')} in the state, {self._data._lanes} here")
        self._next, self._batches = self._data._load_state(state), None

    @property
    def _stride(self) -> int:
        # Each worker saves its own next row. A lone reader's state fits any global batch.
        return self._workers * self._global_batch if self._workers > 1 else 0
