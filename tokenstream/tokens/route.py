"""Routes: what each lane of a source reads, from its first token on and through every change.

A route is a series of legs. Usually it has one: passes over the source, without end. When the
shards or the row length change, that leg ends with the passes that have begun, and others follow:

    rest of the pass, repacked if need be  ->  one pass over the new shards  ->  passes over all
"""

from collections.abc import Iterator

import numpy as np

from tokenstream.plan.bookmark import Bookmark
from tokenstream.plan.position import not_a_state
from tokenstream.plan.windows import Integers
from tokenstream.tokens.indexes import RunIndexes
from tokenstream.tokens.legs import Leg, Passes, Repacked, Stop
from tokenstream.tokens.source import TokenSource

_MOST_ROWS_BETWEEN_LANES = 1024  # In a real run they are a few rows apart.


class Route:
    def __init__(self, source: TokenSource, bookmark: Bookmark, indexes: RunIndexes) -> None:
        """Follows the bookmark. `source` may be a later edition than its last one."""
        _check(bookmark, source)
        self._indexes = indexes
        self._bookmark = bookmark
        self._tokens_before = bookmark.tokens_before  # the first leg
        self._legs: list[Leg] = []
        self._endless = self._passes(source.edition(bookmark.editions[0]), bookmark.passes_before)
        for edition, offsets in zip(bookmark.editions[1:], bookmark.offsets, strict=False):
            self._change(source.edition(edition), offsets)

    def stops(self, lane: int, tokens: range) -> Iterator[Stop]:
        """Positions count from the lane's place in the bookmark."""
        origin = -int(self._bookmark.offsets[-1][lane])  # where the next leg begins
        for leg in [*self._legs, self._endless]:
            length = int(leg.lengths[lane])
            own = range(max(0, tokens.start - origin), min(length, tokens.stop - origin))
            stops = leg.stops(lane, own)
            yield from (stop.shifted(origin) for stop in stops) if origin else stops
            origin += length

    def tokens_read(self) -> int:
        """Up to the bookmark, without padding."""
        legs = self._places(self._bookmark.offsets[-1])
        return self._tokens_before + sum(leg.real_tokens(places) for leg, places in legs)

    def go_on_with(self, source: TokenSource) -> Bookmark:
        """The bookmark of the route that takes in this edition of the source."""
        self._forget_finished_legs()
        bookmark, current = self._bookmark, self._endless.source
        positions = bookmark.offsets[-1]
        if not self._legs and not positions.any() and not bookmark.tokens_before:
            self._endless = self._passes(source, bookmark.passes_before)  # Nothing has been read.
        elif not source.continues(current):
            closed = self._closed(positions)
            in_mid_pass = (positions != sum(leg.lengths for leg in closed)).any()
            current.check_change_to(source, in_mid_pass=bool(in_mid_pass))
            self._bookmark = bookmark._replace(
                editions=(*bookmark.editions, source.as_edition()),
                offsets=(*bookmark.offsets, self._change(source, positions)),
            )
        self._forget_finished_legs()
        return self._bookmark

    def _change(self, source: TokenSource, positions: Integers) -> Integers:
        """Returns the same places on the new route."""
        old, seq_len = self._endless, source.spec.seq_len
        number = old.first + old.begun(self._in_last_leg(positions))
        arrivals = source.arrivals_since(old.source)
        self._legs = self._closed(positions, early=arrivals is not None)
        if source.spec.packing == "best_fit" and seq_len != old.source.spec.seq_len:
            self._repack(positions, seq_len)
            positions = np.zeros_like(positions)
        if arrivals:
            self._legs.append(self._passes(arrivals, number, 1))
            number += 1
        self._endless = self._passes(source, number)
        return positions

    def _closed(self, positions: Integers, *, early: bool = False) -> list[Leg]:
        """The legs, with the last one cut short after the passes that have begun.

        `early` gives up a pass that only leading lanes have begun: new shards would wait for it.
        """
        last, places = self._endless, self._in_last_leg(positions)
        count = last.begun(places)
        count = min(count, last.begun_in_sum(places)) if early else count
        leg = self._passes(last.source, last.first, count)
        leg.lengths = np.maximum(leg.lengths, places)
        return [*self._legs, leg]

    def _repack(self, positions: Integers, seq_len: int) -> None:
        """Each pass's rest becomes a leg, which also makes the lanes level again."""
        rests: dict[tuple[int, int], list[Stop]] = {}
        longest = max(edition.seq_len for edition in self._bookmark.editions)
        most = 2 * self._endless.source.rows + _MOST_ROWS_BETWEEN_LANES
        for number, (leg, places) in enumerate(list(self._places(positions))[:-1]):
            if int((leg.lengths - places).max()) > most * longest:
                raise not_a_state(self._bookmark.to_list())
            self._tokens_before += leg.real_tokens(leg.lengths)
            for lane, (place, length) in enumerate(zip(places, leg.lengths, strict=True)):
                for stop in leg.stops(lane, range(int(place), int(length))):
                    rests.setdefault((number, stop.visit.repeat), []).append(stop)
        lanes = self._bookmark.lanes
        legs = [Repacked(rests[key], lanes, seq_len, self._indexes) for key in sorted(rests)]
        self._tokens_before -= sum(leg.tokens for leg in legs)
        self._legs = [*legs]

    def _forget_finished_legs(self) -> None:
        """So a state stays small, however often the run changes."""
        positions, endless = self._in_last_leg(self._bookmark.offsets[-1]), self._endless
        if positions.min() >= 0:
            self._tokens_before = self.tokens_read() - endless.real_tokens(positions)
            self._legs = []
            self._bookmark = self._bookmark._replace(
                passes_before=endless.first,
                tokens_before=self._tokens_before,
                editions=(endless.source.as_edition(),),
                offsets=(positions,),
            )

    def _places(self, positions: Integers) -> Iterator[tuple[Leg, Integers]]:
        """Each leg, with how far each lane has come in it."""
        for leg in [*self._legs, self._endless]:
            yield leg, np.clip(positions, 0, leg.lengths)
            positions = positions - leg.lengths

    def _in_last_leg(self, positions: Integers) -> Integers:
        """Below 0 for a lane that has not reached it."""
        return positions - sum(leg.lengths for leg in self._legs)

    def _passes(self, source: TokenSource, first: int, count: int | None = None) -> Passes:
        return Passes(source, self._bookmark, self._indexes, first=first, count=count)


def _check(bookmark: Bookmark, source: TokenSource) -> None:
    """Only concatenation can stop inside a row."""
    if source.spec.packing != "concat":
        for edition, offsets in zip(bookmark.editions, bookmark.offsets, strict=True):
            if (offsets % edition.seq_len).any():
                raise not_a_state(bookmark.to_list())
