"""Text and lines from a file's chunks of bytes, compressed or not, in bounded memory."""

import io
import json
from collections.abc import Iterable, Iterator
from typing import Any

from tokenstream.errors import DataError
from tokenstream.formats.chunks import ChunkReader
from tokenstream.formats.compression import decompressed, peek
from tokenstream.formats.limits import Limit

RECORD = Limit("TOKENSTREAM_MAX_RECORD_SIZE", 100_000_000)  # in characters
# What one number, list or other value inside a record counts for, as it takes that much memory.
VALUE_SIZE = 40

_PIECE_CHARACTERS = 1 << 20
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
            while size < _PIECE_CHARACTERS and (text := file.readline(_PIECE_CHARACTERS)):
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


def split_lines(pieces: Iterable[str], label: str = "The text") -> Iterator[str]:
    """Lines that end at "\\n" only: str.splitlines would also cut at U+2028 and form feeds."""
    limit = RECORD.value()
    begun: list[str] = []
    line, size = 1, 0
    for piece in pieces:
        parts = piece.split("\n")
        size += len(parts[0])
        if size > limit:
            raise too_long(f"{label}, line {line}", f"a line of over {limit:,} characters")
        *whole, rest = parts
        if whole:
            whole[0] = "".join([*begun, whole[0]])
            begun = []
            line, size = line + len(whole), len(rest)
            yield from whole
        begun.append(rest)
    if last := "".join(begun):
        yield last


def too_long(place: str, what: str, remedy: str = "Cut it up or remove it") -> DataError:
    """The error for a record that is past the limit `RECORD`."""
    return DataError(
        f"{place}: {what}, which is the limit. {remedy}, or raise the limit with the variable "
        f"{RECORD.variable}."
    )


class _ChunkFile(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._reader = ChunkReader(chunks)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._reader.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
