"""Rows that were packed before they were stored, and where their documents end."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenstream.catalog.containers import FetchedRun
from tokenstream.errors import DataError
from tokenstream.formats import layouts
from tokenstream.formats.index.table import Integers
from tokenstream.tokens.copying import load_member_field


def document_ends(row: NDArray[Any], lengths: NDArray[Any] | None, eos_id: int | None) -> list[int]:
    """By the row's stated lengths, or else after each EOS. What follows the last end is padding.

    The first axis of `row` counts its positions.
    """
    if lengths is not None:
        return [int(end) for end in np.cumsum(lengths[lengths > 0])]
    if eos_id is None or not len(row):
        return [len(row)]
    is_eos = (row == eos_id).reshape(len(row), -1).all(axis=1)
    # Of the EOS ids that close a row, the first ends a document and the rest are padding.
    used = min(len(row), int(np.flatnonzero(~is_eos).max(initial=-1)) + 2)
    return [*(np.flatnonzero(is_eos[: used - 1]) + 1).tolist(), used]


def check_lengths(lengths: NDArray[Any], row_size: int, key: str, label: str) -> None:
    if lengths.ndim != 1 or (lengths < 0).any() or lengths.sum() > row_size:
        raise DataError(
            f"{label}: the 'lengths' of {key!r} do not fit its row of {row_size} tokens. "
            "Write the shard again."
        )


def stated_lengths(
    run: FetchedRun, block: int, data: memoryview, seq_len: int
) -> dict[int, Integers]:
    """The documents' lengths that a block's rows state, by sample."""
    arrays, found = run.table.arrays(layouts.PACKED_LENGTHS), {}
    for row in np.flatnonzero(run.table.sample_block[arrays.sample] == block).tolist():
        sample = int(arrays.sample[row])
        found[sample] = load_member_field(run, layouts.PACKED_LENGTHS, arrays.member[row], data)
        check_lengths(found[sample], seq_len, run.table.keys[sample], run.label)
    return found
