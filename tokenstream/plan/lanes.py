"""Lanes and steps: how an epoch's rows are dealt into one stream, and the stream to ranks.

With 10 rows and 3 lanes, the lanes hold rows 0-3, 4-6 and 7-9, and the stream takes them in turn:
0 4 7 1 5 8 2 6 9 3. Row i of the stream goes to rank i mod world_size.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Ranks(NamedTuple):
    rank: int
    world_size: int


def lane_rows(rows: int, lanes: int, lane: int) -> range:
    """The stretch of the epoch's `rows` that a lane holds."""
    size, longer = divmod(rows, lanes)
    start = lane * size + min(lane, longer)
    return range(start, start + size + (lane < longer))


def count_steps(rows: int, global_batch: int, drop_last: bool) -> int:
    return max(0, rows // global_batch if drop_last else -(-rows // global_batch))


@dataclass(frozen=True)
class Steps:
    """The stream rows of each batch that one reader makes. Rows past the epoch's end are filler."""

    first_row: int
    numbers: range  # the steps that are this reader's, counted from `first_row`
    batch_size: int
    ranks: Ranks
    goes_on: bool = False  # whether this process is likely to read the next epoch too

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[range]:
        rank, world_size = self.ranks
        global_batch = self.batch_size * world_size
        first = self.first_row + (rank - self.first_row) % world_size
        for step in self.numbers:
            start = first + step * global_batch
            yield range(start, start + global_batch, world_size)

    def rows_in(self, start: int, stop: int, at_once: int) -> Iterator[NDArray[np.int64]]:
        """This reader's rows from `start` to `stop`, counted from `start`, in arrays."""
        rank, world_size = self.ranks
        global_batch, stride = self.batch_size * world_size, self.numbers.step
        first = self.first_row + (rank - self.first_row) % world_size - start
        before = range(self.numbers.start, (start - self.first_row) // global_batch, stride)
        steps = max(1, at_once // self.batch_size)
        for done in range(len(before), len(self.numbers), steps):
            own = self.numbers[done : done + steps]
            firsts = first + np.arange(own.start, own.stop, stride) * global_batch
            if firsts[0] >= stop - start:
                return
            rows = (firsts[:, None] + np.arange(0, global_batch, world_size)).ravel()
            if len(rows := rows[(rows >= 0) & (rows < stop - start)]):
                yield rows

    def from_the_start(self) -> "Steps":
        """The same reader's steps in a whole epoch, without end."""
        step = self.numbers.step
        return replace(self, first_row=0, numbers=range(self.numbers.start, 1 << 62, step))
