"""zstd frames and gzip streams, read so that a cut is always an error."""

import struct
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import zstandard

from tokenstream.errors import DamagedError, DataError
from tokenstream.formats import limits, tar
from tokenstream.formats.chunks import ChunkReader

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_TABLE_MAGIC = 0x184D2A57
_SEEK_TABLE_MAGIC = 0x184D2A5E
_SEEKABLE_MAGIC = 0x8F92EAB1
_LARGEST_WINDOW = 1 << 31  # what `zstd --long=31` writes
_OUTPUT_STEP = 1 << 20
_OTHER_ARCHIVES = {b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"\x04\x22\x4d\x18": "lz4", b"PK\3\4": "zip"}

_per_thread = threading.local()


class Frame(NamedTuple):
    start: int
    end: int
    plain_start: int
    plain_end: int


def compress_frame(data: bytes, level: int) -> bytes:
    compressors = _per_thread.__dict__.setdefault("compressors", {})
    if level not in compressors:
        compressors[level] = zstandard.ZstdCompressor(level=level, write_checksum=True)
    frame: bytes = compressors[level].compress(data)
    return frame


def decompress_frame(frame: bytes | memoryview, size: int, what: str) -> bytes:
    """The `size` bytes in the one frame at the start of `frame`."""
    if not hasattr(_per_thread, "decompressor"):
        _per_thread.decompressor = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW)
    try:
        if zstandard.frame_content_size(frame) not in (size, -1):
            raise zstandard.ZstdError("its stated size is wrong")
        data: bytes = _per_thread.decompressor.decompress(frame, max_output_size=size)
        if len(data) != size:
            raise zstandard.ZstdError("its size is wrong")
    except zstandard.ZstdError as error:
        raise _damaged(what, f"does not decompress ({error})") from None
    return data


def skippable_frame(data: bytes) -> bytes:
    return struct.pack("<II", _TABLE_MAGIC, len(data)) + data


def seek_table(frames: Sequence[tuple[int, int]]) -> bytes:
    """The last frame of zstd's seekable format, from each frame's (stored, plain) size."""
    entries = b"".join(struct.pack("<II", *sizes) for sizes in frames)
    footer = struct.pack("<IBI", len(frames), 0, _SEEKABLE_MAGIC)
    return struct.pack("<II", _SEEK_TABLE_MAGIC, len(entries) + len(footer)) + entries + footer


def sniff(chunks: Iterable[bytes], where: str) -> tuple[str, Iterator[bytes]]:
    """Tell "tar", "zstd", "gzip", "npy" or "npz" by content. Also returns the whole stream."""
    rest, first = iter(chunks), b""
    while len(first) < tar.RECORD and (chunk := next(rest, None)) is not None:
        first += chunk
    whole = chain([first], rest)
    if tar.is_header(first[: tar.RECORD]):
        return "tar", whole
    if first.startswith(_ZSTD_MAGIC) or _is_skippable(first[:4]):
        return "zstd", whole
    if first.startswith(b"\x1f\x8b"):
        return "gzip", whole
    if first.startswith(b"\x93NUMPY"):
        return "npy", whole
    if first.startswith(b"PK\3\4") and b".npy" in first[: tar.RECORD]:
        return "npz", whole
    for magic, name in _OTHER_ARCHIVES.items():
        if first.startswith(magic):
            raise DataError(f"{where} is a {name} file. Repack it as .tar, .tar.zst or .tar.gz.")
    return "tar", whole


def decompress_stream(
    chunks: Iterable[bytes],
    kind: str,
    where: str,
    on_frame: Callable[[Frame], None] | None = None,
) -> Iterator[bytes]:
    """The plain bytes of a stream of the `kind` that `sniff` told, in bounded chunks.

    `on_frame` is told of each zstd frame, before its last chunk.
    """
    try:
        if kind == "zstd":
            yield from _zstd_chunks(ChunkReader(chunks), where, on_frame)
        elif kind == "gzip":
            yield from _gzip_chunks(iter(chunks), where)
        else:
            yield from chunks
    except (zstandard.ZstdError, zlib.error) as error:
        raise _damaged(where, f"does not decompress ({error})") from None


def _zstd_chunks(
    stream: ChunkReader, where: str, on_frame: Callable[[Frame], None] | None
) -> Iterator[bytes]:
    # Walking the frame's blocks bounds each step's output: a block holds at most 128 KiB.
    decompressor = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW)
    plain = 0

    def read(size: int) -> bytes:
        data = stream.read(size)
        if len(data) < size:
            raise _damaged(where, f"is cut short inside a zstd frame, at byte {stream.position:,}")
        return data

    while magic := stream.read(4):
        if _is_skippable(magic):
            size = int.from_bytes(read(4), "little")
            limits.INDEX.check(size, f"{where}: the skippable frame at byte {stream.position:,}")
            read(size)
            continue
        if magic != _ZSTD_MAGIC:
            raise _damaged(where, f"has no zstd frame at byte {stream.position - len(magic):,}")
        start, plain_start, head = stream.position - 4, plain, magic + read(1)
        parts = [head + read(zstandard.frame_header_size(head) - len(head))]
        frame, last = decompressor.decompressobj(write_size=_OUTPUT_STEP), False
        while not last:
            block = int.from_bytes(block_header := read(3), "little")
            last, repeated_byte = bool(block & 1), block >> 1 & 3 == 1
            parts += block_header, read(1 if repeated_byte else block >> 3)
            if last and head[4] & 4:
                parts.append(read(4))  # the frame's checksum
            if last or len(parts) > 16:
                data, parts = frame.decompress(b"".join(parts)), []
                plain += len(data)
                if last and not frame.eof:
                    raise zstandard.ZstdError("a frame does not end")
                if last and on_frame:
                    on_frame(Frame(start, stream.position, plain_start, plain))
                yield data


def _gzip_chunks(chunks: Iterator[bytes], where: str) -> Iterator[bytes]:
    member = zlib.decompressobj(wbits=31)
    for chunk in chunks:
        for start in range(0, len(chunk), 1 << 17):
            data = chunk[start : start + (1 << 17)]
            while data:
                if member.eof:
                    if not (data := data.lstrip(b"\0")):
                        break
                    member = zlib.decompressobj(wbits=31)
                yield member.decompress(data, _OUTPUT_STEP)
                data = member.unused_data if member.eof else member.unconsumed_tail
    if not member.eof:
        raise _damaged(where, "is cut short inside its gzip stream")


def _is_skippable(magic: bytes) -> bool:
    return len(magic) == 4 and int.from_bytes(magic, "little") >> 4 == _TABLE_MAGIC >> 4


def _damaged(what: str, cause: str) -> DamagedError:
    return DamagedError(f"{what} {cause}. Restore the file from a copy, or write it again.")
