"""The bytes of one shard in the making: a tar in blocks, in a single zstd frame, or as it is.

Only `ShardSeries` uses these. Each keeps its `url`, `keys` and stored `size`, and appears under its
name only when `store` has returned.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple, cast

import xxhash
import zstandard

from tokenstream.errors import StorageError
from tokenstream.formats import compression, tar
from tokenstream.formats.index.builder import IndexBuilder
from tokenstream.formats.index.encoding import Block, SampleColumns
from tokenstream.formats.index.manifest import ShardEntry
from tokenstream.formats.index.table import HUGE_BLOCK, SLICE_SIZE
from tokenstream.formats.samples.documents import TokenSample, encode_documents
from tokenstream.formats.samples.encode import EncodedSample, Sample
from tokenstream.storage import Storage, urls

_TABLE_BYTES_PER_SAMPLE = 16
_TABLE_HEADER_BYTES = 1024
_COPY_BYTES = 1 << 20


class EncodedBlock(NamedTuple):
    data: bytes
    plain_size: int
    checksum: int
    samples: SampleColumns
    slices: list[tuple[int, int]]  # Of a huge block: each one's stored size, and checksum.


def encode_block(pending: Sequence[Sample], level: int | None) -> EncodedBlock:
    """With no `level`, the block is not compressed."""
    plain, samples = _join(pending)
    if not _needs_slices(plain, samples):
        data = plain if level is None else compression.compress_frame(plain, level)
        return EncodedBlock(data, len(plain), xxhash.xxh3_64_intdigest(plain), samples, [])
    size = SLICE_SIZE
    parts = [memoryview(plain)[start : start + size] for start in range(0, len(plain), size)]
    stored = [part if level is None else compression.compress_frame(part, level) for part in parts]
    checksums = map(xxhash.xxh3_64_intdigest, parts)
    slices = list(zip(map(len, stored), checksums, strict=True))
    data = plain if level is None else b"".join(stored)
    return EncodedBlock(data, len(plain), xxhash.xxh3_64_intdigest(plain), samples, slices)


def _join(samples: Sequence[Sample]) -> tuple[bytes, SampleColumns]:
    chunks, columns, size = [], SampleColumns(), 0
    for kind, alike in groupby(samples, type):
        if kind is TokenSample:
            chunks.append(encode_documents(cast(list[TokenSample], list(alike)), size, columns))
            size += len(chunks[-1])
            continue
        for data, info in cast(Iterator[EncodedSample], alike):
            chunks.append(data)
            columns.add(size, info)
            size += len(data)
    return b"".join(chunks), columns


def _needs_slices(plain: bytes, samples: SampleColumns) -> bool:
    """Only arrays are read in pieces. Audio, which has checksums, is read by whole blocks."""
    if len(plain) <= HUGE_BLOCK:
        return False
    return bool(samples.kinds) and not any(samples.numbers["member_checksum"])


class BlockFile:
    """Blocks, grouped in runs. The last run takes in the file's tail, so no byte goes unchecked."""

    def __init__(self, storage: Storage, url: str, *, level: int | None, indexed: bool) -> None:
        self.url = url
        self.keys: list[str] = []
        self.size = 0
        self._file = storage.create(url)
        self._level = level
        self._holds_tables = indexed and level is not None
        self._index = IndexBuilder()
        self._frames: list[tuple[int, int]] = []
        self._run_start = 0
        self._run_first_sample = 0
        self._run_hash = xxhash.xxh3_64()
        self._tail_hash = xxhash.xxh3_64()  # of what follows the last block
        self._has_slices = False

    def size_with(self, block: EncodedBlock) -> int:
        """About how large the shard would be if it ended after `block`."""
        size = self.size + len(block.data) + len(tar.END)
        if self._holds_tables:
            samples_in_run = len(self.keys) - self._run_first_sample + len(block.samples)
            size += _TABLE_HEADER_BYTES + _TABLE_BYTES_PER_SAMPLE * samples_in_run
        return size

    def add(self, block: EncodedBlock) -> None:
        if self._index.run_is_full:
            self._end_run(self._end_table())
        offset = self.size - self._run_start
        self._index.add_block(
            Block(
                offset,
                len(block.data),
                block.plain_size,
                block.checksum,
                block.samples,
                block.slices,
            )
        )
        self.keys += block.samples.keys
        self._tail_hash.reset()
        self._append(block.data)
        self._frames += _frame_sizes(block)
        self._has_slices = self._has_slices or bool(block.slices)

    def end(self, name: str, metadata: bytes | None) -> tuple[ShardEntry, bytes]:
        """Write the tail. Returns the shard's entry in a manifest, and its index."""
        table_at = self._end_table()
        tail = tar.ending(metadata)
        if self._level is None:
            self._write(tail, len(tail))
        else:
            self._write(compression.compress_frame(tail, self._level), len(tail))
            self._write(compression.seek_table(self._frames), 0)
        self._end_run(table_at)
        container = "tar" if self._level is None else "zstd"
        entry, index = self._index.finish(name, self.size, container, metadata)
        entry["tail"] = self._tail_hash.hexdigest()
        if self._has_slices:
            entry["sliced"] = True
        return entry, index

    def store(self) -> None:
        self._file.commit()

    def discard(self) -> None:
        self._file.discard()

    def _end_table(self) -> int | None:
        table = self._index.end_table()
        if not self._holds_tables:
            return None
        self._write(compression.skippable_frame(table), 0)
        return self.size - len(table) - self._run_start

    def _end_run(self, table_at: int | None) -> None:
        self._index.end_run(self.size - self._run_start, self._run_hash.hexdigest(), table_at)
        self._run_start = self.size
        self._run_first_sample = len(self.keys)
        self._run_hash.reset()

    def _write(self, data: bytes, plain_size: int) -> None:
        """Any frame but a block."""
        self._append(data)
        self._tail_hash.update(data)
        self._frames.append((len(data), plain_size))

    def _append(self, data: bytes) -> None:
        self._file.write(data)
        self._run_hash.update(data)
        self.size += len(data)


