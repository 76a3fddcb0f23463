"""The bf16 container: a header, then chunks that each stand alone. docs/bf16.md has the layout."""

import struct
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np
import xxhash

from tokenstream.errors import DamagedError, DataError, check_version
from tokenstream.formats.bf16 import methods
from tokenstream.formats.bf16.profile import Profile
from tokenstream.runtime.threads import prefetch_map

__all__ = ["Profile", "compress_bytes", "decompress_bytes"]

MAGIC = b"TSBF"
VERSION = 1
CHUNK_SIZE = 4 << 20

T = TypeVar("T")
R = TypeVar("R")
Buffer = bytes | memoryview
# Gives the next bytes of a container: as many as asked for, or fewer at its end.
Read = Callable[[int], Buffer]

_STORED, _FAST, _PRETRAINED = range(3)
_STREAM_SIZES = {
    _STORED: struct.Struct("<I"),
    _FAST: struct.Struct("<2I"),
    _PRETRAINED: struct.Struct("<3I"),
}
_HEADER = struct.Struct("<4sBBIQ")  # magic, version, mode, chunk size, size of the original
_CHUNK = struct.Struct("<BQ")  # method, checksum of the original bytes
_DIGEST_SIZE = 16
_MAX_CHUNK_SIZE = 64 << 20
_BEST_RATIO = 1 << 15  # zstd takes at least 4 bytes for each 128 KiB


class Header(NamedTuple):
    size: int
    digest: str | None
    chunk_size: int = CHUNK_SIZE

    def to_bytes(self) -> bytes:
        mode = _PRETRAINED if self.digest else _FAST
        data = _HEADER.pack(MAGIC, VERSION, mode, self.chunk_size, self.size)
        data += bytes.fromhex(self.digest or "")
        return data + _header_checksum(data)


class Chunk(NamedTuple):
    """A chunk that has been read, and not yet decoded or checked."""

    offset: int  # In the original.
    size: int
    method: int
    checksum: int
    streams: list[memoryview]
    odd_byte: bytes


def compress_bytes(data: Buffer, profile: Profile | None = None, *, threads: int = 1) -> bytes:
    """Raw little-endian bf16 as a whole container. Without a profile, in the fast mode."""
    data = _as_bytes(data)

    def encode(offset: int) -> list[Buffer]:
        return encode_chunk(data[offset : offset + CHUNK_SIZE], offset, profile)

    header = Header(len(data), profile.digest if profile else None).to_bytes()
    chunks = _map(encode, range(0, len(data), CHUNK_SIZE), threads)
    return b"".join(chain([header], *chunks))


def decompress_bytes(
    container: Buffer,
    profile: Profile | None,
    label: str,
    *,
    threads: int = 1,
    expected_size: int | None = None,
) -> memoryview:
    """The original bytes, in a new writable buffer. `label` names the container in errors."""
    container = _as_bytes(container)
    position = 0

    def read(size: int) -> memoryview:
        nonlocal position
        position += size
        return container[position - size : position]

    header = read_header(read, profile, label)
    if expected_size not in (None, header.size):
        raise _damaged(label, f"it holds {header.size:,} bytes, which do not fit its bf16 shape")
    chunks = list(read_chunks(read, header, label))  # Before the header's size is trusted.
    out = np.empty(header.size, np.uint8).data

    def decode(chunk: Chunk) -> None:
        decode_chunk(chunk, out[chunk.offset : chunk.offset + chunk.size], profile, label)

    _map(decode, chunks, threads)
    return out


