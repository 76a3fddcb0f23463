"""What pretokenized files say of themselves."""

import io
import struct
from typing import NamedTuple

import numpy as np

from tokenstream.errors import DamagedError, DataError
from tokenstream.formats.npy import MAGIC as NPY_MAGIC

MEGATRON_MAGIC = b"MMIDIDX\0\0"
ARROW_STREAM_END = b"\xff\xff\xff\xff\0\0\0\0"

_OLD_MEGATRON_MAGIC = b"TNTIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC_HEADER_SIZE = 1024
_LLMC_VERSIONS = {20240520: 1, 20240801: 7, 278895051: 1}  # by magic number
_LLMC_ITEM_SIZES = {20240520: 2, 20240801: 4}  # NeMo AutoModel's header states its own.
_LLMC_EVALUATION = 20240522


class Array(NamedTuple):
    dtype: str
    offset: int
    length: int


class MegatronIndex(NamedTuple):
    """Each sequence's length and byte offset follow the header, then each document's sequence."""

    dtype: str
    sequences: int
    documents: int

    @property
    def lengths_at(self) -> int:
        return _MEGATRON_HEADER.size

    @property
    def offsets_at(self) -> int:
        return self.lengths_at + 4 * self.sequences

    @property
    def documents_at(self) -> int:
        return self.offsets_at + 8 * self.sequences


def is_megatron_index(head: bytes) -> bool:
    return head.startswith((MEGATRON_MAGIC, _OLD_MEGATRON_MAGIC))


def read_megatron_index(head: bytes, size: int, label: str) -> MegatronIndex:
    if head.startswith(_OLD_MEGATRON_MAGIC):
        raise DataError(
            f"{label} is in Megatron's old 'lazy' or 'cached' format, which is not read. "
            "Preprocess the data again with --dataset-impl mmap."
        )
    if not head.startswith(MEGATRON_MAGIC) or len(head) < _MEGATRON_HEADER.size:
        raise restore(f"{label} does not begin as a Megatron index does")
    _, version, code, sequences, edges = _MEGATRON_HEADER.unpack_from(head)
    if version != 1:
        raise DataError(f"{label} has version {version} of Megatron's format, and only 1 is read.")
    if code not in _MEGATRON_DTYPES:
        kind = "floats" if code in (6, 7) else f"values of the unknown type {code}"
        raise DataError(f"{label} describes {kind}, not token ids. Give the tokens' own files.")
    index = MegatronIndex(_MEGATRON_DTYPES[code], sequences, edges - 1)
    expected = index.documents_at + 8 * edges
    if not edges or size not in (expected, expected + sequences):  # Multimodal sets add modes.
        raise restore(
            f"{label} has {size:,} bytes, and its header asks for {expected:,}: it was cut short "
            "or never finished"
        )
    return index


def read_llmc_header(head: bytes, label: str) -> Array | None:
    """None for a file of another kind."""
    magic, version, count, item_size = struct.unpack("<4I", head[:16].ljust(16, b"\0"))
    if magic == _LLMC_EVALUATION:
        raise DataError(
            f"{label} holds llm.c's multiple-choice questions, not training text. Leave it out."
        )
    if magic not in _LLMC_VERSIONS:
        return None
    item_size = _LLMC_ITEM_SIZES.get(magic, item_size)
    if version != _LLMC_VERSIONS[magic] or item_size not in (2, 4):
        raise restore(f"{label} has an llm.c header of the unknown version {version}")
    return Array(f"<u{item_size}", _LLMC_HEADER_SIZE, count)


def read_npy_header(head: bytes, label: str) -> Array | None:
    """None for a file of another kind."""
    if not head.startswith(NPY_MAGIC):
        return None
    file, formats = io.BytesIO(head), np.lib.format
    try:
        is_first = formats.read_magic(file) == (1, 0)
        read = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
        shape, _, dtype = read(file)
    except Exception:  # NumPy raises many types on text that is not a header.
        raise restore(f"{label} has a malformed npy header") from None
    if len(shape) != 1 or dtype.kind not in "biu":
        raise DataError(
            f"{label} holds {dtype} in the shape {shape}. dtype, delimiter_id and mask_url are for "
            "arrays of integers with one axis: leave them out."
        )
    return Array(dtype.str, file.tell(), shape[0])


def read_datatrove_metadata(text: bytes, label: str) -> Array:
    """Its first line ends in the item size, and its second is the number of tokens."""
    try:
        tokenizer, count = text.splitlines()[:2]
        item_size = int(tokenizer.rpartition(b"|")[2]) if b"|" in tokenizer else 0
        if item_size in (0, 2, 4):
            return Array(f"<u{item_size}" if item_size else "", 0, int(count))
    except ValueError:
        pass
    raise restore(f"{label} does not state an item size and a number of tokens")


def table_format(head: bytes) -> str | None:
    if head.startswith(b"PAR1"):
        return "parquet"
    is_stream = head.startswith(ARROW_STREAM_END[:4]) and head[7:8] == b"\0"
    return "arrow" if is_stream or head.startswith(b"ARROW1") else None


def restore(cause: str) -> DamagedError:
    return DamagedError(f"{cause}. Restore it from a copy, or tokenize the data again.")
