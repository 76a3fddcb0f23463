"""The records in one input file, whatever its format."""

import codecs
import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, groupby
from typing import Any

from tokenstream.errors import DataError
from tokenstream.formats import compression, text
from tokenstream.formats.json_records import parse_json_records
from tokenstream.storage import FileInfo, Storage, urls
from tokenstream.text import tables
from tokenstream.text.records import check_columns

_INPUT_FORMATS = ("text", "json", "csv", "parquet")
_SPLITS = ("file", "paragraph", "line")
_QUOTINGS = ("csv", "none")
_NOTED_IF_GIVEN = ("key_column", "delimiter", "quoting")
_MAX_DOCUMENT_CHARACTERS = 100_000_000
_HEAD_BYTES = 1024
_NOT_UTF8 = "Save the file as UTF-8, or name its encoding, as in encoding='cp1252' (--encoding)."
_NOT_TEXT = re.compile("[\0-\x08\x0e-\x1a\ufffd]")
_COMPRESSED = re.compile(r"\.(gz|zst|zstd|bz2|xz)$")
_BY_EXTENSION = {
    **dict.fromkeys(("json", "jsonl", "ndjson", "jsonlines", "jl"), "json"),
    **dict.fromkeys(("csv", "tsv", "tab"), "csv"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    columns: Mapping[str, str]
    meta: list[str]
    input_format: str | None
    encoding: str | None
    split: str
    separator: str | None
    key_column: str | None = None
    delimiter: str | None = None
    quoting: str | None = None

    def identity(self) -> dict[str, Any]:
        """What a data set notes of them. One of release 0.1 has no entry for the last three."""
        unset = [name for name in _NOTED_IF_GIVEN if getattr(self, name) is None]
        return {name: value for name, value in asdict(self).items() if name not in unset}


def read_options(
    columns: Mapping[str, str] | None,
    meta: str | Sequence[str],
    input_format: str | None,
    encoding: str | None,
    split: str,
    separator: str | None,
    *,
    key_column: str | None = None,
    delimiter: str | None = None,
    quoting: str | None = None,
) -> ReadOptions:
    """The options, checked and in one spelling."""
    input_format = _BY_EXTENSION.get(str(input_format), input_format)
    if input_format not in (None, *_INPUT_FORMATS):
        raise ValueError(f"input_format must be one of {_INPUT_FORMATS}, not {input_format!r}")
    if split not in _SPLITS:
        raise ValueError(f"split must be one of {_SPLITS}, not {split!r}")
    if separator is not None and (not separator or split != "file"):
        raise ValueError("separator must hold some text, and cannot be combined with split")
    if delimiter in ("tab", "\\t"):  # A real tab is hard to type in a shell.
        delimiter = "\t"
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ValueError(f"delimiter must be one character, or 'tab', not {delimiter!r}")
    if quoting not in (None, *_QUOTINGS):
        raise ValueError(f"quoting must be one of {_QUOTINGS}, not {quoting!r}")
    try:
        encoding = encoding and codecs.lookup(encoding).name
    except LookupError:
        raise ValueError(f"encoding must be a name such as 'cp1252', not {encoding!r}") from None
    return ReadOptions(
        columns=check_columns(columns),
        meta=[meta] if isinstance(meta, str) else list(meta),
        input_format=input_format,
        encoding=encoding,
        split=split,
        separator=separator,
        key_column=key_column,
        delimiter=delimiter,
        quoting=quoting,
    )


class FileRecords:
    """Iterates (place, record), where the place is such as "line 7"."""

    def __init__(self, file: FileInfo, storage: Storage, options: ReadOptions) -> None:
        self._file, self._storage, self._options = file, storage, options
        self.label = urls.redact(file.url)
        self.bytes_read = 0.0

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        options, label = self._options, self.label
        kind = options.input_format or _format_by_name(urls.name(self._file.url))
        stored_head, stored = compression.peek(self._chunks(), _HEAD_BYTES)
        head, chunks = compression.peek(compression.decompressed(stored, label), _HEAD_BYTES)
        if kind == "parquet" or head.startswith(b"PAR1\x15"):
            yield from self._parquet(chunks if compression.compression_of(stored_head) else None)
            return
        if _is_binary(head, options.encoding):
            raise DataError(
                f"{label} is not text, JSON, CSV or Parquet. Unpack or export it as one of those, "
                "or leave it out with a pattern such as 'folder/**/*.txt'. If it is text, name "
                "its encoding, as in encoding='utf-16-le' (--encoding)."
            )
        pieces = text.read_text(chunks, label, encoding=options.encoding, remedy=_NOT_UTF8)
        first = next(pieces, "")
        pieces = chain([first], pieces)
        numbered: Iterable[tuple[int, Any]]
        if kind == "json" or (kind is None and _is_json_lines(first)):
            numbered = parse_json_records(pieces, label)
        elif kind == "csv":
            numbered = tables.read_csv(text.split_lines(pieces), label, options.columns)
        else:
            numbered = self._documents(pieces)
        for line, record in numbered:
            yield f"line {line}", record

    def _chunks(self) -> Iterator[bytes]:
        for chunk in self._storage.stream(self._file.url):
            self.bytes_read += len(chunk)
            yield chunk

    def _parquet(self, unpacked: Iterator[bytes] | None) -> Iterator[tuple[str, Any]]:
        # Parquet is read from its end, so a compressed file is unpacked to disk first.
        with tempfile.TemporaryFile() if unpacked else self._storage.open(self._file.url) as file:
            for chunk in unpacked or ():
                file.write(chunk)
            rows = tables.read_parquet(file, self.label, self._options.columns, self._options.meta)
            for row, total, record in rows:
                self.bytes_read = self._file.size * row / total
                yield f"row {row}", record

    def _documents(self, pieces: Iterator[str]) -> Iterator[tuple[int, str]]:
        split, separator = self._options.split, self._options.separator
        lines = enumerate(text.split_lines(pieces), start=1)
        if separator:
            yield from self._between(pieces, separator)
        elif split == "line":
            yield from ((number, line) for number, line in lines if line.strip())
        elif split == "paragraph":
            for blank, group in groupby(lines, key=lambda line: not line[1].strip()):
                if not blank:
                    number, first = next(group)
                    others = ("\n" + line for _, line in group)
                    yield number, self._joined(chain([first], others), number)
        else:
            yield 1, self._joined(pieces, 1)

    def _between(self, pieces: Iterator[str], separator: str) -> Iterator[tuple[int, str]]:
        line, rest = 1, ""
        for piece in chain(pieces, [separator]):
            *documents, rest = self._joined([rest, piece], line).split(separator)
            for document in documents:
                if document.strip():
                    yield line, document.strip("\n")
                line += document.count("\n") + separator.count("\n")

    def _joined(self, pieces: Iterable[str], line: int) -> str:
        kept, size = [], 0
        for piece in pieces:
            kept.append(piece)
            size += len(piece)
            if size > _MAX_DOCUMENT_CHARACTERS:
                raise DataError(
                    f"{self.label}, line {line}: a document of over {_MAX_DOCUMENT_CHARACTERS:,} "
                    "characters. Cut the file up with split='paragraph' or 'line' (--split), or "
                    "with separator= (--separator)."
                )
        return "".join(kept)


def _format_by_name(file_name: str) -> str | None:
    extension = _COMPRESSED.sub("", file_name.lower()).rpartition(".")[2]
    return _BY_EXTENSION.get(extension)


def _is_binary(head: bytes, encoding: str | None) -> bool:
    """One stray NUL does not make it so: some exports leave them in text."""
    start = head.decode(text.encoding_of(head, encoding), "replace")
    return "\0" in start and len(_NOT_TEXT.findall(start)) > len(start) / 8


def _is_json_lines(start: str) -> bool:
    """Whether a file with no telling name opens with a whole JSON object on one line."""
    try:
        return isinstance(json.loads(start.lstrip().partition("\n")[0]), dict)
    except (ValueError, RecursionError):
        return False