def encode_chunk(data: Buffer, offset: int, profile: Profile | None) -> list[Buffer]:
    """The parts of the chunk for `data`, which starts at `offset` in the original."""
    values = np.frombuffer(data, "<u2", len(data) // 2)
    if profile:
        method, streams = _PRETRAINED, methods.encode_pretrained(values, profile)
    else:
        method, streams = _FAST, methods.encode_fast(values)
    if sum(map(len, streams)) >= values.nbytes:
        method, streams = _STORED, [data[: values.nbytes]]
    return [
        _CHUNK.pack(method, xxhash.xxh3_64_intdigest(data, seed=offset)),
        _STREAM_SIZES[method].pack(*map(len, streams)),
        *streams,
        data[values.nbytes :],
    ]


def read_header(read: Read, profile: Profile | None, label: str) -> Header:
    """Read and check the header, and that `profile` is the one that it asks for, if any."""
    data = bytes(read(_HEADER.size))
    if not MAGIC.startswith(data[: len(MAGIC)]):
        raise DamagedError(
            f"{label} is not a bf16 container, or its start is damaged. "
            "Give a file that `tokenstream bf16 compress` wrote."
        )
    if len(data) < _HEADER.size:
        raise _damaged(label, "it is cut short in its header")
    _, version, mode, chunk_size, size = _HEADER.unpack(data)
    check_version(f"The bf16 container {label}", version, VERSION)
    digest = bytes(read(_DIGEST_SIZE)) if mode == _PRETRAINED else b""
    if read(4) != _header_checksum(data + digest):
        raise _damaged(label, "its header fails its checksum")
    if mode not in (_FAST, _PRETRAINED) or not 0 < chunk_size <= _MAX_CHUNK_SIZE or chunk_size % 2:
        raise _damaged(label, f"its header gives mode {mode} and a chunk size of {chunk_size}")
    if digest and (profile is None or profile.digest != digest.hex()):
        given = f"the profile given is {profile.digest}" if profile else "no profile was given"
        raise DataError(
            f"{label} was compressed with the bf16 profile {digest.hex()}, but {given}. "
            'It needs the profile file that has this "digest" (--pretrained).'
        )
    return Header(size, digest.hex() or None, chunk_size)


def read_chunks(read: Read, header: Header, label: str) -> Iterator[Chunk]:
    """The chunks after the header, which must end where the container does."""
    methods = (_STORED, _PRETRAINED if header.digest else _FAST)

    def take(size: int) -> memoryview:
        data = read(size)
        if len(data) < size:
            raise _damaged(label, f"it is cut short in the chunk for offset {offset:,}")
        return memoryview(data)

    for offset in range(0, header.size, header.chunk_size):
        size = min(header.chunk_size, header.size - offset)
        method, checksum = _CHUNK.unpack(take(_CHUNK.size))
        if method not in methods:
            raise _damaged(label, f"the chunk for offset {offset:,} has the method {method}")
        sizes = _STREAM_SIZES[method].unpack(take(_STREAM_SIZES[method].size))
        if sum(sizes) > size:
            raise _damaged(label, f"the chunk for offset {offset:,} is larger than its contents")
        if sum(sizes) < size // _BEST_RATIO:
            raise _damaged(label, f"the chunk for offset {offset:,} is too small for its contents")
        streams = [take(stream_size) for stream_size in sizes]
        yield Chunk(offset, size, method, checksum, streams, bytes(take(size % 2)))
    if read(1):
        raise _damaged(label, "it goes on after its last chunk")


def decode_chunk(chunk: Chunk, out: memoryview, profile: Profile | None, label: str) -> None:
    """Fill `out`, of `chunk.size` bytes, with the original bytes, and verify them."""
    values = np.frombuffer(out, "<u2", chunk.size // 2)
    try:
        if chunk.method == _FAST:
            methods.decode_fast(chunk.streams, values)
        elif chunk.method == _PRETRAINED and profile:
            methods.decode_pretrained(chunk.streams, values, profile)
        else:
            out[: values.nbytes] = chunk.streams[0]
    except ValueError as error:
        raise _damaged(label, f"the chunk for offset {chunk.offset:,} does not decode") from error
    out[values.nbytes :] = chunk.odd_byte
    if xxhash.xxh3_64_intdigest(out, seed=chunk.offset) != chunk.checksum:
        raise _damaged(label, f"the chunk for offset {chunk.offset:,} fails its checksum")


def _map(function: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    if threads == 1:
        return list(map(function, items))
    return list(prefetch_map(function, items, threads=threads))


def _as_bytes(data: Buffer) -> memoryview:
    view = memoryview(data)
    return view.cast("B") if view.nbytes else memoryview(b"")  # An empty view cannot be cast.


def _header_checksum(data: bytes) -> bytes:
    return xxhash.xxh32_intdigest(data).to_bytes(4, "little")


def _damaged(label: str, cause: str) -> DamagedError:
    return DamagedError(f"The bf16 container {label} is damaged: {cause}. Restore it from a copy.")
