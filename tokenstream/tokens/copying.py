"""The hot path: copying one field's values from decompressed blocks to their places in a buffer."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenstream.catalog.runs import FetchedRun
from tokenstream.errors import DamagedError, DataError
from tokenstream.formats.index.table import Arrays, Integers
from tokenstream.formats.samples.describe import load_field
from tokenstream.tokens.documents import WHOLE, Documents, shape_of, take
from tokenstream.tokens.spec import TokenSpec

Role = Literal["tokens", "mask", "extra"]


class Moves(NamedTuple):
    """Values `start` to `stop` of each document go to `target` in the buffer. In stored order."""

    document: Integers
    start: Integers
    stop: Integers
    target: Integers


class Copier:
    def __init__(
        self,
        out: NDArray[Any],
        field: str,
        role: Role,
        run: FetchedRun,
        documents: Documents,
        moves: Moves,
        spec: TokenSpec,
    ) -> None:
        self._out, self._field, self._role, self._run = out, field, role, run
        self._documents, self._spec = documents, spec
        self._bytes = out.reshape(-1).view(np.uint8).data
        self._decoded: tuple[int, NDArray[Any]] = (-1, out)
        self._arrays = take(documents.arrays, moves.document)
        if role != "tokens":
            self._arrays, moves = self._beside_tokens(self._arrays, moves)
        table = run.table

        # A value that is stored as the buffer holds it is copied as bytes, without NumPy.
        alike = (out.dtype, np.dtype(bool)) if role == "mask" else (out.dtype,)
        raw = np.array([k.storage == "raw" and k.numpy_dtype in alike for k in table.kinds], bool)
        direct = raw[self._arrays.kind] & (documents.item[moves.document] == WHOLE)
        direct &= spec.codebooks is None or role == "extra"
        width, block = out.strides[0], table.sample_block[self._arrays.sample]
        source, target = self._arrays.offset + moves.start * width, moves.target * width
        size = (moves.stop - moves.start) * width
        self._direct = [c[direct].tolist() for c in (source, source + size, target, target + size)]
        others = np.flatnonzero(~direct)
        self._others: list[list[int]] = np.stack([others, *(c[others] for c in moves)], 1).tolist()
        blocks = np.arange(len(table.block_size) + 1)
        self._first_direct: list[int] = np.searchsorted(block[direct], blocks).tolist()
        self._first_other: list[int] = np.searchsorted(block[~direct], blocks).tolist()

    def copy(self, block: int, data: memoryview) -> None:
        first, last = self._first_direct[block : block + 2]
        out, columns = self._bytes, (column[first:last] for column in self._direct)
        for start, stop, target_start, target_stop in zip(*columns, strict=True):
            out[target_start:target_stop] = data[start:stop]
        first, last = self._first_other[block : block + 2]
        for row, document, start, stop, target in self._others[first:last]:
            values = self._values(self._load(row, data), document, start, stop)
            self._out[target : target + stop - start] = values

    def ranges(self, block: int) -> list[tuple[int, int]] | None:
        """The block's bytes that `copy` reads. None where a member has to be decoded whole."""
        first, last = self._first_direct[block : block + 2]
        ranges = list(zip(self._direct[0][first:last], self._direct[1][first:last], strict=True))
        first, last = self._first_other[block : block + 2]
        for row, document, start, stop, _ in self._others[first:last]:
            kind = self._run.table.kinds[self._arrays.kind[row]]
            if kind.storage != "raw":
                return None
            shape, offset = shape_of(self._run.table, self._arrays, row), self._arrays.offset[row]
            width, lines = kind.numpy_dtype.itemsize, math.prod(shape[:-1])
            if self._role == "extra":
                width, lines = width * math.prod(shape[1:]), 1
            else:
                start, stop = self._frames(document, start, stop)
            for line in range(lines):
                at = int(offset) + line * shape[-1] * width
                ranges.append((at + start * width, at + stop * width))
        return ranges

    def _load(self, row: int, data: memoryview) -> NDArray[Any]:
        table, arrays = self._run.table, self._arrays
        kind, member = table.kinds[arrays.kind[row]], int(arrays.member[row])
        if kind.storage == "raw":
            shape = shape_of(table, arrays, row)
            return np.ndarray(shape, kind.numpy_dtype, data, arrays.offset[row])
        if self._decoded[0] != member:
            array = load_member_field(self._run, self._field, member, data)
            if array.shape != shape_of(table, arrays, row):
                raise _not_as_indexed(self._run, self._field, member)
            self._decoded = member, array
        return self._decoded[1]

    def _frames(self, document: int, start: int, stop: int) -> tuple[int, int]:
        """The stretch of the time axis that holds these values."""
        interleaves = self._spec.codebooks == "interleave"
        count = max(1, int(self._documents.codebooks[document])) if interleaves else 1
        return start // count, -(-stop // count)

    def _values(self, array: NDArray[Any], document: int, start: int, stop: int) -> NDArray[Any]:
        """Values `start` to `stop` of the document, along the first axis."""
        documents, spec = self._documents, self._spec
        if self._role == "extra":
            return array[start:stop]
        if self._role == "mask":
            shape = shape_of(self._run.table, documents.arrays, document)
            array = np.broadcast_to(array, shape)
        if (item := documents.item[document]) != WHOLE:
            array = array[item]
        first, last = self._frames(document, start, stop)
        array = array[..., first:last] != 0 if self._role == "mask" else array[..., first:last]
        if spec.codebooks is None:
            return array.reshape(-1)
        count, offsets = documents.codebooks[document], spec.codebook_offsets
        frames = array.reshape(count, array.shape[-1]).T
        if self._role == "tokens":
            frames = frames.astype(np.int64)
            if frames.min(initial=0) < 0:  # An offset would hide it from the buffer's own check.
                raise bad_id(self._run, self._field, int(documents.arrays.sample[document]))
            frames += np.arange(count) * offsets if isinstance(offsets, int) else np.array(offsets)
        if spec.codebooks == "stack":
            return frames
        return frames.reshape(-1)[start - first * count : stop - first * count]

    def _beside_tokens(self, tokens: Arrays, moves: Moves) -> tuple[Arrays, Moves]:
        """This field's array for each move, once it is known to line up with the tokens."""
        table = self._run.table
        own = table.arrays(self._field)
        present = np.isin(tokens.sample, own.sample)
        if self._role == "extra" and (lacks := ~present & (moves.stop > moves.start)).any():
            raise self._misfit(tokens.sample[lacks.argmax()], "is missing")
        tokens, moves = take(tokens, present), Moves(*(column[present] for column in moves))
        own = take(own, np.searchsorted(own.sample, tokens.sample))
        stored = self._documents.stored[moves.document]
        if self._role == "mask":
            size = own.shape.prod(axis=1)
            fits = (own.shape[:, -1] == tokens.shape[:, -1]) & (
                (size == tokens.shape[:, -1]) | (size == tokens.shape.prod(axis=1))
            )
        else:
            ndim = np.array([kind.ndim for kind in table.kinds], np.int64)[own.kind]
            each = self._out.shape[1:]
            fits = (ndim == len(each) + 1) & (own.shape.prod(axis=1) == stored * math.prod(each))
            if fits.all() and each and len(fits):
                fits = (own.shape[:, -len(each) :] == each).all(axis=1)
        if not fits.all():
            row = int(fits.argmin())
            shapes = f"{shape_of(table, own, row)}, and the tokens {shape_of(table, tokens, row)}"
            raise self._misfit(own.sample[row], f"has the shape {shapes}")
        return own, moves

    def _misfit(self, sample: int, cause: str) -> DataError:
        return DataError(
            f"{self._run.label}: {self._field!r} of the sample {self._run.table.keys[sample]!r} "
            f"{cause}. It needs one entry for each token, of one shape in every sample."
        )


