"""Documents of tokens. Each is checked and copied as it comes, and encoded later with its block."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenstream import kernels
from tokenstream.formats import limits, npy, tar
from tokenstream.formats.index.encoding import SampleColumns
from tokenstream.formats.samples.describe import SAMPLE_PAYLOAD, ArrayKind

TOKENS = "tokens"
LOSS_MASK = "loss_mask"

_FIELDS = [attrgetter(name) for name in ("key", "head", "pieces", "kinds", "scalars")]


class TokenSample(NamedTuple):
    key: str
    size: int  # in the tar
    head: str | bytes  # the member's name, or its header if that needs PAX
    pieces: tuple[bytes | NDArray[Any], ...]
    kinds: tuple[ArrayKind, ...]
    scalars: dict[str, Any] | None

    @property
    def data(self) -> bytes:
        """Its tar member."""
        return kernels.encode.npz_members((self.head,), (self.pieces,))[0]


def token_sample(
    key: str,
    tokens: NDArray[Any],
    mask: NDArray[Any] | None,
    meta: bytes | None,
    scalars: dict[str, Any] | None,
) -> TokenSample:
    """`<key>.npz`, from unsigned arrays in C order that nothing else will change.

    `scalars` is what the index keeps of `meta`, which is JSON.
    """
    header, kinds = _described(TOKENS, tokens.itemsize, tokens.shape)
    pieces: tuple[bytes | NDArray[Any], ...] = (b"tokens.npy", header, tokens)
    if mask is not None:
        header, mask_kinds = _described(LOSS_MASK, 1, mask.shape)
        pieces += b"loss_mask.npy", header, mask
        kinds += mask_kinds
    if meta is not None:
        pieces += b"_meta.npy", _described("_meta", 1, (len(meta),))[0], meta
    name, size = key + ".npz", kernels.encode.npz_size(pieces)
    if size > limits.SURELY_SMALL:
        limits.MEMBER.check(size, f"The member {name!r}")
    head = name if tar.fits_ustar(name, size) else tar.header(name, size)
    size += -size % tar.RECORD + (tar.RECORD if head is name else len(head))
    # The class's own constructor is written in Python, and takes three times as long.
    return tuple.__new__(TokenSample, (key, size, head, pieces, kinds, scalars))


def encode_documents(samples: Sequence[TokenSample], origin: int, columns: SampleColumns) -> bytes:
    """Their tar members, which start at `origin` in a block. Adds them to the block's `columns`."""
    keys, heads, files, kinds, scalars = (tuple(map(field, samples)) for field in _FIELDS)
    data, found, payload = kernels.encode.npz_members(heads, files)
    count = len(samples)
    found["member_offset"] += origin
    found["sample_members"] = np.ones(count, np.int64)
    found["member_checksum"] = np.zeros(count, np.int64)
    for name, column in found.items():
        columns.numbers[name].frombytes(column.tobytes())
    columns.keys += keys
    columns.meta += scalars
    columns.extensions += ["npz"] * count
    columns.kinds += chain.from_iterable(kinds)
    columns.payload += SAMPLE_PAYLOAD * count + payload
    return data


@lru_cache(maxsize=16384)
def _described(
    field: str, width: int, shape: tuple[int, ...]
) -> tuple[bytes, tuple[ArrayKind, ...]]:
    dtype = np.dtype(f"u{width}")
    return npy.npy_header(dtype, shape), (ArrayKind(field, dtype.str, len(shape), "raw"),)
