"""From a row of the stream to the windows that hold it, for one source or a mixture.

A source's own stream is its passes end to end, each dealt from lanes. Lane l of the mixture draws
rows l, l + lanes, l + 2 * lanes and so on of that stream, so a rank keeps to the same few windows.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tokenstream.plan.lanes import lane_rows
from tokenstream.plan.mixing import Mixer
from tokenstream.plan.windows import Arranger, Integers, Pass, Window


class Visit(NamedTuple):
    """A lane's use of a window. Positions count the tokens that the lane draws from the source."""

    start: int
    stop: int
    origin: int  # the position that the window's first token has, or would have
    repeat: int
    window: Window
    plan: Arranger

    def shifted(self, tokens: int) -> "Visit":
        start, stop, origin, repeat, window, plan = self
        return Visit(start + tokens, stop + tokens, origin + tokens, repeat, window, plan)


def visits(
    passes: Callable[[int], Pass], rows: int, seq_len: int, lanes: int, lane: int, tokens: range
) -> Iterator[Visit]:
    """The windows behind those `tokens` of a lane, where each pass has `rows` rows."""
    at = tokens.start
    while at < tokens.stop:
        draw, inside = divmod(at, seq_len)
        repeat, row = divmod(draw * lanes + lane, rows)
        turn, own_lane = divmod(row, lanes)
        stretch = lane_rows(rows, lanes, own_lane)[turn:]
        start = stretch.start * seq_len + inside
        stop = min(stretch.stop * seq_len, start + tokens.stop - at)
        plan, shift = passes(repeat), at - start
        for window in plan.windows(own_lane, start, stop):
            low, high = max(start, window.start), min(stop, window.stop)
            yield Visit(low + shift, high + shift, window.start + shift, repeat, window, plan)
        at = stop + shift


class Dealer:
    """Tells, for rising stream rows, the lane and how many rows it has given before.

    Lanes are numbered through all the sources here; `lane_of` tells them apart again.
    """

    def __init__(self, mixer: Mixer) -> None:
        self._mixer = mixer
        self._lanes = np.array(mixer.source_lanes, np.int64)
        self._first_lane = np.cumsum(self._lanes) - self._lanes
        self._next_row: int | None = None
        self._drawn = np.zeros(self._lanes.sum(), np.int64)

    def lane_of(self, number: int) -> tuple[int, int]:
        """(source, lane)"""
        source = int(np.searchsorted(self._first_lane, number, "right")) - 1
        return source, number - int(self._first_lane[source])

    def deal(self, rows: Integers) -> tuple[Integers, Integers]:
        """(lanes, draws). It deals the other ranks' rows between these too, to count them."""
        if len(self._lanes) == 1:
            return rows % self._lanes[0], (rows - self._mixer.origin) // self._lanes[0]
        if self._next_row is None:
            self._next_row = int(rows[0])
            self._drawn = np.concatenate(self._mixer.counts(self._next_row))
        every = np.arange(self._next_row, rows[-1] + 1)
        sources = self._mixer.sources_of(every)
        lanes = self._first_lane[sources] + every % self._lanes[sources]

        # A row's draw is what its lane gave before, plus its place among that lane's rows here.
        counts = np.bincount(lanes, minlength=len(self._drawn))
        by_lane = np.argsort(lanes.astype(np.min_scalar_type(len(counts))), kind="stable")
        draws = np.empty_like(every)
        draws[by_lane] = np.arange(len(every))
        draws += (self._drawn - (np.cumsum(counts) - counts))[lanes]

        own = rows - self._next_row
        self._drawn += counts
        self._next_row += len(every)
        return lanes[own], draws[own]
