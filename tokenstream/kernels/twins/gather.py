"""Copying pieces of documents from a block's bytes to their places in a buffer.

A *move* is a row of (piece, document, start, length, target): positions `start` to `start + length`
of the document, counting any BOS and EOS, go to `target` in the buffer.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

SIGNED = 16
NO_ID = -1  # in place of a BOS or an EOS

_WIDTHS = (1, 2, 4, 8)
_LARGEST = 1 << 48  # Sums and products of a few such numbers are checked without overflow.
_MOST_CODEBOOKS = 1 << 24


class Stored(NamedTuple):
    """Where one field's values lie. Each is a column, by document."""

    size: NDArray[Any]  # in positions of the buffer
    offset: NDArray[Any]  # of the first value, in bytes
    # The bytes in a value, plus SIGNED if it has a sign. With 0, the values are not copied.
    type: NDArray[Any]
    codebooks: NDArray[Any]
    line: NDArray[Any]  # values from the start of one codebook to that of the next


def group_by_block(
    document: Integers, start: Integers, length: Integers, block_firsts: Integers
) -> tuple[Integers, Integers, Integers]:
    """`block_firsts` has each block's first document, and then their number.

    Returns the edges of the pieces in the buffer; the moves of those that are no padding, block
    after block; and the first move of each block, and then their number.
    """
    if not len(document) == len(start) == len(length) or not len(block_firsts):
        raise ValueError("the arrays' lengths do not match")
    real = np.flatnonzero(document >= 0)
    block = block_firsts.searchsorted(document[real], "right") - 1
    is_outside = (block < 0) | (block >= len(block_firsts) - 1)
    edges = np.append(0, np.cumsum(length))
    if is_outside.any() or ((length < 0) | (length >= _LARGEST) | (edges[1:] >= _LARGEST)).any():
        raise ValueError("a piece lies outside the blocks")
    piece = real[np.argsort(block, kind="stable")]
    moves = np.stack([piece, document[piece], start[piece], length[piece], edges[piece]], axis=1)
    counts = np.bincount(block, minlength=len(block_firsts) - 1)
    return edges, moves, np.append(0, np.cumsum(counts))


def copy_ids(
    out: NDArray[Any],
    data: bytes | memoryview,
    moves: Integers,
    first_document: int,
    stored: Stored,
    offsets: Integers,
    bos_id: int,
    eos_id: int,
) -> tuple[int, int, int, int]:
    """Codebooks are interleaved, or stacked if `out` has two axes. `offsets` has one for each.

    Returns a document with an id below 0 or of 2**63 or more, or else -1. Then the number of whole
    documents that were copied; and how many of them held the BOS already, and the EOS.
    """
    bad, whole, with_bos, with_eos = -1, 0, 0, 0
    has_bos, has_eos = bos_id != NO_ID, eos_id != NO_ID
    for move in _checked(moves, first_document, stored, len(out), has_bos, has_eos):
        if move.has_bos:
            out[move.target - 1] = np.int64(bos_id).astype(out.dtype)
        if move.has_eos:
            out[move.end] = np.int64(eos_id).astype(out.dtype)
        if not move.type or move.low == move.high:
            continue
        if move.codebooks > len(offsets):
            raise ValueError("a codebook has no offset")
        for codebook, values, places in _lines(out, data, move):
            is_bad = (move.type > SIGNED or move.type == 8) and values.astype(np.int64).min() < 0
            if offsets[codebook]:
                values = values.astype(np.int64) + offsets[codebook]
            places[...] = values
            if bad < 0 and (is_bad or (out.itemsize == 8 and values.astype(np.int64).min() < 0)):
                bad = move.document
        if move.high - move.low == move.size and (move.has_bos, move.has_eos) == (has_bos, has_eos):
            own = out[move.target : move.end].reshape(-1)
            whole += 1
            with_bos += has_bos and own.item(0) == bos_id
            with_eos += has_eos and own.item(-1) == eos_id
    return bad, whole, with_bos, with_eos


