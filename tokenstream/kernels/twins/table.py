"""A run's table: its columns from their bytes, and what must hold among them.

Blocks have samples, which have members, which have arrays, which have axes. `kinds` has a row for
each kind of array: its field's number, its number of axes, and the bytes that a value must have
room for in the member. A sample's second array of one field is hidden by its first.
"""

import struct
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Columns = Mapping[str, NDArray[Any]]
Integers = NDArray[np.int64]

_END = struct.Struct("<4s6xH2I2x")
_CENTRAL = struct.Struct("<4s6xH4x3I3H8xI")
_LOCAL = struct.Struct("<26x2H")
_HEADER_SIZE = 128
_BLOCKS = ("block_samples", "block_plain_size")
_MEMBERS = ("member_size", "member_extension", "member_offset", "member_arrays")
_ARRAYS = ("array_kind", "array_offset")
_WALKED = (*_BLOCKS, "sample_members", *_MEMBERS, *_ARRAYS, "array_shape")


def read_columns(data: bytes) -> dict[str, NDArray[Any]]:
    """Read-only copies of a stored npz's arrays of unsigned numbers with one axis.

    Every entry is checked against its CRC.
    """
    if (end := len(data) - _END.size) < 0 or data[end : end + 4] != b"PK\5\6":
        raise ValueError("it has no directory")
    _, count, directory_size, directory = _END.unpack_from(data, end)
    place, room, columns = directory, len(data), {}
    for _ in range(count):
        if place + _CENTRAL.size > end or data[place : place + 4] != b"PK\1\2":
            raise ValueError("its directory has the wrong size")
        _, method, crc, stored_size, size, *sizes, local = _CENTRAL.unpack_from(data, place)
        name = data[place + _CENTRAL.size : place + _CENTRAL.size + sizes[0]]
        place, room, start = place + _CENTRAL.size + sum(sizes), room - size, local + _LOCAL.size
        name_size, extra_size = _LOCAL.unpack_from(data, local) if start <= end else (-1, 0)
        is_same = name_size == sizes[0] and data[start : start + name_size] == name
        start += name_size + extra_size
        if not is_same or start + size > end or room < 0 or method or stored_size != size:
            raise ValueError("its directory does not match its entries")
        if zlib.crc32(npy := data[start : start + size]) != crc:
            raise ValueError("an array fails its CRC")
        if dtype := _column_type(npy):
            values = np.frombuffer(npy[_HEADER_SIZE:], dtype)
            columns[name.decode("latin-1").removesuffix(".npy")] = values
    if not place == end == directory + directory_size:
        raise ValueError("its directory has the wrong size")
    return columns


def check_columns(
    columns: Columns, extensions: int, kinds: Integers
) -> tuple[list[list[int]], float]:
    """Raise unless one column can be used to index another, and all lies where it has room.

    Gives each field's samples and values, and then the rows of all arrays that have no values.
    """
    _check_members(columns, extensions)
    sizes, first_axes = _checked_sizes(columns, kinds)
    rows, _, _ = _visible_arrays(columns, kinds)
    field = kinds[columns["array_kind"][rows].astype(np.int64), 0]
    totals = [np.bincount(field, weights, len(kinds)) for weights in (None, sizes[rows])]
    if (totals[1] >= 1 << 53).any():
        raise ValueError("a field has an impossible number of values")
    empty_rows = sum(first_axes[sizes == 0].tolist(), 0.0)
    return np.stack(totals, axis=1).astype(np.int64).tolist(), empty_rows


