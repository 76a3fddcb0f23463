"""The length of flac, and of Vorbis and Opus in Ogg."""

import io
import re
import struct
from collections.abc import Iterator
from itertools import pairwise
from typing import IO

from tokenstream.formats.audio.length import Length, read_at

_PAGE = struct.Struct("<4s2xqI8xB")  # "OggS", the position at its end, its stream, its segments
_LARGEST_PAGE = 65_307
_OPUS_RATES = (8000, 12_000, 16_000, 24_000, 48_000)
_OPUS_CLOCK = 48_000
_LONGEST_PAGE_SECONDS = 10
_FIRST_PAGE, _LATER_PAGE = b"OggS\0\2", re.compile(b"OggS\0[\0\1\4\5]")
_SEAM_WITHIN_BYTES = 4 << 20


def flac(file: IO[bytes], start: int, end: int) -> Length | None:
    """None for one that was written to a pipe, which states 0."""
    (bits,) = struct.unpack(">Q", read_at(file, start + 18, 8))
    frames = bits % (1 << 36)
    return Length(frames, bits >> 44) if frames else None


def ogg(file: IO[bytes], start: int, end: int) -> Length | None:
    if not (parts := joined_parts(file, start, end)):
        return _one_ogg(file, start, end)
    lengths = [found for part in parts if (found := _one_ogg(io.BytesIO(part), 0, len(part)))]
    if len(lengths) < len(parts):
        return None
    rate = lengths[0].rate
    return Length(sum(length.frames * rate // length.rate for length in lengths), rate)


def joined_parts(file: IO[bytes], start: int, end: int) -> list[bytes]:
    """The Ogg files that were joined end to end to make this one. Empty if it is only one.

    A long file is read through only if its last page is of a stream that its start lacks.
    """
    data = read_at(file, start, _SEAM_WITHIN_BYTES)
    if start + len(data) < end:
        tail = read_at(file, end - _LARGEST_PAGE, _LARGEST_PAGE)
        last_stream = tail.rpartition(b"OggS\0")[2][9:13]
        if _seams(data) or last_stream not in data[:_LARGEST_PAGE]:
            data = read_at(file, start, end - start)
    seams = _seams(data)
    return [data[a:b] for a, b in pairwise([0, *seams, len(data)])] if seams else []


def _seams(data: bytes) -> list[int]:
    """Where a first page follows a later one. Streams that play together all begin at the start."""
    seams, at = [], 0
    while later := _LATER_PAGE.search(data, at):
        if (at := data.find(_FIRST_PAGE, later.end())) < 0:
            break
        seams.append(at)
    return seams


def _one_ogg(file: IO[bytes], start: int, end: int) -> Length | None:
    head = read_at(file, start, 4 * _LARGEST_PAGE)
    _, _, stream, segments = _PAGE.unpack_from(head)
    packet = head[_PAGE.size + segments :]
    if packet.startswith(b"OpusHead"):
        skipped, stated_rate = struct.unpack_from("<HI", packet, 10)
        clock = _OPUS_CLOCK
        rate = next((rate for rate in _OPUS_RATES if rate >= stated_rate), clock)
    elif packet.startswith(b"\x01vorbis"):
        (rate,) = struct.unpack_from("<I", packet, 12)
        clock, skipped = rate, 0
    else:
        return None
    first = next(_positions(head, stream), 0)
    if first > _LONGEST_PAGE_SECONDS * clock:  # It may be a part cut from a longer stream.
        return None
    tail = read_at(file, max(start, end - 2 * _LARGEST_PAGE), 2 * _LARGEST_PAGE)
    last = max(_positions(tail, stream), default=0)
    return Length((last - skipped) * rate // clock, rate)


def _positions(data: bytes, stream: int) -> Iterator[int]:
    """Where in the audio each of the stream's whole pages ends."""
    at = data.find(b"OggS")
    while 0 <= at <= len(data) - _PAGE.size:
        _, position, its_stream, segments = _PAGE.unpack_from(data, at)
        body = at + _PAGE.size + segments
        page_end = body + sum(data[at + _PAGE.size : body])
        if its_stream == stream and position > 0 and page_end <= len(data):
            yield position
        at = data.find(b"OggS", at + 1)
