"""Audio files as bytes: their kind and length from the header, and their samples."""

from __future__ import annotations

import functools
import io
import re
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tokenstream.errors import DamagedError, DataError, require

Samples = NDArray[np.float32]

AUDIO_EXTENSIONS = frozenset(
    {"wav", "wave", "flac", "mp3", "ogg", "oga", "opus", "aif", "aiff", "au", "caf", "sph", "w64"}
    | {"m4a", "aac", "amr"}  # Known, so that the error is about decoding and not a missing file.
)

_SIGNATURES = [
    (re.compile(signature, re.DOTALL), extension)
    for signature, extension in [
        (rb"(RIFF|RIFX|RF64)....WAVE", "wav"),
        (rb"fLaC", "flac"),
        (rb"OggS.{24}OpusHead", "opus"),
        (rb"OggS", "ogg"),
        (rb"FORM....AIF[FC]", "aiff"),
        (rb"NIST_1A", "sph"),
        (rb"\.snd", "au"),
        (rb"caff", "caf"),
        (rb"riff\x2e\x91\xcf\x11", "w64"),
        (rb"....ftyp", "m4a"),
        (rb"\x1a\x45\xdf\xa3", "webm"),
        (rb"#!AMR", "amr"),
        (rb"\xff[\xf0\xf1\xf8\xf9]", "aac"),
        (rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", "mp3"),
    ]
]
# A duration this close to the file's is the whole file, rounded. Cutting there would lose speech.
_ROUNDING_SECONDS = 0.1
# NeMo's rule: a duration this close to the file's means that the offset was applied already.
_ALREADY_CUT_SECONDS = 0.2
_SHORTFALL_SECONDS = 0.5
# An mp3 frame borrows bits from those before it, so the first few after a seek come out silent.
_MP3_LEAD_IN_SECONDS = 2
_HEAD_BYTES = 64
_UNKNOWN_FRAMES = 1 << 62


def true_extension(file: IO[bytes]) -> str | None:
    """The extension that a file's content calls for, whatever its name says."""
    file.seek(0)
    head = file.read(_HEAD_BYTES)
    tagged = head[:3] == b"ID3"
    if tagged:  # Tags come before flac too.
        file.seek(10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10]))))
        head = file.read(_HEAD_BYTES)
    found = (extension for signature, extension in _SIGNATURES if signature.match(head))
    return next(found, "mp3" if tagged else None)


def header_duration(data: bytes | IO[bytes]) -> float | None:
    """Seconds of audio in a file, or None when soundfile is missing or cannot read it."""
    try:
        import soundfile
    except (ImportError, OSError):  # OSError: soundfile without its libsndfile
        return None
    source = io.BytesIO(data) if isinstance(data, bytes | memoryview) else data
    source.seek(0)
    try:
        with soundfile.SoundFile(source, "r") as file:
            return float(file.frames / file.samplerate) if file.frames < _UNKNOWN_FRAMES else None
    except soundfile.SoundFileError:
        return None


def shortfall(file_seconds: float, offset: float, duration: float | None) -> str | None:
    """What is wrong, if a file cannot hold the clip that a manifest line describes."""
    if duration and _is_whole_file(file_seconds, offset, duration):
        offset = 0.0
    return _shortfall(max(0.0, file_seconds - offset), offset, duration)


def decode(
    data: bytes | IO[bytes],
    sample_rate: int,
    offset: float,
    duration: float,
    room: Samples | None = None,
) -> Samples:
    """Mono samples at `sample_rate`, of the part of a file that a manifest line describes.

    Where they fit and need no conversion, they are decoded straight into the start of `room`.
    """
    soundfile = require("soundfile", "audio")
    source = io.BytesIO(data) if isinstance(data, bytes) else data
    try:
        with _forward_reader()(source, "r") as file:
            rate = file.samplerate
            start, frames = _span(file.frames, rate, offset, duration)
            if start:
                lead_in = min(start, _MP3_LEAD_IN_SECONDS * rate) if file.format == "MP3" else 0
                file.seek(start - lead_in)
                file.read(lead_in, "float32")
            if (
                room is not None
                and (file.channels, rate) == (1, sample_rate)
                and frames <= len(room)
            ):
                decoded = file.read(frames, out=room)
            else:
                decoded = file.read(frames, "float32")
    except soundfile.SoundFileError as error:
        cause = str(getattr(error, "error_string", error)).removeprefix("Error : ").rstrip(". ")
        raise DamagedError(f"the audio does not decode ({cause or 'no cause given'})") from None
    if fault := _shortfall(len(decoded) / rate, offset, duration):
        raise DataError(fault)
    samples: Samples = decoded
    if decoded.ndim > 1:  # NumPy's mean is slow along a short axis.
        samples = functools.reduce(np.add, decoded.T) / np.float32(decoded.shape[1])
    if rate != sample_rate:
        samples = require("soxr", "audio").resample(samples, rate, sample_rate)
    return samples


def _span(file_frames: int, rate: int, offset: float, duration: float) -> tuple[int, int]:
    """The first frame and the number of frames to read."""
    if _is_whole_file(file_frames / rate, offset, duration):
        return 0, file_frames
    start = min(round(offset * rate), file_frames)
    return start, min(round(duration * rate), file_frames - start)


def _is_whole_file(file_seconds: float, offset: float, duration: float) -> bool:
    if not offset:
        return round(file_seconds - duration, 6) < _ROUNDING_SECONDS
    overrun = offset + duration - file_seconds
    return abs(file_seconds - duration) <= _ALREADY_CUT_SECONDS < overrun


def _shortfall(seconds: float, offset: float, duration: float | None) -> str | None:
    if seconds and seconds >= (duration or 0.0) - _SHORTFALL_SECONDS:
        return None
    after = f" after the offset of {offset:g} s" if offset else ""
    return f"the audio has {seconds:g} s{after}" + (f", not {duration:g} s" if duration else "")


@functools.cache
def _forward_reader() -> Any:
    class ForwardReader(require("soundfile", "audio").SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            """soundfile would seek after each read, which in flac decodes frames again."""
            return False

    return ForwardReader
