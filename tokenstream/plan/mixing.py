"""Which source each row of a mixture comes from.

Row i takes the source whose share of [0, 1) holds the fractional part of i times a fixed step.
With an irrational step such as the golden ratio, shares stay even over any stretch of rows, and a
source's rows can be counted without replaying them.
"""

import copy
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from itertools import accumulate, pairwise

import numpy as np

from tokenstream.plan.allocation import lane_counts
from tokenstream.plan.shuffle import GOLDEN_64
from tokenstream.plan.windows import Integers

_ONE = 1 << 64
_MOST_CANDIDATES = 2048
_HORIZON = 10_000  # rows; over longer stretches, any of the steps is even enough


class Mixer:
    def __init__(
        self,
        weights: Sequence[float | Fraction],
        lanes: int = 1,
        source_lanes: Sequence[int] | None = None,
    ) -> None:
        """In order 2, each source has a divisor of `lanes` to itself: its `source_lanes`."""
        self.origin = 0
        totals = list(accumulate(Fraction(weight) for weight in weights))
        self._edges = [0, *(int(total / totals[-1] * _ONE) for total in totals)]
        self.source_lanes = list(source_lanes or [lanes] * len(weights))
        self._step = 0 if len(weights) == 1 else _choose_step(lanes, source_lanes is not None)

    @property
    def widths(self) -> list[int]:
        """Weights that give exactly this mixer again."""
        return [high - low for low, high in pairwise(self._edges)]

    def starting_at(self, origin: int) -> "Mixer":
        """A later phase of a run counts its rows from where the one before it ended.

        Starting from 0 each time would favour the same lanes again and again.
        """
        mixer = copy.copy(self)
        mixer.origin = origin
        return mixer

    def sources_of(self, rows: Integers) -> Integers:
        inner = np.array([min(edge, _ONE - 1) for edge in self._edges[1:-1]], np.uint64)
        return np.searchsorted(inner, rows.astype(np.uint64) * np.uint64(self._step), "right")

    def count(self, source: int, stop: int, lane: int) -> int:
        """How many rows from the origin to `stop` come from this lane of `source`."""
        lanes = self.source_lanes[source]
        first_row = self.origin + (lane - self.origin) % lanes
        rows = len(range(first_row, stop, lanes))
        step, first = lanes * self._step % _ONE, first_row * self._step % _ONE
        # x mod 1 is at least `edge` exactly when adding 1 - edge carries into the whole part.
        low, high = (
            _floor_sum(rows, step, first + _ONE - edge, _ONE)
            for edge in self._edges[source : source + 2]
        )
        return low - high

    def counts(self, stop: int) -> list[Integers]:
        """For each source, `count` of each of its lanes."""
        return [
            np.array([self.count(source, stop, lane) for lane in range(lanes)], np.int64)
            for source, lanes in enumerate(self.source_lanes)
        ]

    def rough_rows_to_cover(self, sizes: Sequence[int]) -> list[int]:
        """For each source, about how many rows it takes until it has given `sizes[source]`."""
        return [
            size * _ONE // max(1, width) for size, width in zip(sizes, self.widths, strict=True)
        ]

    def rows_to_cover(self, sizes: Sequence[int]) -> int:
        """The fewest rows in which each source gives all of its `sizes[source]` rows."""
        if len(sizes) == 1:
            return sizes[0]

        def covers(stop: int, source: int, lane: int) -> bool:
            wanted = len(range(lane, sizes[source], self.source_lanes[source]))
            return self.count(source, stop, lane) >= wanted

        rows, estimates = 1, self.rough_rows_to_cover(sizes)
        # Slowest source first: the others then pass with one check for each lane.
        for source in sorted(range(len(sizes)), key=estimates.__getitem__, reverse=True):
            for lane in range(self.source_lanes[source]):
                if covers(rows, source, lane):
                    continue
                step = 1
                while not covers(rows + step, source, lane):
                    rows, step = rows + step, 2 * step
                while step > 1:
                    step //= 2
                    if not covers(rows + step, source, lane):
                        rows += step
                rows += 1
        return rows


@cache
def _choose_step(lanes: int, for_divisors: bool) -> int:
    """Each candidate advances a lane by the golden ratio. Take the one that suits the stream."""
    strides = lane_counts(lanes) if for_divisors else [1]
    count = min(lanes, _MOST_CANDIDATES) if for_divisors else lanes
    candidates = ((m * _ONE + GOLDEN_64) // lanes for m in range(count))
    return min(candidates, key=lambda step: sum(_unevenness(step * s % _ONE) for s in strides))


def _unevenness(step: int) -> int:
    """Large terms in a step's continued fraction make its multiples bunch up."""
    total, whole, period, earlier = 0, _ONE, 1, 0
    while step and period < _HORIZON:
        (term, step), whole = divmod(whole, step), step
        total, period, earlier = total + term * term, term * period + earlier, period
    return total


def _floor_sum(count: int, slope: int, offset: int, divisor: int) -> int:
    """The sum of (slope * k + offset) // divisor for k below `count`, by Euclid's algorithm."""
    total = 0
    while count:
        whole_slope, slope = divmod(slope, divisor)
        whole_offset, offset = divmod(offset, divisor)
        total += whole_slope * (count * (count - 1) // 2) + whole_offset * count
        # What is left counts lattice points under a line: count them along the other axis.
        count, offset = divmod(slope * count + offset, divisor)
        slope, divisor = divisor, slope
    return total
