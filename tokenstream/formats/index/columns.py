"""What must hold among a table's columns, so that readers can use one to index another."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenstream import kernels
from tokenstream.formats import limits
from tokenstream.formats.index.consistency import DTYPE, Inconsistent, need
from tokenstream.formats.samples.describe import ArrayKind

Columns = Mapping[str, NDArray[Any]]

_BLOCKS = ("block_offset", "block_size", "block_plain_size", "block_checksum", "block_samples")
_MEMBERS = ("member_extension", "member_offset", "member_size", "member_checksum", "member_arrays")
_ARRAYS = ("array_kind", "array_offset")
_SLICES = ("block_slices", "slice_size", "slice_checksum")
_ALL = ("header", "keys", "meta", *_BLOCKS, "sample_members", *_MEMBERS, *_ARRAYS, "array_shape")
_LARGEST = 1 << 48  # Nothing real comes near it, and int64 holds sums of such numbers.
_MOST_AXES = 64  # NumPy's own limit
_USUAL_HEADER_SIZE = 4096


class Header(NamedTuple):
    """What the columns refer to by number. Tables with the same header share one."""

    extensions: tuple[str, ...]
    kinds: tuple[ArrayKind, ...]
    kind_numbers: NDArray[np.int64]  # the kinds, as the kernels take them
    fields: dict[str, tuple[int, int]]  # each one's number, and its most axes


def parse_json(text: bytes, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Inconsistent(f"{name!r} is not JSON") from None


def read_header(text: bytes) -> tuple[object, Header | None]:
    """The table's version, and its header unless that is malformed."""
    return (_read_usual_header if len(text) <= _USUAL_HEADER_SIZE else _read_header)(text)


def _read_header(text: bytes) -> tuple[object, Header | None]:
    if type(header := parse_json(text, "header")) is not dict:
        return None, None
    version, extensions, listed = map(header.get, ("version", "extensions", "kinds"))
    if type(extensions) is not list or type(listed) is not list:
        return version, None
    if not set(map(type, extensions)) <= {str} or not all(map(_is_kind, listed)):
        return version, None
    kinds, rows = tuple(ArrayKind(*kind) for kind in listed), []
    fields: dict[str, tuple[int, int]] = {}
    for kind in kinds:
        number, axes = fields.get(kind.field, (len(fields), 1))
        fields[kind.field] = number, max(axes, kind.ndim)
        rows.append((number, kind.ndim, kind.numpy_dtype.itemsize if kind.storage == "raw" else 0))
    return version, Header(
        tuple(extensions), kinds, np.array(rows, np.int64).reshape(-1, 3), fields
    )


_read_usual_header = lru_cache(256)(_read_header)


def _is_kind(kind: Any) -> bool:
    return bool(
        type(kind) is list
        and list(map(type, kind)) == [str, str, int, str]
        and DTYPE.fullmatch(kind[1])
        and 1 <= kind[2] <= _MOST_AXES
        and kind[3] in ("raw", "binary", "json")
    )


def checked_totals(columns: Columns, header: Header, what: str) -> dict[str, tuple[int, int]]:
    """Each field's samples and values, once the columns are known to fit each other."""
    for name in _ALL:
        if (column := columns.get(name)) is None:
            raise Inconsistent(f"the column {name!r} is missing or malformed")
        if column.itemsize == 8 and not name.endswith("checksum"):
            need(column.max(initial=0) < _LARGEST, f"the column {name!r} has an impossible number")
    for names in (_BLOCKS, _MEMBERS):
        need(len({len(columns[name]) for name in names}) == 1, "its columns' lengths differ")
    need(len(columns["array_kind"]) or not header.kinds, "a kind of array is not used")
    try:
        totals, empty_rows = kernels.table.check_columns(
            columns, len(header.extensions), header.kind_numbers
        )
    except ValueError as fault:
        raise Inconsistent(fault) from None
    if empty_rows:
        limits.EMPTY_ROWS.check(int(empty_rows), f"{what}: a run's list of arrays with no values")
    return {
        name: (held, values) for name, (held, values) in zip(header.fields, totals, strict=False)
    }


def check_slices(columns: Columns, slice_size: int) -> None:
    if "block_slices" not in columns:
        return
    for name in _SLICES:
        need(name in columns, f"the column {name!r} is missing or malformed")
    counts, sizes = columns["block_slices"].tolist(), columns["slice_size"].tolist()
    need(
        len(counts) == len(columns["block_size"])
        and sum(counts) == len(sizes) == len(columns["slice_checksum"]),
        "'block_slices' does not add up",
    )
    first = 0
    for block, count in enumerate(counts):
        fits = count == -(-int(columns["block_plain_size"][block]) // slice_size)
        fits = fits and sum(sizes[first : first + count]) == columns["block_size"][block]
        need(not count or fits, "a block's slices do not add up to it")
        first += count