def copy_mask(
    out: NDArray[np.uint8],
    data: bytes | memoryview,
    moves: Integers,
    first_document: int,
    stored: Stored,
    has_bos: bool,
    has_eos: bool,
) -> None:
    """Any value but 0 becomes 1. An EOS gets the value of the position before it."""
    for move in _checked(moves, first_document, stored, len(out), has_bos, has_eos):
        if move.type and move.low < move.high:
            for _, values, places in _lines(out, data, move):
                places[...] = values != 0
            if move.has_eos:
                out[move.end] = out[move.end - 1]


def copy_bytes(
    out: NDArray[np.uint8],
    data: bytes | memoryview,
    moves: Integers,
    first_document: int,
    stored: Stored,
    has_bos: bool,
    has_eos: bool,
) -> None:
    """`out` has a row of bytes for each position, as the documents do."""
    for move in _checked(moves, first_document, stored, len(out), has_bos, has_eos):
        if move.type and move.low < move.high and out.size:
            places = out[move.target : move.end].reshape(-1)
            start = move.offset + move.low * (out.size // len(out))
            places[...] = _values(data, "u1", start, len(places))


class _Move(NamedTuple):
    """Stored positions `low` to `high` of the document go to `target`, and end at `end`."""

    document: int
    low: int
    high: int
    target: int
    end: int
    has_bos: bool
    has_eos: bool
    size: int
    offset: int
    type: int
    codebooks: int
    line: int


def _checked(
    moves: Integers, first_document: int, stored: Stored, room: int, has_bos: bool, has_eos: bool
) -> Iterator[_Move]:
    documents = moves[:, 1] - first_document
    if len(set(map(len, stored))) > 1 or ((documents < 0) | (documents >= len(stored[0]))).any():
        raise ValueError("a move names no document")
    columns = (column[documents].astype(np.int64).tolist() for column in stored)
    for document, (*_, start, length, target), *own in zip(
        documents.tolist(), moves.tolist(), *columns, strict=True
    ):
        size, offset, type_code, codebooks, line = own
        is_sound = (
            0 <= size < _LARGEST
            and abs(offset) < _LARGEST
            and 0 <= line < _LARGEST
            and 0 <= codebooks < _MOST_CODEBOOKS
            and (not type_code or type_code in _WIDTHS or type_code - SIGNED in _WIDTHS)
            and start >= 0
            and 0 < length <= size + has_bos + has_eos - start
            and 0 <= target <= room - length
        )
        if not is_sound:
            raise ValueError("a move lies outside its document or its buffer")
        takes_bos = has_bos and start == 0
        takes_eos = has_eos and start + length == size + has_bos + 1
        low, count = start + takes_bos - has_bos, length - takes_bos - takes_eos
        target += takes_bos
        yield _Move(document, low, low + count, target, target + count, takes_bos, takes_eos, *own)


def _lines(
    out: NDArray[Any], data: bytes | memoryview, move: _Move
) -> Iterator[tuple[int, NDArray[Any], NDArray[Any]]]:
    """For each codebook, its values in the move and their places."""
    count, width = move.codebooks, move.type % SIGNED
    if not count or (out.ndim > 1 and out.shape[1] != count):
        raise ValueError("the codebooks do not fit the buffer")
    places, dtype = out[move.target : move.end].reshape(-1), f"{'ui'[move.type > SIGNED]}{width}"
    for place in range(min(count, len(places))):
        frame, codebook = (move.low, place) if out.ndim > 1 else divmod(move.low + place, count)
        start = move.offset + (codebook * move.line + frame) * width
        yield codebook, _values(data, dtype, start, len(places[place::count])), places[place::count]


def _values(data: bytes | memoryview, dtype: str, start: int, count: int) -> NDArray[Any]:
    if not 0 <= start <= len(data) - count * int(dtype[1]):
        raise ValueError("an array lies outside its block")
    return np.frombuffer(data, dtype, count, start)
