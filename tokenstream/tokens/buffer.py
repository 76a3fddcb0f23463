"""Buffers: a window's tokens in row order, with the boundaries of their documents."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenstream.formats.index.table import Integers
from tokenstream.plan.windows import PADDING
from tokenstream.runtime import memory
from tokenstream.tokens.source import TokenSource

# A segment's code is (part << 32 | sample) for a document; else PADDING or one of these.
STORED_PADDING = -2  # inside a prepacked row, whose ids stay as they are
DAMAGED = -3
EXCLUDED = -4

KeyOf = Callable[[int], str]  # from a sample's number in its run


class Provenance:
    """Where a buffer's segments came from. Batches keep it, so it holds no tokens."""

    def __init__(self, name: str | None, keys: Sequence[KeyOf], codes: Integers) -> None:
        self.name = name
        self.codes = codes.data
        self._keys = keys

    def keys(self, first: int, last: int) -> list[str]:
        codes = self.codes[first:last].tolist()
        return [self._keys[code >> 32](code & 0xFFFFFFFF) for code in codes if code >= 0]


@dataclass(kw_only=True, eq=False)
class Contents:
    """A window's values, and its pieces of documents and of padding."""

    tokens: NDArray[Any]
    mask: NDArray[np.uint8] | None
    extras: dict[str, NDArray[Any]]
    starts: Integers
    codes: Integers
    keys: Sequence[KeyOf] = ()
    # By the name of a counter, the sorted places at which it rises once they are delivered.
    marks: dict[str, Integers] = field(default_factory=dict)


@dataclass(kw_only=True, eq=False)
class WindowBuffer:
    tokens: NDArray[Any]
    mask: NDArray[np.uint8] | None
    extras: dict[str, NDArray[Any]]
    marks: dict[str, Integers]
    # Segments: the pieces of documents and of padding, cut wherever a row begins.
    lengths: memoryview
    first_segment: memoryview  # of each row or part of one, and then the number of segments
    lead: int  # tokens from the start of its first row to `tokens[0]`
    provenance: Provenance
    has_padding: bool
    is_whole: bool = True  # False once a part may have been released

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(array.nbytes for array in self._arrays)

    def release(self, start: int, stop: int) -> None:
        """Give back the memory of tokens that have been delivered."""
        self.is_whole = False
        for array in self._arrays:
            memory.release(array, start, stop)

    @property
    def _arrays(self) -> list[NDArray[Any]]:
        arrays = (self.tokens, self.mask, *self.extras.values())
        return [array for array in arrays if array is not None]


def cut_into_rows(contents: Contents, name: str | None, lead: int, seq_len: int) -> WindowBuffer:
    """`lead` tokens of the first row lie in the buffer before this one."""
    starts, codes, size = contents.starts, contents.codes, len(contents.tokens)
    row_starts = np.maximum(0, np.arange(-lead, size, seq_len))
    cuts = np.union1d(starts, row_starts)
    codes = codes[np.searchsorted(starts, cuts, "right") - 1]
    return WindowBuffer(
        tokens=contents.tokens,
        mask=contents.mask,
        extras=contents.extras,
        marks=contents.marks,
        lengths=np.diff(cuts, append=size).data,
        first_segment=np.append(np.searchsorted(cuts, row_starts), len(cuts)).data,
        lead=lead,
        provenance=Provenance(name, contents.keys, codes),
        has_padding=bool(codes.min() < 0),
    )


def blank_contents(source: TokenSource, size: int, code: int = PADDING) -> Contents:
    return Contents(
        tokens=np.zeros((size, *source.token_shape), np.uint8),
        mask=None,
        extras=blank_extras(source, size),
        starts=np.array([0]),
        codes=np.array([code]),
    )


def blank_extras(source: TokenSource, size: int) -> dict[str, NDArray[Any]]:
    return {
        name: memory.zeros((size, *shape), dtype, releasable=source.is_wide)
        for name, (dtype, shape) in source.extras.items()
    }
