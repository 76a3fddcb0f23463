"""Compressed frames and streams: told by content, and read so that a cut is always an error."""

import bz2
import lzma
import re
import struct
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import zstandard

from tokenstream.errors import DamagedError, DataError, damaged
from tokenstream.formats import limits, tar
from tokenstream.formats.chunks import ChunkReader
from tokenstream.formats.other_kinds import PICKLE_REMEDY

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_SKIPPABLE_MAGIC = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")
_TABLE_MAGIC = 0x184D2A57
_SEEK_TABLE_MAGIC = 0x184D2A5E
_SEEKABLE_MAGIC = 0x8F92EAB1
_LARGEST_WINDOW = 1 << 31  # what `zstd --long=31` writes
_OUTPUT_STEP = 1 << 20
_GZIP_INPUT_STEP = 1 << 17
_MOST_EMPTY_BLOCKS = 10_000  # in a row. Zeros, as an unfinished download has, read as such blocks.

# How a file of each kind starts, as a regular expression.
_MAGICS = {
    "zstd": re.escape(_ZSTD_MAGIC) + b"|" + _SKIPPABLE_MAGIC.pattern,
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",  # In full, since a text may start with "BZh".
    "xz": rb"\xfd7zXZ\x00",
    "lz4": rb"\x04\x22\x4d\x18",
    "zip": rb"PK\x03\x04",
}
_LONGEST_MAGIC = 10

SKIPPABLE_HEADER_SIZE = 8

_per_thread = threading.local()


class Frame(NamedTuple):
    start: int
    end: int
    plain_start: int
    plain_end: int


def compress_frame(data: bytes | memoryview, level: int) -> bytes:
    compressors = _per_thread.__dict__.setdefault("compressors", {})
    if level not in compressors:
        compressors[level] = zstandard.ZstdCompressor(level=level, write_checksum=True)
    frame: bytes = compressors[level].compress(data)
    return frame


def decompress_frame(frame: bytes | memoryview, size: int, label: str) -> bytes:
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
        raise _damaged(label, f"does not decompress ({error})") from None
    return data


def skippable_frame(data: bytes) -> bytes:
    return struct.pack("<II", _TABLE_MAGIC, len(data)) + data


def seek_table(frames: Sequence[tuple[int, int]]) -> bytes:
    """The last frame of zstd's seekable format, from each frame's (stored, plain) size."""
    entries = b"".join(struct.pack("<II", *sizes) for sizes in frames)
    footer = struct.pack("<IBI", len(frames), 0, _SEEKABLE_MAGIC)
    return struct.pack("<II", _SEEK_TABLE_MAGIC, len(entries) + len(footer)) + entries + footer


def compression_of(head: bytes) -> str | None:
    """The kind of compression of a file that starts with `head`, such as "gzip"."""
    return next((kind for kind, magic in _MAGICS.items() if re.match(magic, head)), None)


