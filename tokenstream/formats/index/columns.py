"""What must hold among a table's columns, so that readers can use one to index another."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenstream.formats import limits
from tokenstream.formats.index.consistency import DTYPE, need
from tokenstream.formats.samples.describe import ArrayKind

Columns = Mapping[str, NDArray[Any]]

_BLOCKS = ("block_offset", "block_size", "block_plain_size", "block_checksum", "block_samples")
_MEMBERS = ("member_extension", "member_offset", "member_size", "member_checksum", "member_arrays")
_ARRAYS = ("array_kind", "array_offset")
_SLICES = ("block_slices", "slice_size", "slice_checksum")
_ALL = ("header", "keys", "meta", *_BLOCKS, "sample_members", *_MEMBERS, *_ARRAYS, "array_shape")
_LARGEST = 1 << 48  # Nothing real comes near it, and int64 holds sums of such numbers.
_MOST_AXES = 64  # NumPy's own limit


def read_header(header: Any) -> tuple[list[str], list[ArrayKind]]:
    """The extensions and the kinds of array that the columns refer to by number."""
    extensions, kinds = header.get("extensions"), header.get("kinds")
    need(type(extensions) is list and type(kinds) is list, "its header is malformed")
    need(set(map(type, extensions)) <= {str}, "an extension is not text")
    for kind in kinds:
        need(
            type(kind) is list
            and list(map(type, kind)) == [str, str, int, str]
            and DTYPE.fullmatch(kind[1])
            and 1 <= kind[2] <= _MOST_AXES
            and kind[3] in ("raw", "binary", "json"),
            "a kind of array is malformed",
        )
    return extensions, [ArrayKind(*kind) for kind in kinds]


def check_members(columns: Columns, extensions: int) -> None:
    for name in _ALL:
        column = columns.get(name)
        if column is None or column.ndim != 1 or column.dtype.kind != "u":
            need(False, f"the column {name!r} is missing or malformed")
        elif column.itemsize == 8 and not name.endswith("checksum"):
            need(column.max(initial=0) < _LARGEST, f"the column {name!r} has an impossible number")
    blocks = len(columns["block_samples"])
    need(all(len(columns[name]) == blocks for name in _BLOCKS), "its blocks' columns differ")
    first_samples = _first_parts(columns, "block_samples", ("sample_members",))
    first_members = _first_parts(columns, "sample_members", _MEMBERS)
    need(columns["member_extension"].max() < extensions, "a member has an unknown extension")
    ends = np.add(columns["member_offset"], columns["member_size"], dtype=np.uint64)
    last_ends = np.maximum.reduceat(ends, first_members[first_samples])
    need((last_ends <= columns["block_plain_size"]).all(), "a member lies outside its block")


def check_slices(columns: Columns, slice_size: int) -> None:
    if "block_slices" not in columns:
        return
    for name in _SLICES:
        column = columns.get(name)
        is_sound = column is not None and column.ndim == 1 and column.dtype.kind == "u"
        need(is_sound, f"the column {name!r} is missing or malformed")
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


def checked_array_sizes(columns: Columns, kinds: Sequence[ArrayKind], what: str) -> NDArray[Any]:
    """The number of values in each array, once each is known to fit its member."""
    kind, axes, counts = columns["array_kind"], columns["array_shape"], columns["member_arrays"]
    need(
        counts.sum(dtype=float) == len(kind) == len(columns["array_offset"]),
        "'member_arrays' does not add up",
    )
    if not len(kind):
        need(not kinds, "a kind of array is not used")
        return np.zeros(0)
    need(kind.max() < len(kinds), "an array is of an unknown kind")
    if all(each.ndim == 1 for each in kinds):
        need(len(axes) == len(kind), "the arrays' shapes do not add up")
        sizes = axes.astype(float)
    else:
        sizes = _products(axes, np.array([each.ndim for each in kinds]).take(kind), what)
    widths = [each.numpy_dtype.itemsize if each.storage == "raw" else 0 for each in kinds]
    ends = sizes * np.array(widths, float).take(kind) + columns["array_offset"]
    room = columns["member_size"].repeat(counts.astype(np.intp))
    need((ends <= room).all(), "an array lies outside its member")
    return sizes


def _first_parts(columns: Columns, name: str, parts: Sequence[str]) -> NDArray[np.int64]:
    """Where each owner's parts begin. The column `name` counts them, and none is without."""
    counts, length = columns[name].astype(np.int64), len(columns[parts[0]])
    ends = counts.cumsum()
    need(
        len(counts)
        and counts.all()
        and ends[-1] == length >= counts.max()
        and all(len(columns[part]) == length for part in parts),
        f"{name!r} does not add up",
    )
    starts: NDArray[np.int64] = ends - counts
    return starts


def _products(axes: NDArray[Any], ndim: NDArray[Any], what: str) -> NDArray[Any]:
    ends = ndim.cumsum()
    need(ends[-1] == len(axes), "the arrays' shapes do not add up")
    starts = ends - ndim
    with np.errstate(over="ignore"):
        extents = np.multiply.reduceat(np.maximum(axes, 1), starts, dtype=float)
    need(extents.max() < _LARGEST, "an array has an impossible shape")
    sizes: NDArray[Any] = np.multiply.reduceat(axes, starts, dtype=float)
    if not sizes.all():
        rows = axes[starts[sizes == 0]].sum(dtype=float)
        limits.EMPTY_ROWS.check(int(rows), f"{what}: a run's list of arrays with no values")
    return sizes
