"""Lanes and steps: how an epoch's rows are dealt into one stream, and the stream to ranks.

With 10 rows and 3 lanes, the lanes hold rows 0-3, 4-6 and 7-9, and the stream takes them in turn:
0 4 7 1 5 8 2 6 9 3. Row i of the stream goes to rank i mod world_size.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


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

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[range]:
        rank, world_size = self.ranks
        global_batch = self.batch_size * world_size
        first = self.first_row + (rank - self.first_row) % world_size
        for step in self.numbers:
            start = first + step * global_batch
            yield range(start, start + global_batch, world_size)
