"""A pretokenized file's entry and index file: every document's place, and perhaps checksums."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
import xxhash

from tokenstream.catalog.pretokenized import boundaries, tables
from tokenstream.catalog.pretokenized.layout import (
    SUMMED_BYTES,
    PretokenizedFile,
    ReadRange,
    StatedSums,
)
from tokenstream.errors import DamagedError
from tokenstream.formats import limits
from tokenstream.formats.chunks import ChunkReader
from tokenstream.formats.index.builder import encode_index
from tokenstream.formats.index.manifest import RunColumns, ShardEntry, checksum
from tokenstream.formats.tokens import headers
from tokenstream.formats.tokens.builder import BuiltRun, Documents, RunBuilder
from tokenstream.formats.tokens.rows import RowReader, names_to_read
from tokenstream.storage import Storage, urls


class _NotInPlace(Exception):
    """A table whose values are compressed, or packed in bits."""


def scan_tokens(storage: Storage, file: PretokenizedFile) -> tuple[ShardEntry, bytes]:
    checksums = None
    more: dict[str, Any] = {}
    if file.is_flat:
        runs, more = _scan_flat(storage, file)
    else:
        try:
            runs = _scan_in_place(storage, file)
        except _NotInPlace:
            runs, checksums, more = _scan_decoded(storage, file)
    for run in runs:
        limits.RUN.check(run.payload, f"{file.label}: a run with a huge document")
    index = encode_index([run.table for run in runs])
    if file.wants_sums:
        more["sums_at"] = len(index)
        index += b"".join(stored_sums(storage, file, n) for n in range(len(file.files)))
    elif file.stated_sums:
        more["sums_at"] = len(index)
        index += (sums := _taken_over(storage, file.stated_sums))
        # A decoded file's runs are checked by what this scan has found, so that must be right.
        if checksums is not None and stored_sums(storage, file, 0) != sums:
            raise headers.restore(f"{file.label} does not match the checksums in its index")
    entry: Any = ShardEntry(
        name=urls.name(file.url),
        size=file.size,
        container="flat" if checksums is None else "decoded",
        index=checksum(index),
        layout="",
        version=file.version,
        runs=RunColumns(
            size=[run.tokens * file.bytes_per_token for run in runs],
            checksum=checksums or [checksum(run.table) for run in runs],
            samples=[run.samples for run in runs],
            payload=[run.payload for run in runs],
            table_size=[len(run.table) for run in runs],
            table_at=[],
        ),
        fields=file.summaries(
            sum(run.samples - run.nulls for run in runs), [run.tokens for run in runs]
        ),
        sliced=checksums is None,
        pretokenized=file.stored(),
    )
    return entry | more, index


def stored_sums(storage: Storage, file: PretokenizedFile, number: int) -> bytes:
    """The checksums of one of its files, as an index holds them."""
    url, size, _ = file.files[number]
    with closing(storage.stream(url)) as chunks:
        stream = ChunkReader(chunks)
        parts = iter(lambda: stream.read(SUMMED_BYTES), b"")
        sums = np.fromiter(map(xxhash.xxh3_64_intdigest, parts), "<u8")
    if stream.position != size:
        raise headers.restore(f"{urls.redact(url)} has {stream.position:,} of its {size:,} bytes")
    return sums.tobytes()


def _taken_over(storage: Storage, sums: StatedSums) -> bytes:
    if checksum(index := storage.read(sums.url)) != sums.checksum:
        raise DamagedError(
            f"The index {urls.redact(sums.url)} fails its checksum. Restore it from a copy, or "
            "remove it and run `tokenstream index` again."
        )
    return index[sums.offset :]


def uncached(storage: Storage, file: PretokenizedFile) -> ReadRange:
    def read(number: int, start: int, stop: int) -> bytes:
        url, size, _ = file.files[number]
        return storage.read_range(url, start, stop, object_size=size)

    return read


def _builder(file: PretokenizedFile) -> RunBuilder:
    return RunBuilder([dtype.itemsize for dtype in file.dtypes], file.bytes_per_token)


def _scan_flat(storage: Storage, file: PretokenizedFile) -> tuple[list[BuiltRun], dict[str, Any]]:
    builder, read, reached, first_length = _builder(file), uncached(storage, file), 0, 0
    builder.begin_array(file.offsets_of(0))
    for ends in filter(len, boundaries.all_ends(storage, file, read)):
        starts = np.append(reached, ends[:-1])
        builder.add(Documents(starts, ends - starts))
        reached, first_length = int(ends[-1]), first_length or int(ends[0])
    builder.end_run()
    if file.delimiter and file.delimiter.is_first and file.tokens:
        begins_whole = boundaries.read_ids(file, read, 0, 1)[0] == file.delimiter.id
        return builder.runs, {"head": 0 if begins_whole else first_length}
    return builder.runs, {}


def _scan_in_place(storage: Storage, file: PretokenizedFile) -> list[BuiltRun]:
    if file.format == "parquet":
        raise _NotInPlace
    builder, reader = _builder(file), RowReader(file.columns, file.delimiter, file.label)
    with tables.open_table(storage, file.files[0], file.format) as table:
        names = names_to_read(table.schema, file.columns, with_meta=True)
        for batch in map(reader.read, table.batches(names, 0)):
            origins = [table.offset_of(values) for values in batch.values]
            if None in origins:
                raise _NotInPlace
            builder.begin_array([origin or 0 for origin in origins])
            builder.add(batch.documents)
    builder.end_run()
    return builder.runs


def _scan_decoded(
    storage: Storage, file: PretokenizedFile
) -> tuple[list[BuiltRun], list[str], dict[str, Any]]:
    builder = RunBuilder([file.bytes_per_token], file.bytes_per_token)
    reader = RowReader(file.columns, file.delimiter, file.label)
    plain, tokens, row = bytearray(), 0, 0
    checksums: list[str] = []
    restarts: list[list[int]] = []

    def new_checksums() -> Iterator[str]:
        for run in builder.runs[len(checksums) :]:
            size = run.tokens * file.bytes_per_token
            yield checksum(memoryview(plain[:size]))
            del plain[:size]

    with tables.open_table(storage, file.files[0], file.format) as table:
        table.refuse_joined_files(file.label)
        names = names_to_read(table.schema, file.columns, with_meta=True)
        for group in range(table.groups):
            # Runs end with the row groups, so that a reader can begin there; but not too often.
            if not restarts or restarts[-1][0] < len(builder.runs) or builder.run_is_half_full:
                builder.end_run()
                restarts.append([len(builder.runs), group, row])
            for batch in table.batches(names, group):
                (records,), found, _ = tables.as_records(file, reader, reader.read(batch))
                builder.add(found._replace(starts=tokens + found.starts))
                plain += records.tobytes()
                tokens, row = tokens + len(records), row + len(batch)
                checksums += list(new_checksums())
    builder.end_run()
    checksums += list(new_checksums())
    return builder.runs, checksums, {"restarts": restarts}
