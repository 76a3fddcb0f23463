"""Tar headers and npz files. They hold no time or owner, so equal input gives equal bytes."""

import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Three for each file of an npz: its name, its npy header, and its values.
Pieces = tuple[bytes | NDArray[Any], ...]

_RECORD = 512
_OWNER = b"0000644\0" + b"0000000\0" * 2
_MTIME = b"00000000000\0"
_TAIL = (b"0" + bytes(100) + b"ustar\x0000").ljust(_RECORD - 156, b"\0")
_FIXED_SUM = sum(_OWNER + _MTIME + b" " * 8 + _TAIL)
# Version 2.0, UTF-8 names, stored, and 1980-01-01, the first date that zip can hold.
_ZIP_FACTS = struct.pack("<5H", 20, 0x800, 0, 0, 0x21)


def narrowed(values: object, most_bits: int) -> NDArray[Any] | None:
    """A copy in C order, as the narrowest of uint8, uint16 and uint32 that holds the values.

    None unless they are a plain array, with an axis, of integers from 0 that fit in `most_bits`.
    """
    if type(values) is not np.ndarray or values.dtype.kind not in "iu" or not values.ndim:
        return None
    joined = int(np.bitwise_or.reduce(values, axis=None))
    if joined >> max(0, min(most_bits, 32)):
        return None
    return values.astype(np.min_scalar_type(joined), "C")


def tar_header(name: str, size: int) -> bytes:
    """The ustar header of a regular file."""
    if not name.isascii() or len(name) > 100 or not 0 <= size < 8**11:
        raise ValueError("the name or the size does not fit a ustar header")
    encoded, length = name.encode(), b"%011o\0" % size
    checksum = b"%06o\0 " % (_FIXED_SUM + sum(encoded + length))
    return b"".join((encoded.ljust(100, b"\0"), _OWNER, length, _MTIME, checksum, _TAIL))


def npz_size(pieces: Pieces) -> int:
    if len(pieces) % 3:
        raise ValueError("an npz needs three pieces for each file")
    sizes = list(map(_size, pieces))
    if max(sizes[::3], default=0) > 0xFFFF:
        raise ValueError("An array's name is too long for an npz. Shorten it.")
    count = len(pieces) // 3
    size = 22 + 76 * count + sum(sizes) + sum(sizes[::3])
    if size >= 0xFFFFFFFF or count > 0xFFFF:
        raise ValueError("One npz holds less than 4 GiB, in 65,535 arrays. Split the sample.")
    return size


def npz(pieces: Pieces) -> bytes:
    """An uncompressed zip."""
    npz_size(pieces)
    data = [piece if isinstance(piece, bytes) else piece.tobytes() for piece in pieces]
    body, directory, at = [], [], 0
    for name, header, values in zip(data[::3], data[1::3], data[2::3], strict=True):
        size, crc = len(header) + len(values), zlib.crc32(values, zlib.crc32(header))
        facts = _ZIP_FACTS + struct.pack("<3I2H", crc, size, size, len(name), 0)
        body += [b"PK\3\4", facts, name, header, values]
        directory += [b"PK\1\2\x14\0", facts, struct.pack("<10xI", at), name]
        at += 30 + len(name) + size
    count, directory_size = len(pieces) // 3, sum(map(len, directory))
    end = struct.pack("<4s4x2H2I2x", b"PK\5\6", count, count, directory_size, at)
    return b"".join([*body, *directory, end])


def npz_members(
    heads: tuple[str | bytes, ...], files: tuple[Pieces, ...]
) -> tuple[bytes, dict[str, NDArray[np.int64]], int]:
    """A tar member for each npz of `files`; a table's columns of them; and their arrays' bytes.

    A head is a name for `tar_header`, or else a finished header. Values that are bytes are
    stored, but the table does not list them.
    """
    if len(heads) != len(files):
        raise ValueError("the arrays' lengths do not match")
    names = "member_offset", "member_size", "member_arrays", "array_offset", "array_shape"
    columns: dict[str, list[int]] = {name: [] for name in names}
    chunks, end, payload = [], 0, 0
    for head, pieces in zip(heads, files, strict=True):
        data = npz(pieces)
        head = tar_header(head, len(data)) if isinstance(head, str) else head
        chunks += [head, data, bytes(-len(data) % _RECORD)]
        columns["member_offset"].append(end + _size(head))
        columns["member_size"].append(len(data))
        columns["member_arrays"].append(0)
        end += sum(map(_size, chunks[-3:]))
        at = 0
        for number, piece in enumerate(pieces):
            if number % 3 == 2 and not isinstance(piece, bytes):
                columns["member_arrays"][-1] += 1
                columns["array_offset"].append(at)
                columns["array_shape"] += piece.shape
                payload += piece.nbytes
            at += _size(piece) + (0 if number % 3 else 30)
    arrays = {name: np.array(column, np.int64) for name, column in columns.items()}
    return b"".join(chunks), arrays, payload


def _size(piece: bytes | NDArray[Any]) -> int:
    if isinstance(piece, bytes):
        return len(piece)
    is_numbers = isinstance(piece, np.ndarray) and piece.dtype.kind in "biufc"
    if not is_numbers or not piece.flags.c_contiguous:
        raise TypeError("a piece must be bytes, or an array of numbers in C order")
    return piece.nbytes
