"""Bookmarks: how far a run has read a source, as plain data that outlives any change of the run."""

import base64
import zlib
from typing import Any, NamedTuple

import numpy as np

from tokenstream.plan.position import MOST_LANES, is_count
from tokenstream.plan.windows import Integers

_MOST_EDITIONS = 1000


class Edition(NamedTuple):
    """The shards and the row length for which a source was planned."""

    data: str
    shards: int
    seq_len: int


class Bookmark(NamedTuple):
    """All but `editions`, `offsets` and the two totals stay as they were at the first reading."""

    options: dict[str, Any]  # the source's identity, without its data
    seed: tuple[int, int]  # beside the run's own: the epoch, and the source's number
    lanes: int
    window_size: int
    passes_before: int  # that were planned before the first edition
    tokens_before: int
    # Each later edition takes over when the passes that had begun have ended.
    editions: tuple[Edition, ...]
    # For each edition, each lane's position in tokens when the next was added; or now.
    offsets: tuple[Integers, ...]

    def advanced(self, tokens: Integers) -> "Bookmark":
        return self._replace(offsets=(*self.offsets[:-1], self.offsets[-1] + tokens))

    def to_list(self) -> list[Any]:
        return [*self[:-1], [_encode(offsets) for offsets in self.offsets]]

    @classmethod
    def from_list(cls, saved: list[Any]) -> "Bookmark":
        """Raises KeyError, TypeError or ValueError for anything that `to_list` did not give."""
        options, (epoch, number), lanes, window, passes, tokens, editions, offsets = saved
        editions = tuple(Edition(*edition) for edition in editions)
        sizes = [lanes, window, *(e.seq_len for e in editions), *(e.shards for e in editions)]
        if not (
            all(map(is_count, [epoch, number, passes, *sizes]))
            and all(sizes)
            and lanes <= MOST_LANES
            and all(edition.seq_len < 1 << 31 for edition in editions)
            and (type(tokens) is int and tokens >= 0)
            and all(isinstance(edition.data, str) for edition in editions)
            and 0 < len(editions) == len(offsets) <= _MOST_EDITIONS
        ):
            raise ValueError("not a bookmark")
        decoded = tuple(_decode(text, lanes) for text in offsets)
        return cls({**options}, (epoch, number), lanes, window, passes, tokens, editions, decoded)


def _encode(offsets: Integers) -> str:
    """Lanes lie within a few rows of each other, so this takes a few bits for each."""
    lowest = int(offsets.min())
    if not (unit := int(np.gcd.reduce(offsets - lowest))):
        return str(lowest)
    steps = (offsets - lowest) // unit
    narrow = steps.astype(np.min_scalar_type(steps.max()).newbyteorder("<"))
    packed = base64.b64encode(zlib.compress(narrow.tobytes(), 9)).decode()
    return f"{lowest} {unit} {narrow.itemsize} {packed}"


def _decode(text: str, lanes: int) -> Integers:
    lowest, *rest = str.split(text)
    steps = [0] * lanes
    unit = 0
    if rest:
        *numbers, packed = rest
        unit, width = map(int, numbers)
        try:
            data = zlib.decompressobj().decompress(base64.b64decode(packed), 8 * lanes)
        except zlib.error as error:
            raise ValueError(error) from None
        steps = np.frombuffer(data, f"<u{width}").tolist()
    if len(steps) != lanes or min(int(lowest), unit) < 0 or int(lowest) + unit * max(steps) >> 56:
        raise ValueError("not the offsets of these lanes")
    return np.array([int(lowest) + unit * step for step in steps], np.int64)
