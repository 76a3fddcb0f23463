"""What the packers share. A pass over a source is one long sequence of tokens, cut into rows.

A window is a stretch of that sequence that is fetched, shuffled and held in memory together.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenstream.plan.shuffle import shuffle_groups

Integers = NDArray[np.int64]
Seed = tuple[int | str, ...] | None  # None keeps the stored order

PADDING = -1


class Runs(NamedTuple):
    """What the plan knows of each run."""

    tokens: Integers
    memory: Integers  # bytes that the run takes in a window
    group: Integers  # Runs of one group can only be read in order, so they stay together.

    def order(self, seed: Seed) -> Integers:
        """The runs that hold tokens, shuffled."""
        order = np.arange(len(self.group)) if seed is None else shuffle_groups(self.group, *seed)
        return order[self.tokens[order] > 0]


class Part(NamedTuple):
    """What a window takes from a run: tokens under concat, documents under best fit."""

    run: int
    start: int
    stop: int


class Window(NamedTuple):
    start: int  # in the pass
    stop: int
    parts: tuple[Part, ...]


class Pieces(NamedTuple):
    """A window's stretches of documents, in the rows' order."""

    document: Integers  # counted through all the documents of the parts' runs; or PADDING
    start: Integers  # within the document
    length: Integers


class Arranger(Protocol):
    def arrange(self, window: Window, lengths: Sequence[Integers]) -> Pieces:
        """Lay out a window, given the length of every document in each part's run."""


class Pass(Arranger, Protocol):
    """One reading of a source, in one order."""

    rows: int

    def windows(self, lane: int, start: int, stop: int) -> Iterator[Window]:
        """The windows that hold the pass from `start` to `stop`, which lie in one lane."""


def padded(pieces: Pieces, size: int, code: int = PADDING) -> Pieces:
    """`pieces`, with padding after them if they hold fewer than `size` tokens."""
    if (missing := size - int(pieces.length.sum())) <= 0:
        return pieces
    return Pieces(*map(np.append, pieces, (code, 0, missing)))


def window_numbers(memory: Integers, window_size: int, head_start: int = 0) -> Integers:
    """The window that each of a series of runs falls in, going by the run's middle."""
    return (np.cumsum(memory) - memory // 2 + head_start) // window_size


def slices_of(memory: int, window_size: int) -> int:
    """Into how many windows to cut runs that are too large for one."""
    return max(1, (memory + window_size // 2) // window_size)
