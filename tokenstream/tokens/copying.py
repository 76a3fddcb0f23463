"""The hot path: copying one field's values from decompressed blocks to their places on a buffer."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenstream.catalog.runs import FetchedRun
from tokenstream.errors import DataError
from tokenstream.formats.index.table import Arrays, Integers
from tokenstream.formats.samples.describe import load_field
from tokenstream.tokens.documents import WHOLE, Documents, shape_of, take
from tokenstream.tokens.spec import TokenSpec

Role = Literal["tokens", "mask", "extra"]


class Moves(NamedTuple):
    """Values `start` to `stop` of each document go to `target` on the buffer. In stored order."""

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
        self._documents, self._reading = documents, spec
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
            values = self._shaped(self._load(row, data), document)
            self._out[target : target + stop - start] = values[start:stop]

    def _load(self, row: int, data: memoryview) -> NDArray[Any]:
        table, arrays = self._run.table, self._arrays
        kind, member = table.kinds[arrays.kind[row]], int(arrays.member[row])
        if kind.storage == "raw":
            shape = shape_of(table, arrays, row)
            return np.ndarray(shape, kind.numpy_dtype, data, arrays.offset[row])
        if self._decoded[0] != member:
            self._decoded = member, load_member_field(self._run, self._field, member, data)
        return self._decoded[1]

    def _shaped(self, array: NDArray[Any], document: int) -> NDArray[Any]:
        """The array with one entry for each of the document's tokens on its first axis."""
        documents, spec = self._documents, self._reading
        if self._role == "extra":
            return array
        if self._role == "mask":
            array = np.broadcast_to(
                array != 0, shape_of(self._run.table, documents.arrays, document)
            )
        if (item := documents.item[document]) != WHOLE:
            array = array[item]
        if spec.codebooks is None:
            return array.reshape(-1)
        count, offsets = documents.codebooks[document], spec.codebook_offsets
        frames = array.reshape(count, array.shape[-1]).T
        if self._role == "tokens":
            frames = frames.astype(np.int64)
            frames += np.arange(count) * offsets if isinstance(offsets, int) else np.array(offsets)
        return frames if spec.codebooks == "stack" else frames.reshape(-1)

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


def load_member_field(run: FetchedRun, field: str, member: int, block: memoryview) -> NDArray[Any]:
    table = run.table
    start, size = int(table.member_offset[member]), int(table.member_size[member])
    extension = table.extensions[table.member_extension[member]]
    what = f"{run.label}: {table.member_name(member)!r}"
    return load_field(field, extension, block[start : start + size], what, run.profile)
