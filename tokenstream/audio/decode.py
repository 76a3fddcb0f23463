"""The samples of the part of an audio file that a manifest line describes."""

import functools
import io
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tokenstream.errors import DamagedError, DataError, require

Samples = NDArray[np.float32]

# A duration this close to the file's is the whole file, rounded. Cutting there would lose speech.
_ROUNDING_SECONDS = 0.1
# NeMo's rule: a duration this close to the file's means that the offset was applied already.
_ALREADY_CUT_SECONDS = 0.2
_SHORTFALL_SECONDS = 0.5
# An mp3 frame borrows bits from those before it, so the first few after a seek come out silent.
_MP3_LEAD_IN_SECONDS = 2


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
            start, frames = _frames_to_read(file.frames, rate, offset, duration)
            if start:
                lead_in = min(start, _MP3_LEAD_IN_SECONDS * rate) if file.format == "MP3" else 0
                file.seek(start - lead_in)
                file.read(lead_in, "float32")
            needs_conversion = file.channels != 1 or rate != sample_rate
            if room is not None and frames <= len(room) and not needs_conversion:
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


def _frames_to_read(file_frames: int, rate: int, offset: float, duration: float) -> tuple[int, int]:
    """The first frame and the number of frames to read."""
    if _is_whole_file(file_frames / rate, offset, duration):
        return 0, file_frames
    start = min(round(offset * rate), file_frames)
    return start, min(round(duration * rate), file_frames - start)


def _is_whole_file(file_seconds: float, offset: float, duration: float) -> bool:
    if not offset:
        return round(file_seconds - duration, 6) < _ROUNDING_SECONDS
    overrun = offset + duration - file_seconds
    as_long_as_the_file = abs(file_seconds - duration) <= _ALREADY_CUT_SECONDS
    return as_long_as_the_file and overrun > _ALREADY_CUT_SECONDS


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
