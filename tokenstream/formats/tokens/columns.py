"""A pretokenized file's arrays: its ids, and any masks or labels at the same positions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenstream.errors import DataError
from tokenstream.formats.index.table import Integers

MASK = "loss_mask"  # The field that all of a file's masks and labels become.

_IGNORED = -100

Values = Sequence[NDArray[Any]]  # one array for each column


class Column(NamedTuple):
    name: str  # in a table; or that of its file
    role: str  # "ids", "mask" or "labels"
    dtype: str
    file: int = 0  # its number among the pretokenized file's files
    offset: int = 0  # where a flat file's values begin


class Delimiter(NamedTuple):
    id: int
    is_first: bool  # whether it begins each document, or else ends it

    def starts(self, ids: NDArray[Any]) -> Integers:
        """Where it says that documents begin in `ids`. The last may be at their very end."""
        found: Integers = (ids == self.id).nonzero()[0]
        return found if self.is_first else found + 1


def loss_mask(
    columns: Sequence[Column], values: Values, place: Callable[[int], str]
) -> NDArray[np.bool_]:
    """Which tokens all the masks and labels have as targets. `place` names a position."""
    ids = values[0]
    mask = np.ones(len(ids), bool)
    for column, own in zip(columns[1:], values[1:], strict=True):
        if column.role == "labels":
            is_target = own != _IGNORED
            wrong, right = is_target & (own != ids), f"the token itself or {_IGNORED}, unshifted"
        else:
            is_target = own != 0
            wrong, right = is_target & (own != 1), "0 or 1"
        if wrong.any():
            at = int(wrong.argmax())
            raise DataError(
                f"{place(at)}: {column.name!r} has {own[at]} at the token {ids[at]}, and should "
                f"have {right}. Store it that way, or ignore it with Source(..., mask_field=None)."
            )
        mask &= is_target
    return mask
