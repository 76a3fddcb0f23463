"""Where a flat file's documents begin, by its index or its delimiter: in one part, or in all."""

import csv
import itertools
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenstream.catalog.pretokenized.layout import PretokenizedFile, ReadRange
from tokenstream.errors import DamagedError
from tokenstream.formats.index.table import Integers
from tokenstream.formats.text import read_text, split_lines
from tokenstream.formats.tokens import headers
from tokenstream.storage import Storage, urls

_PAGE = 4096  # entries of an index that a search reads at once
_GUESSES = 4  # Then it halves, so that unevenly long documents cannot slow it down.
_SCANNED_AT_ONCE = 1 << 18
_LARGEST_FIELD = 1 << 48


class _Rising:
    """Numbers in a file that begin with 0, never fall, and are at most `top`."""

    def __init__(
        self, read: Callable[[int, int], Integers], count: int, top: int, fault: DamagedError
    ) -> None:
        self._read, self._count, self._top, self._fault = read, count, top, fault

    def page(self, start: int, stop: int) -> Integers:
        values = self._read(start, min(stop, self._count))
        is_rising = values[0] >= 0 and not (values[1:] < values[:-1]).any()
        if not is_rising or values[-1] > self._top or (values[0] and not start):
            raise DamagedError(str(self._fault))
        return values

    def covering(self, low: int, high: int) -> tuple[int, Integers]:
        """The place of the last that is at most `low`; and from there, all below `high`."""
        first, values = self._search(low)
        pages = [values]
        for start in range(first + len(values), self._count, _PAGE):
            if pages[-1][-1] >= high:
                break
            pages.append(self.page(start - 1, start + _PAGE)[1:])
        values = np.concatenate(pages)
        skipped = int(values.searchsorted(low, "right")) - 1
        return first + skipped, values[skipped : values.searchsorted(high)]

    def _search(self, wanted: int) -> tuple[int, Integers]:
        """A page that holds the last number that is at most `wanted`."""
        low, low_value, high, high_value = 0, 0, self._count, self._top
        for step in itertools.count():
            share = (wanted - low_value) / max(1, high_value - low_value)
            guess = low + int((high - low) * (share if step < _GUESSES else 0.5))
            start = max(low, min(guess - _PAGE // 8, high - _PAGE))
            page = self.page(start, min(start + _PAGE, high))
            if page[0] > wanted:
                if start == low:
                    break
                high, high_value = start, int(page[0])
            elif page[-1] <= wanted and start + len(page) < high:
                low, low_value = start + len(page) - 1, int(page[-1])
            else:
                return start, page
        raise DamagedError(str(self._fault))


class StoredIndex:
    """Megatron's or datatrove's. Both can be read by range."""

    def __init__(self, file: PretokenizedFile, read: ReadRange) -> None:
        self._file, self._read = file, read
        self._is_megatron = file.format == "megatron"
        self._fault = disagreement(file, "its documents do not lie end to end")
        self._item_size = file.dtypes[0].itemsize
        if self._is_megatron:
            sequences = file.sequences
            self._layout = headers.MegatronIndex("", sequences, file.documents)
            self._sequences = _Rising(self._sequence_starts, sequences, file.tokens, self._fault)
            self._documents = _Rising(self._firsts, file.documents + 1, sequences, self._fault)
        else:
            self._documents = _Rising(self._starts, file.documents + 1, file.tokens, self._fault)

    def covering(self, low: int, high: int) -> tuple[int, Integers]:
        """The number of the document at the token `low`; and the starts from there to `high`."""
        if not self._is_megatron:
            return self._documents.covering(low, high)
        sequence, starts = self._sequences.covering(low, high)
        document, firsts = self._documents.covering(sequence, sequence + len(starts))
        if firsts[0] < sequence:  # The first document began with an earlier sequence.
            earlier = self._sequences.page(int(firsts[0]), int(firsts[0]) + 1)
            return document, np.append(earlier, starts[firsts[1:] - sequence])
        return document, starts[firsts - sequence]

    def all_ends(self) -> Iterator[Integers]:
        for first in range(0, self._file.documents, _SCANNED_AT_ONCE):
            edges = self._documents.page(first, first + _SCANNED_AT_ONCE + 1)
            yield (self._checked_starts(edges) if self._is_megatron else edges)[1:]

    def _checked_starts(self, sequences: Integers) -> Integers:
        low, high = int(sequences[0]), int(sequences[-1])
        starts = np.array([self._file.tokens])
        if low < self._file.sequences:
            starts = np.append(self._sequences.page(low, high + 1), starts)[: high - low + 1]
        lengths = self._numbers("<i4", self._layout.lengths_at, low, high)
        if len(wrong := (np.diff(starts) != lengths).nonzero()[0]):
            cause = f"the sequence {low + wrong[0]:,} does not end where the next one begins"
            raise disagreement(self._file, cause)
        found: Integers = starts[sequences - low]
        return found

    def _sequence_starts(self, start: int, stop: int) -> Integers:
        offsets = self._numbers("<i8", self._layout.offsets_at, start, stop)
        starts, remainders = np.divmod(offsets, self._item_size)
        if remainders.any():
            raise disagreement(self._file, "a sequence begins in the middle of a token")
        return starts

    def _firsts(self, start: int, stop: int) -> Integers:
        return self._numbers("<i8", self._layout.documents_at, start, stop)

    def _starts(self, start: int, stop: int) -> Integers:
        ends = self._numbers("<i8", 0, max(start - 1, 0), stop - 1)
        return ends if start else np.append(0, ends)

    def _numbers(self, dtype: str, origin: int, start: int, stop: int) -> Integers:
        size = np.dtype(dtype).itemsize
        span = origin + start * size, origin + stop * size
        data = self._read(self._file.ends, *span) if start < stop else b""
        return np.frombuffer(data, dtype).astype(np.int64)


def read_ids(file: PretokenizedFile, read: ReadRange, start: int, stop: int) -> NDArray[Any]:
    data = read(0, file.offsets_of(start)[0], file.offsets_of(stop)[0]) if start < stop else b""
    return np.frombuffer(data, file.dtypes[0])


def all_ends(storage: Storage, file: PretokenizedFile, read: ReadRange) -> Iterator[Integers]:
    """Where each of its documents ends, in portions."""
    if file.ends and file.format == "dolma":
        yield from _ends_in_csv(storage, file)
    elif file.ends:
        yield from StoredIndex(file, read).all_ends()
    elif file.tokens:
        for start, ids in _all_ids(storage, file) if file.delimiter else ():
            assert file.delimiter
            ends = start + file.delimiter.starts(ids)
            yield ends[(ends > 0) & (ends < file.tokens)]
        yield np.array([file.tokens])


def _all_ids(storage: Storage, file: PretokenizedFile) -> Iterator[tuple[int, NDArray[Any]]]:
    dtype, start, rest = file.dtypes[0], 0, b""
    with closing(storage.stream(file.url, file.columns[0].offset)) as chunks:
        for chunk in chunks:
            data = rest + chunk
            count = min(len(data) // dtype.itemsize, file.tokens - start)
            yield start, np.frombuffer(data, dtype, count)
            start, rest = start + count, data[count * dtype.itemsize :]
            if start == file.tokens:
                return
    raise headers.restore(f"{file.label} ends after {start:,} of its {file.tokens:,} tokens")


def csv_spans(storage: Storage, url: str) -> Iterator[tuple[int, int, int]]:
    """The line, start and end of each row of Dolma's CSV."""
    label = urls.redact(url)
    with closing(storage.stream(url)) as chunks:
        rows = csv.reader(split_lines(read_text(chunks, label), label))
        try:
            for row in filter(None, rows):
                start, end = int(row[0]), int(row[1])
                if not 0 <= start <= end < _LARGEST_FIELD:
                    raise ValueError
                yield rows.line_num, start, end
        except (ValueError, IndexError, csv.Error):
            cause = f"{label}, line {rows.line_num:,}, does not begin with a start and an end"
            raise headers.restore(cause) from None


def _ends_in_csv(storage: Storage, file: PretokenizedFile) -> Iterator[Integers]:
    ends, reached = [], 0
    for line, start, end in csv_spans(storage, file.files[file.ends].url):
        if start != reached or end > file.tokens:
            cause = f"line {line:,} goes from {start:,} to {end:,}, after the token {reached:,}"
            raise disagreement(file, cause)
        ends.append(reached := end)
        if len(ends) == _SCANNED_AT_ONCE:
            yield np.array(ends, np.int64)
            ends = []
    if reached != file.tokens:
        raise disagreement(file, f"it ends at the token {reached:,} of {file.tokens:,}")
    yield np.array(ends, np.int64)


def disagreement(file: PretokenizedFile, cause: str) -> DamagedError:
    index = urls.redact(file.files[file.ends].url)
    return headers.restore(f"The index {index} disagrees with {urls.name(file.url)}: {cause}")
