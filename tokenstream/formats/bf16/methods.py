"""The two ways to code a chunk of bf16 values, each as a few byte streams.

The decoders raise ValueError for streams that cannot be right. They do not notice every fault:
the container's checksum does.
"""

import threading
from collections.abc import Sequence

import numpy as np
import zstandard
from numpy.typing import NDArray

from tokenstream.formats.bf16.profile import ESCAPE, ESCAPE_MARK, RANKS, TAIL_BITS, Profile

Values = NDArray[np.uint16]

# Pieces stay in the processor's cache between passes. Smaller ones make threads fight for the GIL.
_PIECE = 1 << 18
_TAIL_MASK = (1 << TAIL_BITS) - 1
_PAIR_SHIFTS = np.array([[0], [2], [4]], np.uint8)

# Chance matches among exponents cost more than Huffman coding does, in size and in time,
# so zstd is told to look for as few as it can.
_FEW_MATCHES = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST,
    window_log=17,
    hash_log=6,
    chain_log=6,
    search_log=1,
    min_match=7,
    write_content_size=True,
)


class _Zstd(threading.local):
    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(compression_params=_FEW_MATCHES).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_zstd = _Zstd()


def encode_fast(values: Values) -> list[bytes | memoryview]:
    """Two planes of a byte for each value: the exponent, and the sign with the mantissa."""
    exponents, fractions = np.empty((2, len(values)), np.uint8)
    for start in range(0, len(values), _PIECE):
        piece = slice(start, start + _PIECE)
        exponents[piece] = values[piece] >> 7
        fractions[piece] = values[piece] >> 8 & 0x80 | values[piece] & 0x7F
    return [_shrink(exponents), _shrink(fractions)]


def decode_fast(streams: Sequence[memoryview], out: Values) -> None:
    exponents = np.frombuffer(_expand(streams[0], len(out)), np.uint8)
    fractions = np.frombuffer(_expand(streams[1], len(out)), np.int8)
    for start in range(0, len(out), _PIECE):
        piece = slice(start, start + _PIECE)
        values = out[piece]
        values[:] = fractions[piece]  # Widening a signed byte carries its sign to bit 15.
        values &= 0x807F
        shifted = exponents[piece].astype(np.uint16)
        shifted *= 1 << 7
        values |= shifted


def _shrink(plane: NDArray[np.uint8]) -> bytes | memoryview:
    frame = _zstd.compress(plane.data)
    # A plane that barely shrinks is not worth the time to decode.
    return frame if len(frame) < len(plane) * 0.95 else plane.data


def _expand(stream: memoryview, count: int) -> bytes | memoryview:
    if len(stream) == count:
        return stream
    try:
        if zstandard.frame_content_size(stream) != count:
            raise ValueError("a zstd frame has the wrong size")
        return _zstd.decompress(stream)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from error


def encode_pretrained(values: Values, profile: Profile) -> list[bytes | memoryview]:
    """Three streams: the heads' ranks in pairs, the heads that escaped, and the tails."""
    tables = profile.tables
    if padding := -len(values) % 4:
        values = np.append(values, np.full(padding, profile.common[0] << TAIL_BITS, np.uint16))
    heads = values >> TAIL_BITS
    ranks = np.empty(len(values), np.uint8)
    for start in range(0, len(values), _PIECE):
        piece = slice(start, start + _PIECE)
        tables.rank_of_head.take(heads[piece], out=ranks[piece], mode="clip")
    both = ranks.view("<u2")
    pairs = tables.pairs.encode(((both & 0xFF) * RANKS + (both >> 8)).astype(np.int32))
    escapes = tables.escapes.encode(heads[np.flatnonzero(ranks == ESCAPE)].astype(np.int32))
    # The tails of the last quarter fill the two spare bits in the bytes of the other three.
    tails = (values.astype(np.uint8) & _TAIL_MASK).reshape(4, -1)
    packed = tails[:3] | (tails[3] >> _PAIR_SHIFTS) * np.uint8(1 << TAIL_BITS)
    return [pairs.astype("<u4").tobytes(), escapes.astype("<u4").tobytes(), packed.tobytes()]


def decode_pretrained(streams: Sequence[memoryview], out: Values, profile: Profile) -> None:
    tables = profile.tables
    quarter = -(-len(out) // 4)
    packed = np.frombuffer(streams[2], np.uint8).reshape(3, quarter)
    pairs = tables.pairs.decode(_words(streams[0]), 2 * quarter)
    values = tables.heads_of_pair.take(pairs, mode="clip").view("<u2")
    escaped = np.flatnonzero(values == ESCAPE_MARK)
    values[escaped] = tables.escapes.decode(_words(streams[1]), len(escaped)) << TAIL_BITS
    quarters = values.reshape(4, quarter)
    quarters[:3] |= packed & _TAIL_MASK
    spare = packed >> TAIL_BITS
    quarters[3] |= spare[0] + spare[1] * 4 + spare[2] * 16
    out[:] = values[: len(out)]


def _words(stream: memoryview) -> NDArray[np.uint32]:
    return np.frombuffer(stream, "<u4").astype(np.uint32)  # The copy is aligned.
