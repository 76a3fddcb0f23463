"""A bf16 container, by the first byte as it is or as an array in a shard."""

import struct
from contextlib import suppress

import numpy as np
import xxhash

from fuzz.targets import BaseTarget
from tokenstream.errors import DataError
from tokenstream.formats.bf16 import arrays, container
from tokenstream.formats.bf16.profile import Profile, count_heads

WEIGHTS = (np.random.default_rng(0).normal(0, 0.02, 600).astype("<f4").view("<u2")[1::2]).tobytes()
PROFILE = Profile.fit(count_heads(WEIGHTS))


def mend(data: bytes) -> bytes:
    """With the header's checksum made right, and each chunk's made that of what it decodes to."""
    mended = bytearray(data)
    header_size = 34 if data[5:6] == b"\2" else 18
    mended[header_size : header_size + 4] = struct.pack(
        "<I", xxhash.xxh32_intdigest(data[:header_size])
    )
    position = 0

    def read(size: int) -> bytes:
        nonlocal position
        position += size
        return bytes(mended[position - size : position])

    with suppress(DataError):
        header, start = container.read_header(read, PROFILE, "c"), position
        for chunk in container.read_chunks(read, header, "c"):
            out = np.zeros(chunk.size, np.uint8).data
            with suppress(DataError):
                container.decode_chunk(chunk, out, PROFILE, "c")
            struct.pack_into("<Q", mended, start + 1, xxhash.xxh3_64_intdigest(out, chunk.offset))
            start = position
    return bytes(mended)


def in_small_chunks(data: bytes, size: int) -> bytes:
    parts = [container.Header(len(data), None, size).to_bytes()]
    for offset in range(0, len(data), size):
        parts += container.encode_chunk(data[offset : offset + size], offset, None)
    return b"".join(parts)


class Target(BaseTarget):
    def seeds(self) -> list[bytes]:
        array = np.frombuffer(WEIGHTS, arrays.PLAIN).reshape(2, -1)
        return [
            *(
                b"\0" + container.compress_bytes(data, profile)
                for data in (WEIGHTS, WEIGHTS[:5], bytes(5000), b"")
                for profile in (None, PROFILE)
            ),
            b"\0" + in_small_chunks(WEIGHTS, 400),
            *(b"\1" + arrays.encode(part, PROFILE).tobytes() for part in (array, array[:0])),
        ]

    def run(self, data: bytes) -> object:
        if len(data) < 2:
            return None
        if not data[0] % 2:
            return container.decompress_bytes(mend(data[1:]), PROFILE, "c")
        start = 2 + 8 * data[1]
        return arrays.decode(memoryview(data[1:start] + mend(data[start:])), PROFILE, "c")
