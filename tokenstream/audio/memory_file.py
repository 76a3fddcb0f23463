"""A way for libsndfile to read flac in memory without the GIL.

It reads a Python file through callbacks, some 80 for a few seconds of sound. Each takes the GIL, so
decoding threads wait for one another. It reads a descriptor by itself.
"""

import io
import os
from contextlib import suppress
from typing import IO

_LARGEST_BYTES = 4 << 20  # A clip is most likely a small part of a larger file, not worth a copy.


class MemoryFile:
    """Holds one file's bytes at a time, for one thread, in the same pages."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        with suppress(AttributeError, OSError):  # Only Linux has them, and a sandbox may refuse.
            self._descriptor = os.memfd_create("tokenstream-clip")

    def lend(self, file: IO[bytes]) -> int | IO[bytes]:
        """A descriptor with the bytes of `file`, for the caller to close. Failing that, `file`."""
        if self._descriptor is None or not isinstance(file, io.BytesIO):
            return file
        data = file.getvalue()
        # Not every kind: after an ID3 tag, libsndfile finds other samples through a descriptor.
        if not data.startswith(b"fLaC") or len(data) > _LARGEST_BYTES:
            return file
        with suppress(OSError):  # Limits on the size and number of files apply here too.
            if os.pwrite(self._descriptor, data, 0) == len(data):
                os.ftruncate(self._descriptor, len(data))
                os.lseek(self._descriptor, 0, os.SEEK_SET)
                # libsndfile closes what it fails to open, even if told not to.
                return os.dup(self._descriptor)
        return file

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
