"""The rows of Arrow and Parquet tables as documents, by the habits of `datasets` and TRL."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenstream.errors import DataError, require
from tokenstream.formats.index.table import Integers
from tokenstream.formats.samples.describe import LONGEST_META_TEXT
from tokenstream.formats.tokens.builder import Documents
from tokenstream.formats.tokens.columns import MASK, Column, Delimiter
from tokenstream.formats.tokens.headers import restore
from tokenstream.formats.tokens.table import NULL

_IDS = "input_ids"
_MASKS = ("labels", "completion_mask", "assistant_masks", MASK)
_ATTENTION, _LENGTHS, _STARTS = "attention_mask", "seq_lengths", "seq_start_id"
_HARMLESS = ("token_type_ids", "special_tokens_mask")
_TEXTS = ("text", "content")  # They would double the work of a scan, and nobody filters by them.
_ABOUT_ROWS = re.compile(r"mask|label|target|loss|position|weight", re.IGNORECASE)


class Rows(NamedTuple):
    """A record batch."""

    values: list[NDArray[Any]]  # of each column, with the rows end to end
    documents: Documents
    edges: Integers  # of the rows in `values`


def choose_columns(
    schema: Any, field: str | None, mask_field: str | None, label: str
) -> tuple[list[Column], list[str]]:
    """The ids and their masks; and the names of other lists that look as if they mattered."""
    dtypes = {column.name: dtype for column in schema if (dtype := _list_dtype(column.type))}
    if len(set(schema.names)) < len(schema.names):
        raise DataError(f"{label} has two columns of one name. Save it again without one.")
    integers = [name for name, dtype in dtypes.items() if dtype[1] in "iu"]
    field = field or _ids_among(integers, schema, label)
    masks = [] if mask_field is None else [mask_field]
    if mask_field == MASK:
        masks = [name for name in _MASKS if name in dtypes and name != field]
    for name in (field, *masks):
        if name not in (integers if name == field else dtypes):
            raise DataError(
                f"{label} has no column {name!r} of lists of integers. "
                f"It has: {', '.join(map(repr, integers)) or 'none'}."
            )
    if MASK in masks and _STARTS in dtypes:
        raise DataError(
            f"{label} has rows packed for Megatron-Bridge, whose writers shift {MASK!r} in "
            "different ways. Add a column 'labels' with each token or -100, unshifted, and pass "
            "mask_field='labels'; or train on all tokens with mask_field=None."
        )
    columns = [Column(field, "ids", dtypes[field])]
    columns += [Column(n, "labels" if "label" in n.lower() else "mask", dtypes[n]) for n in masks]
    used = (field, *masks, _ATTENTION, *_HARMLESS)
    # A mask that is lists of lists cannot be used, which must not go unsaid.
    nested = [c.name for c in schema if c.name in _MASKS and c.type.num_fields]
    lists = dict.fromkeys([*dtypes, *nested])
    return columns, [name for name in lists if name not in used and _ABOUT_ROWS.search(name)]


def _ids_among(integers: list[str], schema: Any, label: str) -> str:
    names = schema.names
    if names == ["indices"]:
        raise DataError(
            f"{label} only selects rows of other files, as `filter` and `shuffle` of `datasets` "
            "do. Save that data set with save_to_disk, and give its folder."
        )
    if _IDS in names and _IDS not in integers:
        raise DataError(
            f"{label}: {_IDS!r} holds {schema.field(_IDS).type}, and should hold one list of "
            "integers in each row. Flatten or cast it, and save it again; or name another column "
            "with Source(..., field=...)."
        )
    others = (*_MASKS, _ATTENTION, _LENGTHS, _STARTS, "position_ids", *_HARMLESS)
    candidates = [_IDS] if _IDS in integers else [name for name in integers if name not in others]
    if len(candidates) > 1:
        raise DataError(
            f"{label} has several columns that could be the tokens: "
            f"{', '.join(map(repr, candidates))}. Choose one with "
            f"Source(..., field={candidates[0]!r})."
        )
    if not candidates:
        raise DataError(
            f"{label} has no column of token ids, only {', '.join(map(repr, names[:20]))}. "
            "To make shards from its text, run `tokenstream write`."
        )
    return candidates[0]


def names_to_read(schema: Any, columns: Sequence[Column], *, with_meta: bool) -> list[str]:
    names = [column.name for column in columns]
    for column in schema:
        shapes_rows = column.name in (_ATTENTION, _LENGTHS, _STARTS) and _list_dtype(column.type)
        is_meta = with_meta and column.name not in _TEXTS and _is_scalar(column.type)
        if (shapes_rows or is_meta) and column.name not in names:
            names.append(column.name)
    return names


class RowReader:
    """For the record batches of one file, in order, with the columns of `names_to_read`."""

    def __init__(
        self, columns: Sequence[Column], delimiter: Delimiter | None, label: str, first_row: int = 0
    ) -> None:
        self._columns = columns
        self._delimiter = delimiter
        self._label = label
        self._first_row = self._next_row = first_row

    def place(self, edges: Integers, position: int) -> str:
        """Names a position of the batch that was read last."""
        return self._row(int(edges.searchsorted(position, "right")) - 1)

    def read(self, batch: Any) -> Rows:
        self._first_row, self._next_row = self._next_row, self._next_row + len(batch)
        batch.validate(full=True)
        ids, edges, is_null = self._flat(batch, self._columns[0].name)
        values = [ids, *(self._beside(batch, c.name, edges) for c in self._columns[1:])]
        lows, highs = edges[:-1], np.where(is_null, edges[:-1], edges[1:])
        if self._has(batch, _ATTENTION):
            lows, highs = self._unpadded(self._beside(batch, _ATTENTION, edges), lows, highs)
        cuts = [self._stated_cuts(batch, name, edges) for name in (_LENGTHS, _STARTS)]
        if self._delimiter:
            cuts.append(self._delimiter.starts(ids))
        starts, lengths, rows = _divided(lows, highs, np.concatenate(cuts))
        lengths[is_null[rows]] = NULL
        meta = _meta(batch)
        if meta and len(rows) > len(batch):
            meta = [meta[row] for row in rows.tolist()]
        return Rows(values, Documents(starts, lengths, meta), edges)

    def _has(self, batch: Any, name: str) -> bool:
        is_other = name in batch.schema.names and name != self._columns[0].name
        return is_other and _list_dtype(batch.schema.field(name).type) is not None

    def _flat(self, batch: Any, name: str) -> tuple[NDArray[Any], Integers, NDArray[np.bool_]]:
        """A column's values, the edges of its rows in them, and which rows are null."""
        column = batch.column(name)
        if size := getattr(column.type, "list_size", 0):
            edges = (column.offset + np.arange(len(column) + 1)) * size
        else:
            edges = column.offsets.to_numpy().astype(np.int64)
        values = column.values.slice(edges[0], edges[-1] - edges[0])
        edges -= edges[0]
        is_null = np.zeros(len(column), bool)
        if column.null_count:
            is_null = column.is_null().to_numpy(zero_copy_only=False)
        if values.null_count:
            nulls = values.is_null().to_numpy(zero_copy_only=False).nonzero()[0]
            rows = edges.searchsorted(nulls, "right") - 1
            if len(rows := rows[~is_null[rows]]):
                raise self._bad(rows[0], f"{name!r} has a null among its values")
            values = values.fill_null(False if str(values.type) == "bool" else 0)
        return values.to_numpy(zero_copy_only=False), edges, is_null

    def _beside(self, batch: Any, name: str, edges: Integers) -> NDArray[Any]:
        values, own_edges, is_null = self._flat(batch, name)
        is_lacking = is_null & ~batch.column(self._columns[0].name).is_null().to_numpy(False)
        if (wrong := (own_edges != edges)[1:] | is_lacking).any():
            row = int(wrong.argmax())
            found = f"has {own_edges[row + 1] - own_edges[row]:,} values"
            raise self._bad(
                row,
                f"{name!r} {'is null' if is_null[row] else found}, and needs one value for each "
                f"of the row's {edges[row + 1] - edges[row]:,} tokens",
            )
        return values

    def _unpadded(
        self, attention: NDArray[Any], lows: Integers, highs: Integers
    ) -> tuple[Integers, Integers]:
        if not len(attention) or attention.min() == attention.max() == 1:
            return lows, highs
        real = np.append((attention == 1).nonzero()[0], len(attention))
        first, stop = real.searchsorted(lows), real.searchsorted(highs)
        has_any = stop > first
        new_lows = np.where(has_any, real[first], lows)
        new_highs = np.where(has_any, real[stop - 1] + 1, lows)
        others = attention.nonzero()[0]
        in_row = others.searchsorted(highs) - others.searchsorted(lows)
        if (wrong := (new_highs - new_lows != stop - first) | (in_row != stop - first)).any():
            cause = f"{_ATTENTION!r} is not one stretch of 1 with 0 for padding around it"
            raise self._bad(wrong.argmax(), cause)
        return new_lows, new_highs

    def _stated_cuts(self, batch: Any, name: str, edges: Integers) -> Integers:
        """Where packed rows say that their documents begin."""
        if not self._has(batch, name):
            return np.empty(0, np.int64)
        values, own_edges, _ = self._flat(batch, name)
        rows = np.repeat(np.arange(len(batch)), np.diff(own_edges))
        places = values.astype(np.int64)
        if name == _LENGTHS:
            sums = np.append(0, np.cumsum(places))
            places = sums[1:] - sums[own_edges[rows]]
        if (wrong := (values < 0) | (places > np.diff(edges)[rows])).any():
            raise self._bad(rows[wrong.argmax()], f"{name!r} does not fit the row's tokens")
        cuts: Integers = edges[rows] + places
        return cuts

    def _row(self, row: int) -> str:
        return f"{self._label}, row {self._first_row + row:,} (counted from 0)"

    def _bad(self, row: Any, cause: str) -> DataError:
        return DataError(f"{self._row(int(row))}: {cause}. Mend or remove it, and save it again.")


