"""Streams: what each kind of data set has to provide. The rest is shared, in `reader.py`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from typing import Any, Generic, TypeVar

from tokenstream.catalog.snapshots import Snapshot
from tokenstream.plan.lanes import Ranks, Steps
from tokenstream.plan.position import Identity, Position, State, check_identity

T = TypeVar("T")


class Stream(ABC, Generic[T]):
    """Every epoch's rows, as a pure function of the data and the options.

    A stream never changes. New shards or a loaded state give another one, so workers can inherit
    it, and a state that is refused leaves nothing behind. It knows no ranks and no position.

    Attributes:
        rows: How many an epoch has.
        lanes: How many stretches of the epoch are read side by side.
        order: The version of the plans that give the rows.
        takes_in_growth: Whether `continued` is right for a state that only had fewer shards.
        snapshots: For each source, the shards that it is read from; None if they cannot change.
    """

    rows: int
    lanes: int
    order: int = 1
    takes_in_growth: bool = False
    snapshots: Sequence[Snapshot | None]

    @abstractmethod
    def identity(self) -> Identity:
        """The options, and each source's digest. Its keys are fixed: see `plan/position.py`."""

    def identity_in(self, order: int) -> Identity:
        """That of this stream in another order."""
        return self.identity()

    @abstractmethod
    def batches(self, epoch: int, steps: Steps) -> Generator[T, None, None]:
        """One batch for each step. Closing the generator must stop its threads."""

    @abstractmethod
    def with_snapshots(self, snapshots: Sequence[Snapshot | None]) -> Stream[T]:
        """The stream of other shards of the same sources; or this one, if they are the same."""

    @abstractmethod
    def ordered_as(self, state: State) -> Stream[T]:
        """The stream with the state's own choice of what the user left open, such as the lanes."""

    @abstractmethod
    def summary(self) -> list[dict[str, Any]]:
        """A line for each source."""

    @abstractmethod
    def stats(self, counts: dict[str, float]) -> dict[str, float]:
        """`counts`, with this kind's own totals and ratios."""

    def notes(self, position: Position) -> dict[str, Any]:
        """Plain data for a state to carry besides the identity. `ordered_as` gets it back."""
        return {}

    def continued(self, state: State) -> tuple[Stream[T], Position]:
        """The stream that goes on from a state of other data or options, and its first position."""
        check_identity(state.identity, self.identity())
        return self.ordered_as(state), state.position

    def restarted_at(self, epoch: int, *, for_appended: bool) -> Stream[T]:
        """An equal stream from that epoch on, in which new shards change nothing before it."""
        return self

    def progress(self, position: Position) -> list[dict[str, Any]]:
        raise TypeError("progress() needs a PackedDataset.")

    def rows_at(self, epoch: int, rows: range) -> list[list[dict[str, Any]]]:
        raise TypeError("rows_at() needs a PackedDataset.")

    def advice(self, ranks: Ranks) -> str | None:
        """A warning, where these ranks would read this stream wastefully."""
        return None
