"""The length of flac, and of Vorbis and Opus in Ogg."""

import struct
from collections.abc import Iterator
from typing import IO

from tokenstream.formats.audio.length import Length, read_at

_PAGE = struct.Struct("<4s2xqI8xB")  # "OggS", the position at its end, its stream, its segments
_LARGEST_PAGE = 65_307
_OPUS_RATES = (8000, 12_000, 16_000, 24_000, 48_000)
_OPUS_CLOCK = 48_000
_LONGEST_PAGE_SECONDS = 10


def flac(file: IO[bytes], start: int, end: int) -> Length | None:
    """None for one that was written to a pipe, which states 0."""
    (bits,) = struct.unpack(">Q", read_at(file, start + 18, 8))
    frames = bits % (1 << 36)
    return Length(frames, bits >> 44) if frames else None


def ogg(file: IO[bytes], start: int, end: int) -> Length | None:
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
