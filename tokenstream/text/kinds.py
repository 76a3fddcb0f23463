"""What kind of file an input is, by its name or by how it starts."""

import csv
import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress

from tokenstream.errors import DataError
from tokenstream.formats import text
from tokenstream.text.records import BadRecord, find_columns
from tokenstream.text.tables import DELIMITERS

log = logging.getLogger("tokenstream")

BY_EXTENSION = {
    **dict.fromkeys(("json", "jsonl", "ndjson", "jsonlines", "jl"), "json"),
    **dict.fromkeys(("csv", "tsv", "tab"), "csv"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
}

_PROSE_EXTENSIONS = ("txt", "text", "md", "rst")
# What follows the extension in "a.csv.gz", "a.csv.001" and "a.csv.part2".
_AFTER_THE_EXTENSION = re.compile(r"(\.(gz|zst|zstd|bz2|xz|(part[-_]?)?\d+))+$")
_SAMPLE_LINES = 20
_SAMPLE_CHARACTERS = 100_000  # Under the csv module's default limit on a field.
_OPENS_LIKE_JSON = re.compile(r'\s*(\[\s*){0,2}\{\s*"|\s*\[\s*"')
_CONTROL = re.compile("[\0-\x08\x0e-\x19]")
_NOT_TEXT = re.compile("[\0-\x08\x0e-\x1a\ufffd]")
_NAME_THE_ENCODING = "name its encoding, as in encoding='utf-16-le' or 'utf-8' (--encoding)"

_UNPACK = "Unpack it, and pass what it holds"
_EXPORT = "Export it as JSON Lines, CSV or Parquet"
_EXTRACT = "Save its text as plain text"
_LEAVE_OUT = "Leave it out with a pattern such as 'folder/**/*.txt'"
# How a file starts, what it then is, and what to do. The first that matches counts.
_OTHER_KINDS = [
    (rb"version https://git-lfs\S+\s+oid ", "a Git LFS pointer", "Fetch the data: git lfs pull"),
    (rb"/annex/objects/\S+\s*\Z", "a git-annex pointer", "Fetch the data: git annex get"),
    (
        rb"PK\x03\x04.*(\[Content_Types\]|_rels/|docProps/|xl/|mimetypeapplication/)"
        rb"|\xd0\xcf\x11\xe0\xa1\xb1",
        "a spreadsheet or an office document",
        "Save it as CSV or plain text",
    ),
    (rb"PK\x03\x04", "a zip archive", _UNPACK),
    (rb".{257}ustar(\x0000|  \0)", "a tar archive", _UNPACK),
    (rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07", "a 7z or RAR archive", _UNPACK),
    (rb"\x04\x22\x4d\x18|\xff\x06\0\0sNaPpY", "compressed with LZ4 or Snappy", _UNPACK),
    (
        rb"ARROW1\0\0|\xff\xff\xff\xff...\0",
        "an Arrow or Feather file",
        "Export it as Parquet, or load it in Python and pass the data set to ts.tokenize",
    ),
    (rb"SQLite format 3\0", "an SQLite database", _EXPORT),
    (rb"Obj\x01", "an Avro file", _EXPORT),
    (rb"ORC[\0-\x1f].*\0", "an ORC file", _EXPORT),
    (rb"\x89HDF\r\n", "an HDF5 file", _EXPORT),
    (rb"\x80[\x04\x05]\x95", "a Python pickle", _EXPORT),
    (rb"\x93NUMPY", "a NumPy array", "Store token ids with ts.ShardWriter"),
    (rb"%PDF-\d", "a PDF document", _EXTRACT),
    (rb"\{\\rtf1", "an RTF document", _EXTRACT),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a.*\0", "an image", _LEAVE_OUT),
    (rb"RIFF....(WAVE|AVI )|fLaC\0|OggS\0|ID3[\x02-\x04]|\0...ftyp", "audio or video", _LEAVE_OUT),
]
_OTHER_KIND = re.compile(
    b"|".join(b"(?P<k%d>%s)" % (n, kind[0]) for n, kind in enumerate(_OTHER_KINDS)), re.DOTALL
)
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html|\?xml)", re.IGNORECASE)


def by_name(file_name: str) -> str | None:
    return BY_EXTENSION.get(_extension(file_name))


def likely_delimiters(file_name: str) -> str:
    """The first is that of a table of one column, whose header shows none."""
    return "\t" + DELIMITERS if _extension(file_name) in ("tsv", "tab") else DELIMITERS


def refuse_other_kinds(head: bytes, kind: str | None, label: str) -> None:
    """Raise for a file of a kind that we know and do not read. `kind` is what it is said to be."""
    if kind == "text" and head.isascii() and b"\0" not in head:
        return
    if found := _OTHER_KIND.match(head):
        _, what, remedy = _OTHER_KINDS[int(str(found.lastgroup)[1:])]
        raise DataError(f"{label} is not text, JSON, CSV or Parquet: it is {what}. {remedy}.")
    if kind in ("json", "csv", "parquet") and _WEB_PAGE.match(head):
        raise DataError(
            f"{label} holds HTML or XML, such as the page of a download that failed. Fetch the "
            "data itself, or read this as it is with input_format='text' (--input-format)."
        )
    if kind == "parquet" and head.startswith(b"PARE"):
        raise DataError(f"{label} is encrypted Parquet. Export it without encryption.")
    if kind == "parquet" and len(head) > 4 and not head.startswith(b"PAR1") and b"\0" not in head:
        raise DataError(
            f"{label} is not Parquet. Name its format, as in input_format='json' (--input-format)."
        )


def check_is_text(head: bytes, encoding: str | None, label: str) -> None:
    """Raise for binary data, and warn where the encoding is in doubt."""
    read_as = text.encoding_of(head, encoding)
    start = head.decode(read_as, "replace")
    # One stray NUL does not make it binary: some exports leave them in text.
    if "\0" in start and len(_NOT_TEXT.findall(start)) > len(start) / 8:
        raise DataError(
            f"{label} is not text, JSON, CSV or Parquet. Unpack or export it as one of those, "
            "or leave it out with a pattern such as 'folder/**/*.txt'. If it is text, "
            f"{_NAME_THE_ENCODING}."
        )
    if encoding is not None:
        return
    if read_as.endswith(("-le", "-be")):
        doubt = "it has no byte order mark, and one of its first two bytes is zero"
    elif read_as == "utf-8" and _CONTROL.search(start):
        doubt = "it holds control characters, as UTF-16 with no byte order mark would"
    else:
        return
    log.warning("%s is read as %s: %s. To be sure, %s.", label, read_as, doubt, _NAME_THE_ENCODING)


def is_json_lines(start: str) -> bool:
    """Whether a text opens with a whole JSON object on one line."""
    try:
        return isinstance(json.loads(start.lstrip().partition("\n")[0]), dict)
    except (ValueError, RecursionError):
        return False


def by_content(start: str, file_name: str, named: Mapping[str, str]) -> tuple[str, bool]:
    """What a text looks like, "json", "csv" or "text", and whether it is sure to be that."""
    if _OPENS_LIKE_JSON.match(start):
        return "json", _opens_with_a_record(start, named)
    lines = start[:_SAMPLE_CHARACTERS].lstrip("\n").split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    may_be_prose = _extension(file_name) in _PROSE_EXTENSIONS
    for delimiter in sorted(DELIMITERS, key=lines[0].count, reverse=True):
        if delimiter not in lines[0]:
            break
        with suppress(csv.Error):
            header, *rows = filter(None, csv.reader(lines, delimiter=delimiter))
            widths = [len(row) for row in rows]
            if widths[:1] == [len(header)] and _names_columns(header, named):
                return "csv", len(header) > 1
            # The sample may end inside its last row.
            if set(widths[:-1] or widths) == {len(header)} and not may_be_prose:
                return "csv", False
    if not may_be_prose and _names_columns(re.split(f"[{DELIMITERS}]", lines[0]), named):
        return "csv", False
    return "text", True


def _opens_with_a_record(start: str, named: Mapping[str, str]) -> bool:
    with suppress(ValueError, RecursionError):
        first, _ = json.JSONDecoder().raw_decode(start.lstrip("[ \t\n"))
        if isinstance(first, dict):
            return "role" in first or _names_columns(list(first), named)
        return all(isinstance(item, str) for item in json.loads(start))
    return False


def _names_columns(names: list[str], named: Mapping[str, str]) -> bool:
    try:
        find_columns(names, named)
    except BadRecord:
        return False
    return True


def _extension(file_name: str) -> str:
    return _AFTER_THE_EXTENSION.sub("", file_name.lower()).rpartition(".")[2]
