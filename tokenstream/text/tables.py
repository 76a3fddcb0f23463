"""Records from CSV and TSV, also where several exports were joined into one file."""

import csv
import logging
import re
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from tokenstream.errors import DataError
from tokenstream.formats.text import RECORD, VALUE_SIZE, too_long
from tokenstream.text.quoting import infer_quoting
from tokenstream.text.records import BadRecord, find_columns, folded

log = logging.getLogger("tokenstream")

DELIMITERS = ",\t;|"

_ALWAYS_QUOTED = ",;"  # Text holds these so often that no table of it can do without quotes.
_MARK = "\ufeff"
_END_OF_FILE = "\x1a"  # DOS tools write it.
_FENCE = "```"  # Around a table that was copied from Markdown.
_HEADER_WITHIN_LINES = 20
_QUOTING_WITHIN_LINES = 5000
_LOOK_AHEAD_CHARACTERS = 4_000_000
_DELIMITER_HINT = re.compile(r'"?sep=(.)"?', re.IGNORECASE)  # Excel writes and obeys this.
_MAX_FIELD_CHARACTERS = 2**31 - 1
_BYTES_PER_CHARACTER = 4  # In the csv module's buffer.
_OPTIONS = "or say how the file is written with delimiter= and quoting= (--delimiter, --quoting)."


def read_csv(
    lines: Iterator[str],
    label: str,
    named: Mapping[str, str],
    *,
    delimiters: str = DELIMITERS,
    quoting: str | None = None,
) -> Iterator[tuple[int, dict[str, str]]]:
    """(line number, record) for each row that is not blank.

    The header tells which of `delimiters` is used, and the rows tell the `quoting` if it is None.
    """
    csv.field_size_limit(_MAX_FIELD_CHARACTERS)
    source = _Lines(lines)
    while start := source.peek(_HEADER_WITHIN_LINES):
        if not any(line.strip() for line in start):
            source.skip(len(start))
            continue
        try:
            header = _find_header(start, source.number + 1, named, delimiters)
        except BadRecord as fault:
            raise DataError(f"{label}, {fault}") from None
        source.skip(len(header.above) + 1)
        if any(_holds_text(line) and not _DELIMITER_HINT.match(line) for line in header.above):
            message = "%s: the header is on line %d. Passing over what is above."
            log.warning(message, label, source.number)
        yield from _Export(source, header, label, named, delimiters, quoting).records()


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    line: str
    above: list[str]


