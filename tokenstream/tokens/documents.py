"""The documents of a run, and their lengths, worked out from its table alone."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenstream.errors import DataError
from tokenstream.formats import layouts
from tokenstream.formats.index.table import Arrays, Integers, RunTable
from tokenstream.tokens.spec import TokenSpec

WHOLE = -1


class Documents(NamedTuple):
    arrays: Arrays  # the token array of each document
    item: Integers  # its place on that array's batch axis, or WHOLE
    codebooks: Integers
    stored: Integers  # tokens that come from the array
    length: Integers  # tokens to pack: with BOS and EOS, and after the overlong policy
    missing: int  # samples that were passed over for lack of the field


def kept_samples(table: RunTable, spec: TokenSpec, label: str) -> NDArray[np.bool_]:
    if not spec.filter:
        return np.ones(table.sample_count, bool)
    kept = np.zeros(table.sample_count, bool)
    kept[spec.filter.select(table.keys, table.meta, label)] = True
    return kept


def find_documents(
    table: RunTable, spec: TokenSpec, label: str, kept: NDArray[np.bool_] | None = None
) -> Documents:
    """`kept` is what `kept_samples` gives, if the caller has it. Do not change the result."""
    arrays, wanted = table.arrays(spec.field), table.sample_count
    if spec.filter:
        kept = kept_samples(table, spec, label) if kept is None else kept
        arrays, wanted = take(arrays, kept[arrays.sample].nonzero()[0]), int(np.count_nonzero(kept))
    if (missing := wanted - len(arrays.sample)) and not spec.skip_missing:
        lacking = kept_samples(table, spec, label)
        lacking[arrays.sample] = False
        raise DataError(
            f"{label}: the sample {table.keys[lacking.argmax()]!r} has no array {spec.field!r} "
            "of numbers, or a null for it. To pass over such samples, use "
            "Source(..., skip_missing=True)."
        )

    count, axes = arrays.shape.shape
    if spec.codebooks or (axes > 1 and (arrays.shape[:, :-1] != 1).any()):
        arrays, item, codebooks = _unfold(table, arrays, spec, label)
    else:
        item, codebooks = _repeated(WHOLE, count), _repeated(1, count)
    stored = np.ascontiguousarray(arrays.shape[:, -1])
    if spec.codebooks == "interleave":
        stored = stored * codebooks
    if spec.packing == "prepacked" and (wrong := stored != spec.seq_len).any():
        raise DataError(
            f"{label}: {table.keys[arrays.sample[wrong.argmax()]]!r} is a packed row of "
            f"{stored[wrong.argmax()]} tokens, but seq_len is {spec.seq_len}. Use that seq_len "
            "to keep the rows whole, or packing='concat' to cut them anew."
        )
    length = stored + spec.added_tokens if spec.added_tokens else stored
    if spec.overlong == "truncate":
        length = np.minimum(length, spec.seq_len)
    elif spec.overlong == "drop":
        length = np.where(length > spec.seq_len, 0, length)
    return Documents(arrays, item, codebooks, stored, length, missing)


def first_documents(table: RunTable, documents: Documents) -> Integers:
    """That of each block, and then the number of documents."""
    return documents.arrays.sample.searchsorted(table.block_first_sample)


def take(arrays: Arrays, rows: NDArray[Any]) -> Arrays:
    return Arrays(*(column[rows] for column in arrays))


def shape_of(table: RunTable, arrays: Arrays, row: int) -> tuple[int, ...]:
    return tuple(arrays.shape[row, -table.kinds[arrays.kind[row]].ndim :].tolist())


def _repeated(value: int, count: int) -> Integers:
    """It takes no memory."""
    return np.ndarray(count, np.int64, np.int64(value).tobytes(), strides=(0,))


def _unfold(
    table: RunTable, arrays: Arrays, spec: TokenSpec, label: str
) -> tuple[Arrays, Integers, Integers]:
    """Make a document of each item on a batch axis, and count its codebooks."""
    rows, items, counts = [], [], []
    for row, sample in enumerate(arrays.sample.tolist()):
        shape, meta = shape_of(table, arrays, row), table.meta[sample]
        batched = layouts.has_batch_axis(shape, meta, spec.batch_axis)
        leading = [size for size in shape[batched:-1] if size != 1]
        count = leading[0] if leading else 1
        offsets = spec.codebook_offsets
        if len(leading) > 1 or (count != 1 and not spec.codebooks):
            raise DataError(
                f"{label}: {spec.field!r} of the sample {table.keys[sample]!r} has the shape "
                f"{shape}. Say how to read it with Source(..., codebooks='interleave' or 'stack'), "
                "and batch_axis=True if its first axis counts documents."
            )
        if isinstance(offsets, tuple) and len(offsets) != count:
            raise DataError(
                f"{label}: the sample {table.keys[sample]!r} has {count} codebooks, but "
                f"codebook_offsets has {len(offsets)} entries. Give one for each."
            )
        for item in range(shape[0]) if batched else [WHOLE]:
            rows.append(row)
            items.append(item)
            counts.append(count)
    chosen, item_column, count_column = (np.array(c, np.int64) for c in (rows, items, counts))
    return take(arrays, chosen), item_column, count_column
