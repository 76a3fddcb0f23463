"""Whether the quotation marks in a TSV enclose its cells, as in CSV, or are only text.

Spreadsheets and pandas write the first kind, and most corpora come as the second.
"""

import re
from typing import NamedTuple

# No program puts quotes around a cell like this unless it puts them around all.
_NEEDS_NO_QUOTES = re.compile(r'"\w[\w .!?\'-]*"')


class Quoting(NamedTuple):
    name: str  # "csv" or "none"
    is_sure: bool


def infer_quoting(lines: list[str], delimiter: str, width: int, *, is_all: bool) -> Quoting:
    """From some lines of a table of `width` columns. `is_all` says that the file ends with them."""
    sample = "\n".join(lines)
    edge = f"[^{re.escape(delimiter)}\n]"
    opened = rf'(?<!{edge}) *("[^"]*(?:""[^"]*)*'
    enclosed = re.compile(rf'{opened}")(?!{edge})')

    signs_of_csv = 0
    hides_rows = is_needless = False
    for found in enclosed.finditer(sample):
        cell = found[1]
        if '""' in cell:
            signs_of_csv += 1
        elif "\n" in cell and _are_rows(_lines_around(found), delimiter, width):
            hides_rows = width > 1  # With one column, any line looks like a row.
        elif "\n" in cell or delimiter in cell:
            signs_of_csv += 1
        elif _NEEDS_NO_QUOTES.fullmatch(cell):
            is_needless = True

    rest = enclosed.sub("", sample)
    if not is_all:
        rest = re.sub(rf"{opened})\Z", "", rest)
    signs_of_text = sum('"' in line for line in rest.split("\n"))

    if signs_of_csv or signs_of_text:
        name = "csv" if signs_of_csv >= signs_of_text else "none"
        return Quoting(name, is_sure=not (signs_of_csv and signs_of_text))
    some_have_none = any(line.strip() and '"' not in line for line in lines)
    return Quoting("none" if hides_rows or (is_needless and some_have_none) else "csv", False)


def _lines_around(found: re.Match[str]) -> list[str]:
    start = found.string.rfind("\n", 0, found.start()) + 1
    end = found.string.find("\n", found.end())
    return found.string[start : end if end >= 0 else None].split("\n")


def _are_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Lines that start with the delimiter are more likely text that is indented."""
    return all(
        line.rstrip(delimiter).count(delimiter) < width <= line.count(delimiter) + 1
        and not line.startswith(delimiter)
        for line in lines
        if line.strip()
    )