class _Lines:
    """Lines that can be looked at before they are taken, and put back."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines
        self._ahead: deque[str] = deque()
        self.number = 0  # Of the last one taken.
        self.at_end = False  # Whether `peek` has seen the last.

    def take(self) -> str | None:
        self.number += 1
        return self._ahead.popleft() if self._ahead else next(self._lines, None)

    def skip(self, count: int) -> None:
        for _ in range(count):
            self.take()

    def put_back(self, line: str) -> None:
        self._ahead.appendleft(line)
        self.number -= 1

    def peek(self, count: int) -> list[str]:
        """The next `count` lines, or fewer if they are very long."""
        lines: list[str] = []
        size = 0
        while len(lines) < count and size < _LOOK_AHEAD_CHARACTERS:
            if len(lines) == len(self._ahead):
                if (line := next(self._lines, None)) is None:
                    self.at_end = True
                    break
                self._ahead.append(line)
            lines.append(self._ahead[len(lines)])
            size += len(lines[-1])
        return lines


class _Export:
    """The rows below one header, up to the end of the file or the start of the next export."""

    def __init__(
        self,
        source: _Lines,
        header: _Header,
        label: str,
        named: Mapping[str, str],
        delimiters: str,
        quoting: str | None,
    ) -> None:
        self._source, self._header, self._label = source, header, label
        self._named, self._delimiters = named, delimiters
        is_quoted = header.delimiter in _ALWAYS_QUOTED or '"' in header.line
        self._quoting = quoting or ("csv" if is_quoted else None)
        self._is_spaced = header.delimiter + " " in header.line
        self._used = list(find_columns(header.names, named).values())
        self._row_line = 0
        self._row_size = 0  # The characters so far of the row that is being read.

    def records(self) -> Iterator[tuple[int, dict[str, str]]]:
        names, delimiter = self._header.names, self._header.delimiter
        if repeated := [column for column in self._used if names.count(column) > 1]:
            raise DataError(
                f"{self._label} has two columns called {repeated[0]!r}. Rename one of them."
            )
        needed = max(map(names.index, self._used)) + 1
        # Spreadsheets pad rows with empty cells, but a comma after a lone cell may be its text.
        may_be_padded = len(names) > 1 or delimiter not in _ALWAYS_QUOTED
        is_fenced = any(line.startswith(_FENCE) for line in self._header.above)
        has_short_rows = False
        rows = csv.reader(
            self._csv_lines(), delimiter=delimiter, strict=True, skipinitialspace=self._is_spaced
        )
        try:
            for row in rows:
                self._row_size = 0
                if not any(cell.strip() for cell in row) or (is_fenced and row == [_FENCE]):
                    continue
                extra = row[len(names) :]
                if len(row) < needed or (extra and ("".join(extra).strip() or not may_be_padded)):
                    raise DataError(
                        f"{self._place()}: {len(row)} fields where the header has {len(names)}. "
                        f"Put quotes around text that holds {delimiter!r} or a line break, "
                        + _OPTIONS
                    )
                if len(row) < len(names) and not has_short_rows:
                    has_short_rows = True
                    log.warning(
                        "%s: %d fields where the header has %d. Such rows are kept. If a line "
                        "break has cut a text, put quotes around that text.",
                        *(self._place(), len(row), len(names)),
                    )
                yield self._row_line, dict(zip(names, chain(row, [""] * len(names)), strict=False))
        except csv.Error as error:
            raise DataError(
                f"{self._place()}: not valid CSV ({error}). End a field that starts with a quote "
                f"with one, and double the quotes inside it, {_OPTIONS}"
            ) from None

    def _csv_lines(self) -> Iterator[str]:
        source, next_header = self._source, _MARK + self._header.line
        limit = RECORD.value() // _BYTES_PER_CHARACTER
        most_lines = limit // VALUE_SIZE
        while (line := source.take()) is not None:
            if line.endswith(next_header) and line != next_header:  # No line break before the join.
                source.put_back(next_header)
                line = line.removesuffix(next_header)
                self._row_line = self._row_line if self._row_size else source.number + 1
            elif not self._row_size:
                self._row_line = source.number
                if self._starts_an_export(line):
                    source.put_back(line)
                    return
            if not self._row_size:
                line = line.lstrip(_MARK + _END_OF_FILE)
            self._row_size += len(line) + 1
            if self._row_size > limit or source.number - self._row_line > most_lines:
                what = f"a row of over {limit:,} characters or {most_lines:,} lines"
                raise too_long(self._place(), what, "Close its quotes or cut it up")
            if self._quoting != "csv" and '"' in line:
                self._quoting = self._quoting or self._inferred_quoting(line)
                if self._quoting == "none":
                    line = self._with_quoted_cells(line)
            yield line + "\n"

    def _starts_an_export(self, line: str) -> bool:
        header = self._header
        repeats_title = line in header.above and _holds_text(line)
        if repeats_title or line.startswith((_MARK, _END_OF_FILE + _MARK)):
            start = [line, *self._source.peek(max(len(header.above), 1))]
            try:
                above = _find_header(start, 1, self._named, self._delimiters).above
            except BadRecord:
                return False
            return len(above) <= len(header.above) or bool(_DELIMITER_HINT.match(above[0]))
        if len(line) > 2 * len(header.line) + 100 or folded(self._used[0]) not in line.lower():
            return False
        is_one_cell = len(header.names) > 1 and header.delimiter not in line
        delimiter = max(self._delimiters, key=line.count) if is_one_cell else header.delimiter
        names = {folded(name) for name in _cells(line, delimiter)} - {""}
        known = {folded(name) for name in header.names} - {""}
        if not all(folded(name) in names for name in self._used):
            return False
        if len(header.names) > 1 and (names == known or len(names & known) > 1):
            return True
        log.warning(
            "%s repeats the header, or part of it, and is kept as a record. Remove it if files "
            "were joined.",
            self._place(),
        )
        return False

    def _inferred_quoting(self, line: str) -> str:
        lines = [line, *self._source.peek(_QUOTING_WITHIN_LINES)]
        header = self._header
        name, is_sure = infer_quoting(
            lines, header.delimiter, len(header.names), is_all=self._source.at_end
        )
        if not is_sure:
            log.warning(
                "%s: the quotation marks may enclose cells or be part of the text, and are read "
                "as %s. Say which with quoting='csv' or 'none' (--quoting).",
                self._place(),
                "enclosing cells" if name == "csv" else "text",
            )
        return name

    def _with_quoted_cells(self, line: str) -> str:
        cells = line.replace('"', '""').split(self._header.delimiter)
        quoted = (f'"{cell.lstrip(" ") if self._is_spaced else cell}"' for cell in cells)
        return self._header.delimiter.join(quoted)

    def _place(self) -> str:
        return f"{self._label}, line {self._row_line}"


def _find_header(
    lines: list[str], first_number: int, named: Mapping[str, str], delimiters: str
) -> _Header:
    """The first line that names usable columns."""
    lines = [line.lstrip(_MARK + _END_OF_FILE) for line in lines]
    faults = []
    for index, line in enumerate(lines):
        if hint := _DELIMITER_HINT.match(line):
            delimiters = hint[1] + delimiters if len(delimiters) > 1 else delimiters
        elif _holds_text(line):
            for delimiter in sorted(delimiters, key=line.count, reverse=True):
                names = _cells(line, delimiter)
                try:
                    find_columns(names, named)
                except BadRecord as fault:
                    faults.append(f"line {first_number + index}: {fault}")
                else:
                    return _Header(names, delimiter, line, lines[:index])
    raise BadRecord(faults[0] if faults else f"line {first_number}: no header line. Add one.")


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _holds_text(line: str) -> bool:
    return bool(line.strip(DELIMITERS + ' "'))
