"""Copying one field's values from a run's blocks to their places in a buffer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenstream.catalog.containers import FetchedRun
from tokenstream.errors import DamagedError
from tokenstream.formats.index.table import Arrays, Integers, RunTable
from tokenstream.formats.samples.describe import load_field
from tokenstream.kernels.twins.gather import SIGNED, Stored
from tokenstream.tokens.documents import Documents, shape_of
from tokenstream.tokens.spec import TokenSpec

R = TypeVar("R")  # what its kernel returns


class Copier(ABC, Generic[R]):
    """For one field of one run. It is kept as long as the run's table, so its columns are narrow.

    A kernel copies most values straight from the block. Those that must be decoded or converted
    first, such as deflated, JSON or big-endian ones, reach the same kernel one document at a time.
    """

    _values_in_a_frame = 1  # of one codebook

    def __init__(
        self,
        field: str,
        spec: TokenSpec,
        table: RunTable,
        documents: Documents,
        arrays: Arrays,
        wanted: NDArray[np.bool_] | None = None,
    ) -> None:
        """`arrays` has this field's for each document. It is void where not `wanted`."""
        self.field = field
        self._has_codebooks = spec.codebooks is not None
        self._interleaves = spec.codebooks == "interleave"
        self._has_ids = spec.bos_id is not None, spec.eos_id is not None
        codes = [self._type_of(k.numpy_dtype) * (k.storage == "raw") for k in table.kinds]
        types = np.array(codes, np.uint8).take(arrays.kind)
        is_indirect = types == 0
        if wanted is not None:
            types, is_indirect = types * wanted, is_indirect & wanted
        offset, codebooks, line = self._layout(table, documents, arrays)
        self._stored = Stored(narrow(documents.stored), narrow(offset), types, codebooks, line)
        self._indirect = (is_indirect, arrays, documents.item) if is_indirect.any() else None

    @property
    def is_direct(self) -> bool:
        return self._indirect is None

    @property
    def stored_sizes(self) -> NDArray[Any]:
        return self._stored.size

    def copy(
        self, out: NDArray[Any], run: FetchedRun, block: memoryview, moves: Integers, first: int
    ) -> list[R]:
        """`moves` are the kernels', and `first` is the number there of the run's first document."""
        results = [self._kernel(out, block, moves, first, self._stored)]
        if self._indirect is not None:
            for move, values, stored in self._converted(run, block, moves, first):
                results.append(self._kernel(out, values.data, move, move.item(1), stored))
        return results

    def ranges(self, run: FetchedRun, moves: Integers, first: int) -> list[tuple[int, int]] | None:
        """The block's bytes that `copy` reads. None where a member has to be decoded whole."""
        ranges = []
        for _, number, start, length, _ in moves.tolist():
            _, offset, type_code, codebooks, line = (c.item(number - first) for c in self._stored)
            width = self._width_of(type_code)
            if self._indirect is not None and self._indirect[0][number - first]:
                kind = run.table.kinds[self._indirect[1].kind[number - first]]
                if kind.storage != "raw":
                    return None
                width = kind.numpy_dtype.itemsize
            width *= self._values_in_a_frame
            frames = self._frames(number - first, start, length)
            for codebook in range(codebooks if width and frames else 0):
                at = offset + codebook * line * width
                ranges.append((at + frames.start * width, at + frames.stop * width))
        return ranges

    @abstractmethod
    def _kernel(
        self, out: NDArray[Any], data: memoryview, moves: Integers, first: int, stored: Stored
    ) -> R: ...

    @abstractmethod
    def _type_of(self, dtype: np.dtype[Any]) -> int:
        """The kernel's code for values that it can read as they are; else 0."""

    @abstractmethod
    def _convert(self, lines: NDArray[Any]) -> NDArray[Any]: ...

    def _width_of(self, type_code: int) -> int:
        return type_code % SIGNED

    def _layout(
        self, table: RunTable, documents: Documents, arrays: Arrays
    ) -> tuple[Integers, NDArray[Any], NDArray[Any]]:
        """The columns `offset`, `codebooks` and `line`."""
        if arrays.shape.shape[1] == 1 and not self._has_codebooks:
            return arrays.offset, constant(1, len(arrays.offset)), constant(0, len(arrays.offset))
        # A mask may have one line for all items and codebooks.
        line = arrays.shape[:, -1] * (arrays.shape[:, :-1].prod(axis=1) > 1)
        widths = np.array([kind.numpy_dtype.itemsize for kind in table.kinds])[arrays.kind]
        before = np.maximum(documents.item, 0) * documents.codebooks * line * widths
        return arrays.offset + before, narrow(documents.codebooks), narrow(line)

    def _lines(self, array: NDArray[Any], document: int, item: int) -> NDArray[Any]:
        """The document's values, by codebook and frame."""
        lines, count = array.reshape(-1, array.shape[-1]), self._stored.codebooks.item(document)
        return lines if len(lines) == 1 else lines[max(item, 0) * count :][:count]

    def _frames(self, document: int, start: int, length: int) -> range:
        """The stretch of the time axis that holds a move's values."""
        start -= self._has_ids[0]
        low, high = max(start, 0), min(start + length, self._stored.size.item(document))
        if low >= high:
            return range(0)
        count = self._stored.codebooks.item(document) if self._interleaves else 1
        return range(low // count, -(-high // count))

    def _converted(
        self, run: FetchedRun, block: memoryview, moves: Integers, first: int
    ) -> Iterator[tuple[Integers, NDArray[np.uint8], Stored]]:
        """Each move that the kernel passed over, with its values as if they were a block."""
        assert self._indirect is not None
        is_indirect, arrays, items = self._indirect
        moves = moves[is_indirect[moves[:, 1] - first]]
        moves = moves[np.argsort(moves[:, 1])]  # so that each member is decoded once
        member, array = -1, moves
        for row, (_, number, start, length, _) in enumerate(moves.tolist()):
            document = number - first
            if not (frames := self._frames(document, start, length)):
                continue
            if member != arrays.member[document]:
                member = arrays.member[document]
                array = load_array(run, self.field, arrays, document, block)
            lines = self._lines(array, document, items[document])
            values = np.ascontiguousarray(self._convert(lines[:, frames.start : frames.stop]))
            columns = (
                self._stored.size.item(document),
                -frames.start * values.itemsize * self._values_in_a_frame,
                self._type_of(values.dtype),
                self._stored.codebooks.item(document),
                len(frames) * (len(values) > 1),
            )
            stored = Stored(*np.array(columns, np.int64).reshape(-1, 1))
            yield moves[row : row + 1], values.reshape(-1).view(np.uint8), stored


def load_array(
    run: FetchedRun, field: str, arrays: Arrays, row: int, block: memoryview
) -> NDArray[Any]:
    kind, shape = run.table.kinds[arrays.kind[row]], shape_of(run.table, arrays, row)
    if kind.storage == "raw":
        return np.ndarray(shape, kind.numpy_dtype, block, arrays.offset[row])
    array = load_member_field(run, field, int(arrays.member[row]), block)
    if array.shape != shape:
        raise _not_as_indexed(run, field, int(arrays.member[row]))
    return array


def narrow(column: Integers) -> NDArray[Any]:
    return column.astype(np.min_scalar_type(column.max(initial=0)))


def constant(value: int, size: int) -> NDArray[np.uint8]:
    return np.ndarray((size,), np.uint8, bytes([value]), strides=(0,))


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
