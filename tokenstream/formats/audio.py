"""Audio files as bytes: their length from the header, and their samples."""

from __future__ import annotations

import io

AUDIO_EXTENSIONS = frozenset(
    {"wav", "wave", "flac", "mp3", "ogg", "oga", "opus", "aif", "aiff", "au", "caf", "sph", "w64"}
)


def header_duration(data: bytes) -> float | None:
    """Seconds of audio in a file, or None when soundfile is missing or cannot read it."""
    try:
        import soundfile
    except (ImportError, OSError):  # OSError: soundfile without its libsndfile
        return None
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            return float(file.frames / file.samplerate)
    except soundfile.SoundFileError:
        return None