def _frame_sizes(block: EncodedBlock) -> list[tuple[int, int]]:
    """The stored and the plain size of each of its frames."""
    if not block.slices:
        return [(len(block.data), block.plain_size)]
    starts = range(0, block.plain_size, SLICE_SIZE)
    plain_sizes = (min(SLICE_SIZE, block.plain_size - start) for start in starts)
    return list(zip((size for size, _ in block.slices), plain_sizes, strict=True))


class PlainFile:
    """A tar with neither compression nor an index, which therefore needs no blocks."""

    def __init__(self, storage: Storage, url: str) -> None:
        self.url = url
        self.keys: list[str] = []
        self.size = 0
        self._file = storage.create(url)

    def add(self, sample: Sample) -> None:
        self.size += self._file.write(sample.data)
        self.keys.append(sample.key)

    def store(self, metadata: bytes | None) -> None:
        self.size += self._file.write(tar.ending(metadata))
        self._file.commit()

    def discard(self) -> None:
        self._file.discard()


class OneFrameFile:
    """A zstd frame states its size first, so the tar waits in a nameless temporary file."""

    def __init__(self, storage: Storage, url: str, *, level: int) -> None:
        self.url = url
        self.keys: list[str] = []
        self.size = 0
        self._storage = storage
        self._level = level
        with self._spooling():
            self._spool = tempfile.TemporaryFile()  # noqa: SIM115

    def add(self, sample: Sample) -> None:
        with self._spooling():
            self._spool.write(sample.data)
        self.keys.append(sample.key)

    def store(self, metadata: bytes | None) -> None:
        compressor = zstandard.ZstdCompressor(level=self._level, write_checksum=True)
        with self._spooling(), self._spool, self._storage.create(self.url) as file:
            self._spool.write(tar.ending(metadata))
            plain_size = self._spool.tell()
            self._spool.seek(0)
            for chunk in compressor.read_to_iter(self._spool, plain_size, _COPY_BYTES, _COPY_BYTES):
                self.size += file.write(chunk)

    def discard(self) -> None:
        self._spool.close()

    @contextmanager
    def _spooling(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"Cannot keep {urls.redact(self.url)} in {tempfile.gettempdir()} while it is "
                f"written: {error.strerror or error}. Point TMPDIR at a disk with room for it."
            ) from None
