"""An audio file's kind and length, from its header."""

import io
import re
from typing import IO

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
_HEAD_BYTES = 64
_ID3_HEADER_BYTES = 10
_UNKNOWN_FRAMES = 1 << 62


def true_extension(file: IO[bytes]) -> str | None:
    """The extension that a file's content calls for, whatever its name says."""
    file.seek(0)
    head = file.read(_HEAD_BYTES)
    tagged = head[:3] == b"ID3"
    if tagged:  # Tags come before flac too.
        tag_size = 0
        for byte in head[6:_ID3_HEADER_BYTES]:  # Each holds seven bits.
            tag_size = (tag_size << 7) + byte
        file.seek(_ID3_HEADER_BYTES + tag_size)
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
