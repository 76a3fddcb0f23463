"""From a row of the stream to the windows that hold it, for one source or a mixture.

A source's own stream is its passes end to end, each dealt from lanes. Lane l of the mixture draws
rows l, l + lanes, l + 2 * lanes and so on of that stream, so a rank keeps to the same few windows.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tokenstream.plan.lanes import lane_rows
from tokenstream.plan.mixing import Mixer
from tokenstream.plan.windows import Pass, Window


class Visit(NamedTuple):
    """A lane's use of a window. Positions count the tokens that the lane draws from the source."""

    start: int
    stop: int
    origin: int  # the position that the window's first token has, or would have
    repeat: int
    window: Window


def visits(
    passes: Callable[[int], Pass], rows: int, seq_len: int, lanes: int, lane: int, draws: range
) -> Iterator[Visit]:
    """The windows behind a lane's `draws` from a source that has `rows` rows in each pass."""
    draw = draws.start
    while draw < draws.stop:
        repeat, row = divmod(draw * lanes + lane, rows)
        turn, own_lane = divmod(row, lanes)
        stretch = lane_rows(rows, lanes, own_lane)[turn : turn + draws.stop - draw]
        start, stop = stretch.start * seq_len, stretch.stop * seq_len
        shift = draw * seq_len - start
        for window in passes(repeat).windows(own_lane, start, stop):
            low, high = max(start, window.start), min(stop, window.stop)
            yield Visit(low + shift, high + shift, window.start + shift, repeat, window)
        draw += len(stretch)


class Dealer:
    """Tells, for rising stream rows, the source and how many rows the lane drew from it before."""

    def __init__(self, mixer: Mixer) -> None:
        self._mixer, self._sources, self._lanes = mixer, mixer.sources, mixer.lanes
        self._next_row: dict[int, int] = {}
        self._drawn: dict[int, list[int]] = {}

    def deal(self, row: int) -> tuple[int, int, int]:
        """(source, lane, draw)"""
        turn, lane = divmod(row, self._lanes)
        if self._sources == 1:
            return 0, lane, turn
        if lane not in self._drawn:
            self._next_row[lane] = row
            self._drawn[lane] = [self._mixer.count(s, row, lane) for s in range(self._sources)]
        drawn, source = self._drawn[lane], 0
        for passed in range(self._next_row[lane], row + 1, self._lanes):
            source = self._mixer.source(passed)
            drawn[source] += 1
        self._next_row[lane] = row + self._lanes
        return source, lane, drawn[source] - 1