def wanted_ranges(copiers: Sequence[Copier], block: int) -> list[tuple[int, int]] | None:
    wanted: list[tuple[int, int]] = []
    for copier in copiers:
        if (ranges := copier.ranges(block)) is None:
            return None
        wanted += ranges
    return wanted


def bad_id(run: FetchedRun, field: str, sample: int) -> DataError:
    return DataError(
        f"{run.label}: {field!r} of the sample {run.table.keys[sample]!r} holds a value that is no "
        "token id: one below 0, or one of 2**63 or more with its offset. If this array is labels, "
        "choose the ids with Source(..., field=...); else leave the sample out with exclude=."
    )


def load_member_field(run: FetchedRun, field: str, member: int, block: memoryview) -> NDArray[Any]:
    table = run.table
    start, size = int(table.member_offset[member]), int(table.member_size[member])
    extension = table.extensions[table.member_extension[member]]
    what = f"{run.label}: {table.member_name(member)!r}"
    try:
        return load_field(field, extension, block[start : start + size], what, run.profile)
    except KeyError:
        raise _not_as_indexed(run, field, member) from None


def _not_as_indexed(run: FetchedRun, field: str, member: int) -> DamagedError:
    return DamagedError(
        f"{run.label}: {field!r} of {run.table.member_name(member)!r} is not what the index says. "
        "Restore the data set from a copy, or index it again."
    )