def find_arrays(
    columns: Columns, extensions: int, kinds: Integers, field: int, count: int, axes: int
) -> tuple[Integers, ...]:
    """The sample, member, kind, offset in the block and shape of a field's `count` arrays.

    Shapes are padded on the left with 1, to `axes` axes.
    """
    check_columns(columns, extensions, kinds)
    kind = columns["array_kind"].astype(np.int64)
    rows, sample, member = _visible_arrays(columns, kinds)
    is_own = kinds[kind[rows], 0] == field
    rows, sample, member = rows[is_own], sample[is_own], member[is_own]
    ends, ndim = np.cumsum(kinds[kind, 1])[rows], kinds[kind[rows], 1]
    if len(rows) != count or ndim.max(initial=0) > axes:
        raise ValueError("the field has other arrays")
    shape = np.ones((count, axes), np.int64)
    for back in range(1, axes + 1):
        shape[ndim >= back, -back] = columns["array_shape"][ends[ndim >= back] - back]
    offset = columns["member_offset"][member].astype(np.int64)
    return (
        sample,
        member,
        kind[rows],
        offset + columns["array_offset"][rows].astype(np.int64),
        shape,
    )


def _column_type(npy: bytes) -> str | None:
    for width, dtype in {1: "|u1", 2: "<u2", 4: "<u4", 8: "<u8"}.items():
        length, rest = divmod(len(npy) - _HEADER_SIZE, width)
        text = f"{{'descr': '{dtype}', 'fortran_order': False, 'shape': ({length},), }}"
        if not rest and npy.startswith(b"\x93NUMPY\1\0v\0" + f"{text:117}\n".encode()):
            return dtype
    return None


def _check_members(columns: Columns, extensions: int) -> None:
    for names in (_BLOCKS, _MEMBERS, _ARRAYS):
        if len({len(columns[name]) for name in names}) > 1 or not len(columns["block_samples"]):
            raise ValueError("its columns' lengths differ")
    if any(int(columns[name].max(initial=0)) >> 48 for name in _WALKED):
        raise ValueError("a column has an impossible number")
    block = _owners(columns["block_samples"], 1, len(columns["sample_members"]))
    sample = _owners(columns["sample_members"], 1, len(columns["member_size"]))
    if int(columns["member_extension"].max()) >= extensions:
        raise ValueError("a member has an unknown extension")
    ends = columns["member_offset"].astype(float) + columns["member_size"]
    if (ends > columns["block_plain_size"][block[sample]]).any():
        raise ValueError("a member lies outside its block")


def _checked_sizes(columns: Columns, kinds: Integers) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each array's number of values, and the size of its first axis."""
    _, ndims, widths = kinds.T
    if ((kinds < 0) | (kinds > [len(kinds) - 1, 64, 64])).any() or not ndims.all():
        raise ValueError("a kind of array is malformed")
    member = _owners(columns["member_arrays"], 0, len(columns["array_kind"]))
    if (columns["array_kind"] >= len(kinds)).any():
        raise ValueError("an array is of an unknown kind")
    kind, axes = columns["array_kind"].astype(np.int64), columns["array_shape"].astype(float)
    starts = np.flatnonzero(np.diff(_owners(ndims[kind], 1, len(axes)), prepend=-1))
    with np.errstate(over="ignore"):
        if (np.multiply.reduceat(np.maximum(axes, 1), starts) >= 1 << 48).any():
            raise ValueError("an array has an impossible shape")
    sizes = np.multiply.reduceat(axes, starts)
    if (sizes * widths[kind] + columns["array_offset"] > columns["member_size"][member]).any():
        raise ValueError("an array lies outside its member")
    return sizes, axes[starts]


def _visible_arrays(columns: Columns, kinds: Integers) -> tuple[Integers, Integers, Integers]:
    """The number, sample and member of each array that no other hides."""
    member = _owners(columns["member_arrays"], 0, len(columns["array_kind"]))
    sample = _owners(columns["sample_members"], 1, len(columns["member_size"]))[member]
    pairs = sample * len(kinds) + kinds[columns["array_kind"].astype(np.int64), 0]
    rows = np.sort(np.unique(pairs, return_index=True)[1])
    return rows, sample[rows], member[rows]


def _owners(counts: NDArray[Any], least: int, parts: int) -> Integers:
    """The owner of each of `parts` parts, where each owner has `counts` of them."""
    if counts.sum(dtype=float) != parts or (counts < least).any():
        raise ValueError("its counts do not add up")
    return np.repeat(np.arange(len(counts)), counts.astype(np.int64))
