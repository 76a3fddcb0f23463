"""Tar headers and npz files. They hold no time or owner, so equal input gives equal bytes."""

import struct
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Integers = NDArray[np.int64]

_RECORD = 512
_OWNER = b"0000644\0" + b"0000000\0" * 2
_MTIME = b"00000000000\0"
_TAIL = (b"0" + bytes(100) + b"ustar\x0000").ljust(_RECORD - 156, b"\0")
_FIXED_SUM = sum(_OWNER + _MTIME + b" " * 8 + _TAIL)
# Version 2.0, UTF-8 names, stored, and 1980-01-01, the first date that zip can hold.
_ZIP_FACTS = struct.pack("<5H", 20, 0x800, 0, 0, 0x21)


def narrowed(values: object, most_bits: int) -> Array | None:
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


def archive(names: Sequence[bytes], contents: Sequence[bytes]) -> bytes:
    """An uncompressed zip."""
    if len(names) != len(contents):
        raise ValueError("the arrays' lengths do not match")
    _zip_size(names, list(map(len, contents)))
    body, directory, at = [], [], 0
    for name, content in zip(names, contents, strict=True):
        size = len(content)
        facts = _ZIP_FACTS + struct.pack("<3I2H", zlib.crc32(content), size, size, len(name), 0)
        body += [b"PK\3\4", facts, name, content]
        directory += [b"PK\1\2\x14\0", facts, struct.pack("<10xI", at), name]
        at += 30 + len(name) + size
    count, directory_size = len(names), sum(map(len, directory))
    end = struct.pack("<4s4x2H2I2x", b"PK\5\6", count, count, directory_size, at)
    return b"".join([*body, *directory, end])


def document_size(tokens: Array, mask: Array | None, meta: bytes | None) -> int:
    """The size of the npz that holds `tokens` and, where given, `loss_mask` and `_meta`."""
    names, headers, arrays = _files(tokens, mask, meta)
    return _zip_size(names, [len(h) + a.nbytes for h, a in zip(headers, arrays, strict=True)])


def documents(
    items: tuple[tuple[Any, ...], ...],
) -> tuple[bytes, Integers, Integers, Integers, int]:
    """A tar member for each item that starts with a head and the arguments of `document_size`.

    A head is a name for `tar_header`, or else a finished header. After the bytes comes what a
    table holds of them, in which `_meta` is no array:

    - for each member: its offset, its size and its number of arrays;
    - for each array: its offset in the member, and `axes << 8 | itemsize << 4 | is_mask`;
    - all the arrays' shapes, end to end;
    - the bytes of all their values.
    """
    chunks: list[bytes] = []
    members: list[int] = []
    listed: list[int] = []
    shapes: list[int] = []
    end = payload = 0
    for item in items:
        if not isinstance(item, tuple) or len(item) < 4:
            raise TypeError("a document must be a tuple of its head, tokens, mask and meta")
        head, tokens, mask, meta = item[:4]
        names, headers, arrays = _files(tokens, mask, meta)
        data = archive(names, [h + a.tobytes() for h, a in zip(headers, arrays, strict=True)])
        head = tar_header(head, len(data)) if isinstance(head, str) else head
        chunks += head, data, bytes(-len(data) % _RECORD)
        count, at = 1 + (mask is not None), 0
        members += end + len(head), len(data), count
        end += len(head) + len(data) + len(chunks[-1])
        for is_mask, array in enumerate(arrays[:count]):
            at += 30 + len(names[is_mask]) + len(headers[is_mask])
            listed += at, array.ndim << 8 | array.itemsize << 4 | is_mask
            shapes += array.shape
            at, payload = at + array.nbytes, payload + array.nbytes
    return (
        b"".join(chunks),
        np.array(members, np.int64).reshape(-1, 3),
        np.array(listed, np.int64).reshape(-1, 2),
        np.array(shapes, np.int64),
        payload,
    )


def _files(
    tokens: Array, mask: Array | None, meta: bytes | None
) -> tuple[list[bytes], list[bytes], list[Array]]:
    names, arrays = [b"tokens.npy"], [tokens]
    if mask is not None:
        names.append(b"loss_mask.npy")
        arrays.append(mask)
    if meta is not None:
        names.append(b"_meta.npy")
        arrays.append(np.frombuffer(meta, np.uint8))
    for array in arrays:
        is_unsigned = isinstance(array, np.ndarray) and array.dtype.kind == "u" and array.ndim
        if not (is_unsigned and array.dtype.isnative and array.flags.c_contiguous):
            raise TypeError("a contiguous array of unsigned integers is needed")
    return names, [_npy_header(array.dtype, array.shape) for array in arrays], arrays


@lru_cache(maxsize=8192)
def _npy_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    text = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': {shape}, }}"
    padded = (text + " " * (-(len(text) + 11) % 64) + "\n").encode()
    return b"\x93NUMPY\1\0" + len(padded).to_bytes(2, "little") + padded


def _zip_size(names: Sequence[bytes], sizes: Sequence[int]) -> int:
    size = 22
    for name, content_size in zip(names, sizes, strict=True):
        size += 76 + 2 * len(name) + content_size
        if size >= 0xFFFFFFFF:
            raise ValueError("One npz holds less than 4 GiB. Split the sample.")
        if len(names) > 0xFFFF or len(name) > 0xFFFF:
            raise ValueError("An npz holds at most 65,535 arrays, with names of as many bytes.")
    return size
