"""From stored ids to a document's own: offsets, BOS and EOS, in a dtype with room for them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenstream.formats.index.table import Integers, RunTable
from tokenstream.plan.windows import Pieces
from tokenstream.tokens.copying import Moves
from tokenstream.tokens.documents import Documents
from tokenstream.tokens.spec import TokenSpec


def stored_moves(
    document: Integers, pieces: Pieces, starts: Integers, found: Documents, spec: TokenSpec
) -> Moves:
    """Each piece's stored values, which lie between any BOS and EOS."""
    start, stored = pieces.start - (spec.bos_id is not None), found.stored[document]
    low, high = np.clip(start, 0, stored), np.clip(start + pieces.length, 0, stored)
    return Moves(document, low, high, starts + low - start)


def stored_dtype(spec: TokenSpec, runs: Sequence[tuple[RunTable, Documents]]) -> np.dtype[Any]:
    dtypes = {
        table.kinds[kind].numpy_dtype
        for table, found in runs
        for kind in np.flatnonzero(np.bincount(found.arrays.kind)).tolist()
    }
    dtype = _common_dtype(np.dtype(np.uint8) if not dtypes else dtypes.pop(), *dtypes)
    offsets = spec.codebook_offsets
    most = max(int(found.codebooks.max(initial=1)) for _, found in runs)
    return _with_room(dtype, offsets * most if isinstance(offsets, int) else max(offsets))


def _common_dtype(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.result_type(*dtypes).newbyteorder("=")
    return dtype if dtype.kind in "iu" and dtype.itemsize < 8 else np.dtype(np.int64)


def _with_room(dtype: np.dtype[Any], offset: int) -> np.dtype[Any]:
    """A dtype in which adding `offset` to any value of `dtype` cannot wrap."""
    highest = min(int(np.iinfo(dtype).max) + offset, np.iinfo(np.int64).max)
    return _common_dtype(dtype, np.min_scalar_type(highest)) if offset else dtype


def repeated_special_ids(
    spec: TokenSpec,
    tokens: NDArray[Any],
    pieces: Pieces,
    starts: Integers,
    stored: Integers,
    whole: NDArray[np.bool_],
) -> Iterator[str]:
    """The ids to be added that most documents, as they are stored, begin or end with already."""
    if not spec.added_tokens:
        return
    whole = whole & (pieces.length == stored + spec.added_tokens) & (stored > 0)
    firsts = starts[whole] + (spec.bos_id is not None)
    ends = {"bos_id": (spec.bos_id, firsts), "eos_id": (spec.eos_id, firsts + stored[whole] - 1)}
    for name, (special, places) in ends.items():
        if special is not None:
            holders = tokens[places].astype(np.int64) == special - spec.token_offset
            if 2 * holders.sum() > holders.size:
                yield name


def add_special_ids(
    spec: TokenSpec,
    tokens: NDArray[Any],
    mask: NDArray[np.uint8] | None,
    pieces: Pieces,
    starts: Integers,
    stored: Integers,
    whole: NDArray[np.bool_],
    *,
    zeros: Callable[[np.dtype[Any]], NDArray[Any]],
) -> NDArray[Any]:
    """`zeros` makes another array like `tokens`, where a wider dtype is needed."""
    dtype = _with_room(tokens.dtype, spec.token_offset)
    if (highest := max(spec.bos_id or 0, spec.eos_id or 0)) > np.iinfo(dtype).max:
        dtype = _common_dtype(dtype, np.min_scalar_type(highest))
    if dtype != tokens.dtype:
        narrow, tokens = tokens, zeros(dtype)
        tokens[...] = narrow
    if spec.token_offset:
        tokens += dtype.type(spec.token_offset)
    if spec.bos_id is not None:
        tokens[starts[whole & (pieces.start == 0)]] = spec.bos_id
    if spec.eos_id is not None:
        ends = whole & (pieces.start + pieces.length == stored + spec.added_tokens)
        places = (starts + pieces.length - 1)[ends]
        tokens[places] = spec.eos_id
        if mask is not None:
            mask[places] = mask[places - 1]  # The EOS is learned where the token before it is.
    return tokens