def compact(rows: Rows) -> Rows:
    """Without the padding between its documents."""
    starts, lengths, meta = rows.documents
    sizes = np.maximum(lengths, 0)
    if sizes.sum() == len(rows.values[0]):
        return rows
    new_starts = np.cumsum(sizes) - sizes
    kept = np.repeat(starts - new_starts, sizes) + np.arange(sizes.sum())
    values = [column[kept] for column in rows.values]
    return Rows(values, Documents(new_starts, lengths, meta), kept.searchsorted(rows.edges))


def unreadable(label: str, error: Exception) -> DataError:
    return restore(f"{label} is cut short or damaged, so pyarrow cannot read it ({error})")


def _divided(lows: Integers, highs: Integers, cuts: Integers) -> tuple[Integers, ...]:
    """The starts, lengths and rows of the documents, where rows are divided at `cuts`."""
    rows = np.arange(len(lows))
    if not len(cuts):
        return lows, highs - lows, rows
    cuts = np.unique(cuts)
    owners = np.maximum(lows.searchsorted(cuts, "right") - 1, 0)
    is_inside = (cuts > lows[owners]) & (cuts < highs[owners])
    starts, rows = np.append(lows, cuts[is_inside]), np.append(rows, owners[is_inside])
    order = np.lexsort((starts, rows))
    starts, rows = starts[order], rows[order]
    ends = highs[rows]
    goes_on = (rows[1:] == rows[:-1]).nonzero()[0]
    ends[goes_on] = starts[goes_on + 1]
    return starts, ends - starts, rows


