"""Which source each row of a mixture comes from.

Row i takes the source whose share of [0, 1) holds the fractional part of i times a fixed step.
With an irrational step such as the golden ratio, shares stay even over any stretch of rows, and a
source's rows can be counted without replaying them.
"""

from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

from tokenstream.plan.shuffle import GOLDEN_64

_ONE = 1 << 64
_HORIZON = 10_000  # rows; over longer stretches, any of the steps is even enough


class Mixer:
    def __init__(self, weights: Sequence[float | Fraction], lanes: int = 1) -> None:
        totals = list(accumulate(Fraction(weight) for weight in weights))
        self._edges = [0, *(int(total / totals[-1] * _ONE) for total in totals)]
        self.sources, self.lanes = len(weights), lanes
        # Each of these advances a lane by the golden ratio. Take the one that suits the stream.
        self._step = min(((m * _ONE + GOLDEN_64) // lanes for m in range(lanes)), key=_unevenness)

    def source(self, row: int) -> int:
        return bisect_right(self._edges, row * self._step % _ONE) - 1

    def count(self, source: int, stop: int, lane: int) -> int:
        """How many of a lane's rows below `stop` come from `source`."""
        rows = len(range(lane, stop, self.lanes))
        step, first = self.lanes * self._step % _ONE, lane * self._step % _ONE
        # x mod 1 is at least `edge` exactly when adding 1 - edge carries into the whole part.
        low, high = (
            _floor_sum(rows, step, first + _ONE - edge, _ONE)
            for edge in self._edges[source : source + 2]
        )
        return low - high

    def rows_to_cover(self, sizes: Sequence[int]) -> int:
        """The fewest rows in which each source gives all of its `sizes[source]` rows."""

        def covers(stop: int, source: int, lane: int) -> bool:
            return self.count(source, stop, lane) >= len(range(lane, sizes[source], self.lanes))

        def estimate(source: int) -> Fraction:
            return Fraction(sizes[source], max(1, self._edges[source + 1] - self._edges[source]))

        rows = 1
        # Slowest source first: the others then pass with one check for each lane.
        for source in sorted(range(len(sizes)), key=estimate, reverse=True):
            for lane in range(self.lanes):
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
