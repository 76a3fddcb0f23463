"""Records from CSV, TSV and Parquet."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import IO, Any

from tokenstream.errors import DamagedError, DataError, require
from tokenstream.text.records import BadRecord, column_named, columns_in_use, find_columns

log = logging.getLogger(__name__)

_DELIMITERS = ",\t;|"
_HEADER_WITHIN_LINES = 20
_DELIMITER_HINT = re.compile(r'"?sep=(.)"?', re.IGNORECASE)  # Excel writes and obeys this.
_MAX_FIELD_CHARACTERS = 2**31 - 1
_ROWS_AT_ONCE = 256


def read_csv(
    lines: Iterator[str], label: str, named: Mapping[str, str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """(line number, record) for each row that is not blank."""
    start = list(islice(lines, _HEADER_WITHIN_LINES))
    if not any(line.strip() for line in start) and len(start) < _HEADER_WITHIN_LINES:
        return
    above, delimiter, header = _find_header(start, label, named)
    if any(_holds_text(line) and not _DELIMITER_HINT.match(line) for line in start[:above]):
        log.warning("%s: the header is on line %d. Passing over what is above.", label, above + 1)
    used = find_columns(header, named).values()
    if repeated := [column for column in used if header.count(column) > 1]:
        raise DataError(f"{label} has two columns called {repeated[0]!r}. Rename one of them.")
    needed = max(map(header.index, used)) + 1
    csv.field_size_limit(_MAX_FIELD_CHARACTERS)
    body = (line + "\n" for line in chain(start[above + 1 :], lines))
    rows = csv.reader(
        body, delimiter=delimiter, strict=True, skipinitialspace=_is_spaced(start[above], delimiter)
    )
    line = above + 2
    try:
        for row in rows:
            repeats_header = len(header) > 1 and row == header  # As in files that were joined.
            if any(cell.strip() for cell in row) and not repeats_header:
                if len(row) < needed or any(cell.strip() for cell in row[len(header) :]):
                    raise DataError(
                        f"{label}, line {line}: {len(row)} fields where the header has "
                        f"{len(header)}. Put quotes around text that holds {delimiter!r} or a "
                        "line break."
                    )
                yield line, dict(zip(header, chain(row, [""] * len(header)), strict=False))
            line = above + 2 + rows.line_num
    except csv.Error as error:
        raise DataError(
            f"{label}, line {line}: not valid CSV ({error}). A field that starts with a quote "
            "must end with one, and quotes inside it must be doubled."
        ) from None


def _find_header(
    lines: list[str], label: str, named: Mapping[str, str]
) -> tuple[int, str, list[str]]:
    """The first line that names usable columns: its index, its delimiter and the names."""
    faults = []
    for index, line in enumerate(lines):
        if not _holds_text(line) or _DELIMITER_HINT.match(line):
            continue
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            try:
                find_columns(header, named)
            except BadRecord as fault:
                faults.append(f"line {index + 1}: {fault}")
            else:
                return index, delimiter, header
    raise DataError(f"{label}, {faults[0]}" if faults else f"{label} has no header line. Add one.")


def _holds_text(line: str) -> bool:
    return bool(line.strip(_DELIMITERS + ' "'))


def _is_spaced(header: str, delimiter: str) -> bool:
    return delimiter + " " in header


def read_parquet(
    file: IO[bytes], label: str, named: Mapping[str, str], meta: Sequence[str]
) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """(row number, rows in all, record), with only the columns that can matter."""
    arrow, parquet = require("pyarrow", "text"), require("pyarrow.parquet", "text")
    try:
        table = parquet.ParquetFile(file, buffer_size=1 << 22, page_checksum_verification=True)
        names = table.schema_arrow.names
        find_columns(names, named)
        wanted = columns_in_use(names, [*named.values(), *(column_named(m, names) for m in meta)])
        batches = table.iter_batches(_ROWS_AT_ONCE, columns=wanted, use_threads=False)
        records: Iterable[dict[str, Any]] = chain.from_iterable(b.to_pylist() for b in batches)
        total = table.metadata.num_rows
        row = 0
        for row, record in enumerate(records, start=1):
            yield row, max(row, total), record
    except BadRecord as fault:
        raise DataError(f"{label}: {fault}") from None
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DamagedError(f"{label} is not readable Parquet ({error}). Copy it again.") from None
    if row != total:
        raise DamagedError(f"{label} holds {row} of its {total} rows. Copy it again.")