def _meta(batch: Any) -> list[dict[str, Any]]:
    names = [column.name for column in batch.schema if _is_scalar(column.type)]
    rows: list[dict[str, Any]] = batch.select(names).to_pylist() if names else []
    return [
        {
            name: value
            for name, value in row.items()
            if value is not None and not (type(value) is str and len(value) > LONGEST_META_TEXT)
        }
        for row in rows
    ]


def _list_dtype(kind: Any) -> str | None:
    """NumPy's name for the numbers in a column of lists."""
    types = require("pyarrow", "text").types
    if not (types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)):
        return None
    values = kind.value_type
    if getattr(kind, "list_size", 1) == 0:
        return None
    if types.is_boolean(values):
        return "|b1"
    if types.is_integer(values) or types.is_floating(values):
        letter = "f" if types.is_floating(values) else "iu"[types.is_unsigned_integer(values)]
        return np.dtype(f"{letter}{values.bit_width // 8}").str
    return None


def _is_scalar(kind: Any) -> bool:
    types = require("pyarrow", "text").types
    kind = kind.value_type if types.is_dictionary(kind) else kind
    tests = (types.is_integer, types.is_float32, types.is_float64, types.is_boolean)
    return any(test(kind) for test in (*tests, types.is_string, types.is_large_string))
