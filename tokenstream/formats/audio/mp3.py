"""The length of an mp3 file.

An encoder states it in a first frame without audio, the Xing frame, which it cannot fill in on a
pipe. libsndfile then guesses the length from the first frame's size, and stops reading there.
"""

import re
import struct
from typing import IO, NamedTuple

from tokenstream.formats.audio.length import Length, Patch, id3_size, read_at

_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_MPEG_1 = 3
_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_KILOBITS_MPEG_1 = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_KILOBITS_MPEG_2 = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_DECODER_DELAY = 529  # samples, which the decoder drops from a file that has a Xing frame
_ID3_V1_BYTES = 128
_HEAD_BYTES = 4096
_HARMLESS_EXCESS_SECONDS = 0.5


class _Frame(NamedTuple):
    size: int
    samples: int
    rate: int
    xing_offset: int


class _Xing(NamedTuple):
    frames: int
    size: int  # of all the frames, in bytes; 0 if it is not stated
    delay: int
    padding: int


def length(file: IO[bytes], start: int, end: int) -> Length | None:
    head = read_at(file, start, _HEAD_BYTES)
    while skip := id3_size(head) or len(head) - len(head.lstrip(b"\0")):
        start += skip
        head = read_at(file, start, _HEAD_BYTES)
    if (first := _frame(head[:4])) is None:
        return None
    xing = _xing(head[first.xing_offset : first.size])
    audio_start = start + first.size if xing else start
    if xing and xing.frames:
        # Files that were joined with cat go on after the end that the first one states.
        joined = xing.size and _count_frames(read_at(file, start + xing.size, -1), first.rate) > 1
        if not joined:
            dropped = xing.delay + max(xing.padding, _DECODER_DELAY)
            return Length(xing.frames * first.samples - dropped, first.rate)
    data = read_at(file, audio_start, -1)
    count = _count_frames(data, first.rate)
    samples = count * first.samples
    if not xing:
        has_tag = data[-_ID3_V1_BYTES:].startswith(b"TAG")
        guess = int((end - _ID3_V1_BYTES * has_tag) / first.size * first.samples)
        if guess > samples + _HARMLESS_EXCESS_SECONDS * first.rate:
            return Length(samples, first.rate)
        if guess > samples - first.samples:
            return Length(guess, first.rate)  # Stored indexes hold it, and it cuts nothing off.
    patch = Patch(0, audio_start, _xing_frame(head[:4], count))
    return Length(samples - _DECODER_DELAY, first.rate, (patch,))


def _frame(header: bytes) -> _Frame | None:
    if len(header) < 4 or not _SYNC.match(header):
        return None
    version, rate_index = header[1] >> 3 & 3, header[2] >> 2 & 3
    is_mpeg_1, is_mono = version == _MPEG_1, header[3] >> 6 == 3
    kilobits = (_KILOBITS_MPEG_1 if is_mpeg_1 else _KILOBITS_MPEG_2)[header[2] >> 4]
    if not kilobits or rate_index == 3:
        return None
    rate, padding = _RATES[version][rate_index], header[2] >> 1 & 1
    if is_mpeg_1:
        samples, side_information = 1152, 17 if is_mono else 32
    else:
        samples, side_information = 576, 9 if is_mono else 17
    return _Frame(samples * kilobits * 125 // rate + padding, samples, rate, 4 + side_information)


def _xing(data: bytes) -> _Xing | None:
    if data[:4] not in (b"Xing", b"Info"):
        return None
    flags, at, values = int.from_bytes(data[4:8], "big"), 8, []
    for bit, size in enumerate((4, 4, 100, 4)):  # frames, bytes, a seek table, the quality
        size *= flags >> bit & 1
        values.append(int.from_bytes(data[at : at + size], "big"))
        at += size
    encoder = data[at : at + 24]
    gaps = int.from_bytes(encoder[21:], "big") if len(encoder) == 24 and encoder[0] else 0
    return _Xing(values[0], values[1], delay=gaps >> 12, padding=gaps & 0xFFF)


def _xing_frame(first_header: bytes, count: int) -> bytes:
    """One like the file's first frame, but with no checksum and at a bit rate that gives room."""
    _, version, rates, channels = first_header
    header = bytes([0xFF, version | 1, 0x90 | rates & 0x0C, channels])
    frame = _frame(header)
    assert frame is not None
    stated = header.ljust(frame.xing_offset, b"\0") + struct.pack(">4sII", b"Xing", 1, count)
    return stated.ljust(frame.size, b"\0")


def _count_frames(data: bytes, rate: int) -> int:
    """Tags and junk between the frames are passed over, as the decoder does."""
    count = at = 0
    in_step = True
    while at < len(data):
        frame = _frame(data[at : at + 4])
        if frame and frame.rate == rate and at + frame.size <= len(data):
            # Junk can look like one frame, so there the next one has to follow.
            in_step = in_step or _frame(data[at + frame.size : at + frame.size + 4]) is not None
            if in_step:
                count += 1
                at += frame.size
                continue
        in_step = False
        sync = _SYNC.search(data, at + max(1, id3_size(data[at : at + 10])))
        at = sync.start() if sync else len(data)
    return count
