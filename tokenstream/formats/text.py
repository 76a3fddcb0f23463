"""Text, lines and JSON records from files as people really save them.

Each function takes a binary stream or an iterable of byte chunks, and the `name` to give it in
errors. Compression and encoding are told by content, and memory stays bounded.
"""

import bz2
import codecs
import io
import json
import lzma
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, BinaryIO

from tokenstream.errors import DamagedError, DataError
from tokenstream.formats.compression import decompress_stream

ByteSource = BinaryIO | Iterable[bytes]

_CHUNK_BYTES = 1 << 20
_SNIFF_BYTES = 1024
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
}
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16, whose mark is a prefix of it.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]
# Files that were joined keep their byte order marks, and DOS tools end a file with Ctrl-Z.
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_LONGEST_LITERAL = 32


def read_text(
    source: ByteSource,
    name: str,
    *,
    encoding: str | None = None,
    remedy: str = "Save the file as UTF-8.",
) -> Iterator[str]:
    """The text in pieces, with every line ending as "\\n".

    A byte order mark decides the encoding. Without one it is `encoding`, or else UTF-8 or UTF-16.
    """
    head, chunks = peek(decompressed(source, name))
    encoding = encoding_of(head, encoding)
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    for chunk in chain(chunks, [b""]):
        try:
            text = newlines.decode(decoder.decode(chunk, not chunk), not chunk)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            raise DataError(
                f"{name}, line {line}: the byte 0x{error.object[error.start]:02x} is not valid "
                f"{error.encoding.upper()} ({error.reason}). {remedy}"
            ) from None
        line += text.count("\n")
        if text:
            yield text


def read_lines(
    source: ByteSource, name: str, *, encoding: str | None = None
) -> Iterator[tuple[int, str]]:
    """(line number, line) for every line, blank ones too, without its ending."""
    return enumerate(split_lines(read_text(source, name, encoding=encoding)), start=1)


def read_json_records(
    source: ByteSource, name: str, *, encoding: str | None = None
) -> Iterator[tuple[int, Any]]:
    """(line number, value) for each record of JSON Lines, a JSON array or indented JSON values."""
    return parse_json_records(read_text(source, name, encoding=encoding), name)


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


def parse_json_records(pieces: Iterable[str], name: str) -> Iterator[tuple[int, Any]]:
    cursor = _JsonCursor(iter(pieces), name)
    unwrap = not cursor.starts_with_lines_of_arrays()
    while first := cursor.next_character():
        if first == "[" and unwrap:
            yield from cursor.array()
        else:
            yield cursor.value()


class _JsonCursor:
    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces, self._name = pieces, name
        self._text, self._at, self._line = "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    def starts_with_lines_of_arrays(self) -> bool:
        if self.next_character() != "[":
            return False
        while len(self._text) < _CHUNK_BYTES and self._read_more():
            pass
        first, _, rest = self._text[self._at :].partition("\n")
        try:
            json.loads(first)
        except (ValueError, RecursionError):
            return False
        return rest.lstrip().startswith("[")

    def next_character(self) -> str:
        """Pass over white space. Returns "" at the end of the text."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._move_to(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def array(self) -> Iterator[tuple[int, Any]]:
        self._at += 1
        while self.next_character() not in ("]", ""):
            yield self.value()
            if self.next_character() == ",":
                self._at += 1
            elif self.next_character() not in ("]", ""):
                raise self._invalid("a comma is missing between two records")
        if not self.next_character():
            raise DamagedError(
                f"{self._name}, line {self._line}: the file ends before its closing ']'. "
                "It was cut short: copy or export it again."
            )
        self._at += 1

    def value(self) -> tuple[int, Any]:
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                near_end = error.pos > len(self._text) - _LONGEST_LITERAL
                if (near_end or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                raise self._invalid(self._explain(error)) from None
            except (ValueError, RecursionError) as error:
                raise self._invalid(str(error)) from None
            if end <= len(self._text) - _LONGEST_LITERAL or not self._read_more():
                line = self._line
                self._move_to(end)
                return line, value

    def _explain(self, error: json.JSONDecodeError) -> str:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        if self._text[error.pos : error.pos + 1] == "\n":
            cause = "the line ends inside a string"
        elif not self._text[error.pos :].strip():
            return "the file ends inside this record"
        line = self._line + self._text.count("\n", self._at, error.pos)
        where = "" if line == self._line else f", on line {line}"
        excerpt = self._text[max(self._at, error.pos - 20) : error.pos + 20]
        return f"{cause[0].lower()}{cause[1:]}{where}, near {excerpt!r}"

    def _invalid(self, cause: str) -> DataError:
        return DataError(
            f"{self._name}, line {self._line}: not valid JSON ({cause}). Mend or remove the record."
        )

    def _move_to(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        """At least double what is left, so that a long record is not parsed over and over."""
        wanted, pieces = len(self._text) - self._at, []
        for piece in self._pieces:
            pieces.append(piece)
            wanted -= len(piece)
            if wanted < 0:
                break
        if pieces:
            self._text, self._at = "".join([self._text[self._at :], *pieces]), 0
        return bool(pieces)


def encoding_of(head: bytes, stated: str | None = None) -> str:
    """The encoding of text that starts with `head`."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if stated:
        return stated
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) <= len(head) / 64:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def compression_of(head: bytes) -> str | None:
    return next((kind for kind, magic in _COMPRESSIONS.items() if re.match(magic, head)), None)


def decompressed(source: ByteSource, name: str) -> Iterator[bytes]:
    """The plain bytes of a file that may be gzip, zstd, bzip2 or xz, in one member or many."""
    if hasattr(source, "read"):
        source = iter(partial(source.read, _CHUNK_BYTES), b"")
    head, chunks = peek(source)
    kind = compression_of(head)
    if kind in ("bzip2", "xz"):
        return _unpack(chunks, kind, name)
    return decompress_stream(chunks, kind, name) if kind else chunks


def peek(source: Iterable[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The first bytes, and all the chunks from the start, none of them empty."""
    chunks, head = filter(None, source), b""
    while len(head) < _SNIFF_BYTES and (chunk := next(chunks, None)):
        head += chunk
    return bytes(head[:_SNIFF_BYTES]), chain(iter([head] if head else []), chunks)


def _unpack(chunks: Iterator[bytes], kind: str, name: str) -> Iterator[bytes]:
    # bz2.open and lzma.open would take a damaged later member for the end of the file.
    decoder: bz2.BZ2Decompressor | lzma.LZMADecompressor | None = None
    try:
        for data in chunks:
            while data or (decoder and not decoder.needs_input):
                if decoder is None:
                    decoder = bz2.BZ2Decompressor() if kind == "bzip2" else lzma.LZMADecompressor()
                yield decoder.decompress(data, _CHUNK_BYTES)
                data, decoder = (decoder.unused_data, None) if decoder.eof else (b"", decoder)
    except (lzma.LZMAError, OSError) as error:
        raise DamagedError(f"{name} holds damaged {kind} data ({error}). Copy it again.") from None
    if decoder:
        raise DamagedError(f"{name} ends in the middle of its {kind} data. Copy it again.")
