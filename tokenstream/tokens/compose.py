"""What becomes of each kind of field in a buffer: ids, with offsets, BOS and EOS; masks; extras."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenstream import kernels
from tokenstream.catalog.containers import FetchedRun
from tokenstream.errors import DataError
from tokenstream.formats.index.table import Arrays, Integers, RunTable
from tokenstream.kernels.twins.gather import NO_ID, SIGNED, Stored
from tokenstream.tokens.copying import Copier, constant
from tokenstream.tokens.documents import Documents, shape_of, take
from tokenstream.tokens.spec import TokenSpec

_TOO_LARGE = 1 << 63  # An id with this offset is refused, whatever it is.


class IdCopier(Copier[tuple[int, int, int, int]]):
    """`width` is the bytes that hold any of the run's ids with its offset, and the BOS and EOS."""

    def __init__(self, spec: TokenSpec, table: RunTable, documents: Documents) -> None:
        super().__init__(spec.field, spec, table, documents, documents.arrays)
        own = spec.codebook_offsets
        count = int(documents.codebooks.max(initial=1)) if spec.codebooks else 1
        each = [own * number for number in range(count)] if isinstance(own, int) else own
        offsets = [min(offset + spec.token_offset, _TOO_LARGE) for offset in each]
        self._offsets = np.array(offsets, np.uint64).view(np.int64)
        self._special_ids = [NO_ID if i is None else i for i in (spec.bos_id, spec.eos_id)]
        dtypes = [kind.numpy_dtype for kind in table.kinds if kind.field == spec.field]
        highest = max((np.iinfo(dtype).max for dtype in dtypes if dtype.kind in "iu"), default=0)
        highest = max(highest + max(offsets), *self._special_ids)
        self.width: int = np.min_scalar_type(min(highest, _TOO_LARGE)).itemsize

    def _kernel(
        self, out: NDArray[Any], data: memoryview, moves: Integers, first: int, stored: Stored
    ) -> tuple[int, int, int, int]:
        bos_id, eos_id = self._special_ids
        bad, whole, with_bos, with_eos = kernels.gather.copy_ids(
            out, data, moves, first, stored, self._offsets, bos_id, eos_id
        )
        return (bad if bad < 0 else first + bad), whole, with_bos, with_eos

    def _type_of(self, dtype: np.dtype[Any]) -> int:
        if dtype.kind not in "iu" or not dtype.isnative:
            return 0
        return dtype.itemsize + SIGNED * (dtype.kind == "i")

    def _convert(self, lines: NDArray[Any]) -> NDArray[Any]:
        return lines if self._type_of(lines.dtype) else lines.astype(np.int64)


class _BesideIds(Copier[None]):
    """A field with an entry for each token. A sample that misfits raises once it is read."""

    _is_needed: bool  # in each sample

    def __init__(self, field: str, spec: TokenSpec, table: RunTable, documents: Documents) -> None:
        tokens, own = documents.arrays, table.arrays(field)
        if not len(own.sample):
            own, present = tokens, np.zeros(len(tokens.sample), bool)
        elif np.array_equal(own.sample, tokens.sample):
            present = np.ones(len(tokens.sample), bool)
        else:
            own = take(own, own.sample[:-1].searchsorted(tokens.sample))
            present = own.sample == tokens.sample
        fits = self._fits(table, documents, own)
        faulty = np.where(present, ~fits, self._is_needed & (documents.stored > 0))
        self._faults = (faulty, present, tokens, own) if faulty.any() else None
        super().__init__(field, spec, table, documents, own, present & fits)

    def copy(
        self, out: NDArray[Any], run: FetchedRun, block: memoryview, moves: Integers, first: int
    ) -> list[None]:
        if self._faults is not None:
            faulty, present, tokens, own = self._faults
            for row in [row for row in (moves[:, 1] - first).tolist() if faulty[row]][:1]:
                shapes = shape_of(run.table, own, row), shape_of(run.table, tokens, row)
                cause = "has the shape {}, and the tokens {}".format(*shapes)
                raise DataError(
                    f"{run.label}: {self.field!r} of the sample "
                    f"{run.table.keys[tokens.sample[row]]!r} "
                    f"{cause if present[row] else 'is missing'}. "
                    "It needs one entry for each token, of one shape in every sample."
                )
        return super().copy(out, run, block, moves, first)

    @abstractmethod
    def _fits(self, table: RunTable, documents: Documents, own: Arrays) -> NDArray[np.bool_]: ...


class MaskCopier(_BesideIds):
    _is_needed = False

    def _fits(self, table: RunTable, documents: Documents, own: Arrays) -> NDArray[np.bool_]:
        shape = documents.arrays.shape
        fits: NDArray[np.bool_] = own.shape[:, -1] == shape[:, -1]
        if own.shape.shape[1] > 1:
            size = own.shape.prod(axis=1)
            fits &= (size == shape[:, -1]) | (size == shape.prod(axis=1))
        return fits

    def _kernel(
        self, out: NDArray[Any], data: memoryview, moves: Integers, first: int, stored: Stored
    ) -> None:
        kernels.gather.copy_mask(out, data, moves, first, stored, *self._has_ids)

    def _type_of(self, dtype: np.dtype[Any]) -> int:
        return dtype.itemsize if dtype.kind in "biu" else 0

    def _convert(self, lines: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(lines != 0)


class ExtraCopier(_BesideIds):
    """`dtype` and `shape` are those of one token's entry in the buffer."""

    _is_needed = True

    def __init__(
        self,
        field: str,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        spec: TokenSpec,
        table: RunTable,
        documents: Documents,
    ) -> None:
        self._dtype = dtype
        self._shape = shape
        self._values_in_a_frame = math.prod(shape)
        super().__init__(field, spec, table, documents)

    def _fits(self, table: RunTable, documents: Documents, own: Arrays) -> NDArray[np.bool_]:
        axes = len(self._shape)
        ndim = np.array([kind.ndim for kind in table.kinds], np.int64)[own.kind]
        fits: NDArray[np.bool_] = ndim == axes + 1
        fits &= own.shape.prod(axis=1) == documents.stored * self._values_in_a_frame
        if axes and fits.any():
            fits &= (own.shape[:, -axes:] == self._shape).all(axis=1)
        return fits

    def _kernel(
        self, out: NDArray[Any], data: memoryview, moves: Integers, first: int, stored: Stored
    ) -> None:
        rows = out.reshape(len(out), -1).view(np.uint8)
        kernels.gather.copy_bytes(rows, data, moves, first, stored, *self._has_ids)

    def _type_of(self, dtype: np.dtype[Any]) -> int:
        return int(dtype == self._dtype)

    def _convert(self, lines: NDArray[Any]) -> NDArray[Any]:
        return lines.astype(self._dtype, copy=False)

    def _layout(
        self, table: RunTable, documents: Documents, arrays: Arrays
    ) -> tuple[Integers, NDArray[Any], NDArray[Any]]:
        return arrays.offset, constant(1, len(arrays.offset)), constant(0, len(arrays.offset))

    def _lines(self, array: NDArray[Any], document: int, item: int) -> NDArray[Any]:
        return array[None]

    def _width_of(self, type_code: int) -> int:
        return type_code * self._dtype.itemsize
