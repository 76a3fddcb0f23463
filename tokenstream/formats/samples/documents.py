"""Documents of tokens. Each is checked and copied as it comes, and encoded later with its block."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenstream import kernels
from tokenstream.formats import limits, npy, tar
from tokenstream.formats.index.encoding import SampleColumns
from tokenstream.formats.samples.describe import SAMPLE_PAYLOAD, ArrayKind

TOKENS = "tokens"
LOSS_MASK = "loss_mask"


class TokenSample:
    """`<key>.npz`, from unsigned arrays in C order that nothing else will change.

    `scalars` is what the index keeps of `meta`, which is JSON.
    """

    __slots__ = ("head", "key", "kinds", "pieces", "scalars", "size")

    def __init__(
        self,
        key: str,
        tokens: NDArray[Any],
        mask: NDArray[Any] | None,
        meta: bytes | None,
        scalars: dict[str, Any] | None,
    ) -> None:
        header, self.kinds = _described(TOKENS, tokens.itemsize, tokens.shape)
        pieces: tuple[bytes | NDArray[Any], ...] = (b"tokens.npy", header, tokens)
        if mask is not None:
            header, kinds = _described(LOSS_MASK, 1, mask.shape)
            pieces += b"loss_mask.npy", header, mask
            self.kinds += kinds
        if meta is not None:
            pieces += b"_meta.npy", _described("_meta", 1, (len(meta),))[0], meta
        name, size = key + ".npz", kernels.encode.npz_size(pieces)
        if size > limits.SURELY_SMALL:
            limits.MEMBER.check(size, f"The member {name!r}")
        self.key, self.pieces, self.scalars = key, pieces, scalars
        self.head = head = name if tar.fits_ustar(name, size) else tar.header(name, size)
        self.size = (tar.RECORD if head is name else len(head)) + size + -size % tar.RECORD

    @property
    def data(self) -> bytes:
        """Its tar member."""
        return kernels.encode.npz_members((self.head,), (self.pieces,))[0]


def encode_documents(samples: Sequence[TokenSample], origin: int, columns: SampleColumns) -> bytes:
    """Their tar members, which start at `origin` in a block. Adds them to the block's `columns`."""
    data, found, payload = kernels.encode.npz_members(
        tuple([sample.head for sample in samples]), tuple([sample.pieces for sample in samples])
    )
    count = len(samples)
    found["member_offset"] += origin
    found["sample_members"] = np.ones(count, np.int64)
    found["member_checksum"] = np.zeros(count, np.int64)
    for name, column in found.items():
        columns.numbers[name].frombytes(column.tobytes())
    columns.keys += [sample.key for sample in samples]
    columns.meta += [sample.scalars for sample in samples]
    columns.extensions += ["npz"] * count
    columns.kinds += [kind for sample in samples for kind in sample.kinds]
    columns.payload += SAMPLE_PAYLOAD * count + payload
    return data


@lru_cache(maxsize=16384)
def _described(
    field: str, width: int, shape: tuple[int, ...]
) -> tuple[bytes, tuple[ArrayKind, ...]]:
    dtype = np.dtype(f"u{width}")
    return npy.npy_header(dtype, shape), (ArrayKind(field, dtype.str, len(shape), "raw"),)
