"""Arrow and Parquet files as record batches, through pyarrow."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenstream.catalog.pretokenized.layout import PretokenizedFile
from tokenstream.errors import DamagedError, DataError, TokenstreamError, require
from tokenstream.formats.parquet import refuse_joined_files
from tokenstream.formats.tokens import headers, rows
from tokenstream.formats.tokens.columns import MASK, loss_mask
from tokenstream.formats.tokens.rows import RowReader, Rows
from tokenstream.storage import FileInfo, Storage, urls

_VALUES_AT_ONCE = 1 << 18
_PARQUET_BUFFER = 1 << 20


class _Reads:
    """A file for pyarrow, which remembers where the last buffers that it gave came from."""

    closed = False

    def __init__(self, file: Any) -> None:
        self.seek, self.tell, self.close = file.seek, file.tell, file.close
        self.error: TokenstreamError | None = None  # pyarrow may wrap it in one of its own.
        self._file = file
        self._recent: deque[tuple[int, Any]] = deque(maxlen=4)

    def read(self, size: int = -1) -> bytes:
        try:
            data: bytes = self._file.read(None if size < 0 else size)
        except TokenstreamError as error:
            self.error = error
            raise
        return data

    def read_buffer(self, size: int) -> Any:
        position = self.tell()
        if hasattr(self._file, "read_buffer"):
            buffer = self._file.read_buffer(size)
        else:
            buffer = require("pyarrow", "text").py_buffer(self.read(size))
        self._recent.append((position, buffer))
        return buffer

    def offset_of(self, values: NDArray[Any]) -> int | None:
        for position, buffer in self._recent:
            if 0 <= (inside := values.ctypes.data - buffer.address) <= buffer.size - values.nbytes:
                return int(position + inside)
        return None if values.size else 0


class TableFile:
    """Get one from `open_table`. An Arrow file counts as one row group."""

    def __init__(self, reads: _Reads, format: str, file: FileInfo) -> None:
        self._reads, self._is_parquet, self._file = reads, format == "parquet", file
        arrow = require("pyarrow", "text")
        if self._is_parquet:
            self._reader = require("pyarrow.parquet", "text").ParquetFile(
                reads,
                buffer_size=_PARQUET_BUFFER,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            self.schema, self.groups = self._reader.schema_arrow, self._reader.num_row_groups
            return
        is_stream = not reads.read(6).startswith(b"ARROW1")
        reads.seek(0)
        options = arrow.ipc.IpcReadOptions(use_threads=False)
        opener = arrow.ipc.open_stream if is_stream else arrow.ipc.open_file
        self._reader = opener(reads, options=options)
        self.schema, self.groups = self._reader.schema, 1

    def refuse_joined_files(self, label: str) -> None:
        if self._is_parquet:
            reads: Any = self._reads
            refuse_joined_files(reads, self._reader.metadata, label)

    def offset_of(self, values: NDArray[Any]) -> int | None:
        """Where values of the last batch lie in the file. None if they had to be decoded."""
        return None if self._is_parquet else self._reads.offset_of(values)

    def batches(self, names: Sequence[str], group: int) -> Iterator[Any]:
        reader = self._reader
        if self._is_parquet:
            stated = reader.metadata.row_group(group)
            most = max(stated.column(n).num_values for n in range(stated.num_columns))
            at_once = max(1, stated.num_rows * _VALUES_AT_ONCE // max(most, 1))
            count = 0
            for batch in reader.iter_batches(at_once, [group], names, use_threads=False):
                count += len(batch)
                yield batch
            if count != stated.num_rows:
                raise OSError(f"a row group holds {count} of its {stated.num_rows} rows")
            return
        is_stream = not hasattr(reader, "get_batch")
        if not is_stream:
            reader = map(reader.get_batch, range(reader.num_record_batches))
        yield from (batch.select(names) for batch in reader if len(batch))
        if is_stream and (end := self._reads.tell()) < self._file.size:
            raise DamagedError(
                f"{urls.redact(self._file.url)} goes on after its Arrow stream ends at byte "
                f"{end:,}, so it may be several files joined. Give each as a file of its own."
            )


@contextmanager
def open_table(storage: Storage, file: FileInfo, format: str) -> Iterator[TableFile]:
    arrow, label = require("pyarrow", "text"), urls.redact(file.url)
    # Mapped, a scan touches only the pages that hold the rows' lengths.
    is_mapped = format == "arrow" and urls.is_local(file.url) and storage.stat(file.url)
    with arrow.memory_map(file.url) if is_mapped else storage.open(file.url) as opened:
        reads = _Reads(opened)
        try:
            yield TableFile(reads, format, file)
        except arrow.ArrowNotImplementedError as error:
            raise DataError(
                f"{label} uses a feature that pyarrow does not read ({error}). Save it again with "
                "the default options."
            ) from None
        except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise reads.error or rows.unreadable(label, error) from None


def check_ending(storage: Storage, file: FileInfo, head: bytes) -> None:
    """pyarrow takes a stream that is cut between two batches for a whole one."""
    if head.startswith(headers.ARROW_STREAM_END[:4]):
        tail = storage.read_range(file.url, max(0, file.size - 8), file.size)
        if tail != headers.ARROW_STREAM_END:
            label = urls.redact(file.url)
            raise headers.restore(f"{label} lacks the end of an Arrow stream, so it was cut short")


def record_dtype(file: PretokenizedFile) -> np.dtype[Any]:
    """A decoded file's plain bytes are a record for each token, however they are cut in blocks."""
    return np.dtype([(kind.field, kind.dtype) for kind in file.kinds])


def as_records(file: PretokenizedFile, reader: RowReader, batch: Rows) -> Rows:
    """With one column, of records, and no padding."""
    values = batch.values[0]
    if len(file.columns) > 1:
        mask = loss_mask(file.columns, batch.values, lambda at: reader.place(batch.edges, at))
        values = np.empty(len(mask), record_dtype(file))
        values[file.columns[0].name], values[MASK] = batch.values[0], mask
    return rows.compact(batch._replace(values=[values]))


def plain_bytes(storage: Storage, file: PretokenizedFile, group: int, row: int) -> Iterator[bytes]:
    """From a row group on, which begins at that row."""
    reader = RowReader(file.columns, None, file.label, row)
    with open_table(storage, file.files[0], file.format) as table:
        names = rows.names_to_read(table.schema, file.columns, with_meta=False)
        for number in range(group, table.groups):
            for batch in table.batches(names, number):
                yield as_records(file, reader, reader.read(batch)).values[0].tobytes()