def peek(chunks: Iterable[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """The first `size` bytes, and all the chunks from the start, none of them empty."""
    rest, head = filter(None, chunks), b""
    while len(head) < size and (chunk := next(rest, None)):
        head += chunk
    return head[:size], chain(iter([head] if head else []), rest)


def sniff(chunks: Iterable[bytes], label: str) -> tuple[str, Iterator[bytes]]:
    """A shard's kind, "tar", "zstd", "gzip", "npy" or "npz", and its whole stream."""
    head, whole = peek(chunks, tar.RECORD)
    if tar.is_header(head):
        return "tar", whole
    if head.startswith(b"\x93NUMPY"):
        return "npy", whole
    kind = compression_of(head) or "tar"
    if kind == "zip" and b".npy" in head:
        return "npz", whole
    if kind == "zip" and b"data.pkl" in head:
        raise DataError(f"{label} is a file of torch.save, which is a pickle. {PICKLE_REMEDY}")
    if kind not in ("tar", "zstd", "gzip"):
        raise DataError(
            f"{label} is a {kind} file. Repack it as .tar, .tar.zst or .tar.gz; "
            "or, if it holds text, make shards of that with `tokenstream write`."
        )
    return kind, whole


def decompressed(chunks: Iterable[bytes], label: str) -> Iterator[bytes]:
    """The plain bytes of a file that may be gzip, zstd, bzip2 or xz, in one member or many."""
    head, whole = peek(chunks, _LONGEST_MAGIC)
    kind = compression_of(head)
    return decompress_stream(whole, kind, label) if kind else whole


def decompress_stream(
    chunks: Iterable[bytes],
    kind: str,
    label: str,
    on_frame: Callable[[Frame], None] | None = None,
) -> Iterator[bytes]:
    """The plain bytes of a zstd, gzip, bzip2 or xz stream, in bounded chunks.

    Any other `kind` passes through. `on_frame` is told of each zstd frame, before its last chunk.
    """
    try:
        if kind == "zstd":
            yield from _zstd_chunks(ChunkReader(chunks), label, on_frame)
        elif kind == "gzip":
            yield from _gzip_chunks(iter(chunks), label)
        elif kind in ("bzip2", "xz"):
            yield from _bzip2_or_xz_chunks(chunks, kind, label)
        else:
            yield from chunks
    except (zstandard.ZstdError, zlib.error) as error:
        raise _damaged(label, f"does not decompress ({error})") from None


def _zstd_chunks(
    stream: ChunkReader, label: str, on_frame: Callable[[Frame], None] | None
) -> Iterator[bytes]:
    # Walking the frame's blocks bounds each step's output: a block holds at most 128 KiB.
    decompressor = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW)
    plain = 0

    def read(size: int) -> bytes:
        data = stream.read(size)
        if len(data) < size:
            raise _damaged(label, f"is cut short inside a zstd frame, at byte {stream.position:,}")
        return data

    while magic := stream.read(4):
        if _SKIPPABLE_MAGIC.match(magic):
            size = int.from_bytes(read(4), "little")
            limits.INDEX.check(size, f"{label}: the skippable frame at byte {stream.position:,}")
            if not stream.skip(size):
                read(1)  # which says where it is cut
            continue
        if magic != _ZSTD_MAGIC:
            raise _damaged(label, f"has no zstd frame at byte {stream.position - len(magic):,}")
        start, plain_start = stream.position - len(magic), plain
        head = magic + read(1)
        has_checksum = head[4] & 0b100
        parts = [head + read(zstandard.frame_header_size(head) - len(head))]
        frame = decompressor.decompressobj(write_size=_OUTPUT_STEP)
        last, empty_blocks = False, 0
        while not last:
            block_header = read(3)
            bits = int.from_bytes(block_header, "little")  # From the lowest: last, type (2), size.
            last = bool(bits & 1)
            empty_blocks = 0 if bits else empty_blocks + 1
            if empty_blocks > _MOST_EMPTY_BLOCKS:
                raise _damaged(label, f"has zeros in a zstd frame, at byte {stream.position:,}")
            repeats_one_byte = (bits >> 1) & 0b11 == 1
            parts += block_header, read(1 if repeats_one_byte else bits >> 3)
            if last and has_checksum:
                parts.append(read(4))
            if last or len(parts) > 16:
                data = frame.decompress(b"".join(parts))
                parts = []
                plain += len(data)
                if last and not frame.eof:
                    raise zstandard.ZstdError("a frame does not end")
                if last and on_frame:
                    on_frame(Frame(start, stream.position, plain_start, plain))
                yield data


def _gzip_chunks(chunks: Iterator[bytes], label: str) -> Iterator[bytes]:
    member, zeros = zlib.decompressobj(wbits=31), 0
    for chunk in chunks:
        for start in range(0, len(chunk), _GZIP_INPUT_STEP):
            data = chunk[start : start + _GZIP_INPUT_STEP]
            while data:
                if member.eof:
                    zeros += len(data)
                    if not (data := data.lstrip(b"\0")):
                        limits.PADDING.check(zeros, f"{label}: the stretch of zeros after its end")
                        break
                    member, zeros = zlib.decompressobj(wbits=31), 0
                yield member.decompress(data, _OUTPUT_STEP)
                data = member.unused_data if member.eof else member.unconsumed_tail
    if not member.eof:
        raise _damaged(label, "is cut short inside its gzip stream")


def _bzip2_or_xz_chunks(chunks: Iterable[bytes], kind: str, label: str) -> Iterator[bytes]:
    # bz2.open and lzma.open would take a damaged later member for the end of the file.
    member: bz2.BZ2Decompressor | lzma.LZMADecompressor | None = None
    try:
        for data in chunks:
            while data or (member and not member.needs_input):
                if member is None:
                    member = bz2.BZ2Decompressor() if kind == "bzip2" else lzma.LZMADecompressor()
                yield member.decompress(data, _OUTPUT_STEP)
                data = member.unused_data  # Empty until the member ends.
                if member.eof:
                    member = None
    except (lzma.LZMAError, OSError) as error:
        raise DamagedError(f"{label} holds damaged {kind} data ({error}). Copy it again.") from None
    if member:
        raise DamagedError(f"{label} ends in the middle of its {kind} data. Copy it again.")


def _damaged(label: str, cause: str) -> DamagedError:
    return damaged(f"{label} {cause}", "Restore the file from a copy, or write it again.")
