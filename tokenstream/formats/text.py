"""Text and lines from a file's chunks of bytes, compressed or not, in bounded memory."""

import io
import json
from collections.abc import Iterable, Iterator
from typing import Any

from tokenstream.errors import DataError
from tokenstream.formats.chunks import ChunkReader
from tokenstream.formats.compression import decompressed, peek

_PIECE_CHARACTERS = 1 << 20
_LONGEST_UNCUT_LINE = 1 << 24
# What json.detect_encoding answers for a byte order mark, and for nothing else.
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")


def read_text(
    chunks: Iterable[bytes],
    label: str,
    *,
    encoding: str | None = None,
    remedy: str = "Save the file as UTF-8.",
) -> Iterator[str]:
    """The text in pieces, with every line ending as "\\n". `label` names the file in errors."""
    head, plain = peek(decompressed(chunks, label), 4)
    file = io.TextIOWrapper(io.BufferedReader(_ChunkFile(plain)), encoding_of(head, encoding))
    line = 1
    while True:
        # By lines, since a read() that fails drops the text that tells the error's line number.
        lines, size = [], 0
        try:
            while size < _PIECE_CHARACTERS and (text := file.readline(_LONGEST_UNCUT_LINE)):
                lines.append(text)
                size += len(text)
        except UnicodeDecodeError as error:
            line += "".join(lines).count("\n") + error.object[: error.start].count(b"\n")
            raise DataError(
                f"{label}, line {line}: the byte 0x{error.object[error.start]:02x} is not valid "
                f"{error.encoding.upper()} ({error.reason}). {remedy}"
            ) from None
        except UnicodeError as error:  # "utf-16" was stated, and there is no byte order mark.
            raise DataError(f"{label}, line {line}: {error}. {remedy}") from None
        if not lines:
            return
        piece = "".join(lines)
        line += piece.count("\n")
        yield piece


def encoding_of(head: bytes, stated: str | None = None) -> str:
    """The encoding of text that starts with `head`.

    One encoding is stated for many files, so a file's own byte order mark comes before it.
    """
    detected = json.detect_encoding(head)
    return stated if stated and detected not in _MARKED_ENCODINGS else detected


def split_lines(pieces: Iterable[str]) -> Iterator[str]:
    """Lines that end at "\\n" only: str.splitlines would also cut at U+2028 and form feeds."""
    begun: list[str] = []
    for piece in pieces:
        *whole, rest = piece.split("\n")
        if whole:
            whole[0] = "".join([*begun, whole[0]])
            begun = []
            yield from whole
        begun.append(rest)
    if last := "".join(begun):
        yield last


class _ChunkFile(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._reader = ChunkReader(chunks)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._reader.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
