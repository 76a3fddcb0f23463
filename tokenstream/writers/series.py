"""Encoded samples to a numbered series of shards, compressed and stored on background threads."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from tokenstream.arguments import parse_size, whole_number
from tokenstream.formats import compression, tar
from tokenstream.formats.index.builder import BLOCK_SIZE, IndexBuilder
from tokenstream.formats.index.manifest import ShardEntry, index_name
from tokenstream.formats.index.table import Block
from tokenstream.formats.samples.describe import SampleInfo
from tokenstream.formats.samples.encode import EncodedSample
from tokenstream.runtime.threads import ThreadPool, usable_cores
from tokenstream.storage import PendingFile, Storage, urls

FORMATS = ("tar.zst", "tar")
# On tokens, level 3 saves at most a few per cent over level 1, and is slower to write and to read.
DEFAULT_LEVEL = 1

_UPLOADS_PENDING = 2  # bounds the local disk that remote shards wait on
_TABLE_BYTES_PER_SAMPLE = 16


@dataclass(frozen=True)
class StoredShard:
    """What `on_shard` is told of a shard that is safely stored."""

    url: str
    size: int
    keys: list[str] = field(repr=False)


class _Compressed(NamedTuple):
    data: bytes
    plain_size: int
    checksum: int
    samples: list[tuple[int, SampleInfo]]


def check_options(format: str, shard_size: int | str, level: int = DEFAULT_LEVEL) -> int:
    """Refuse wrong options before anything is written. Returns the shard size in bytes."""
    if format not in FORMATS:
        raise ValueError(f"format must be 'tar.zst' or 'tar', not {format!r}")
    if whole_number(level, "level", -100) > 22:
        raise ValueError(f"level must be at most 22, not {level}")
    return whole_number(parse_size(shard_size, "shard_size"), "shard_size", 1)


class ShardSeries:
    """Writes `<url>/<name(n)>.<format>` and, if `indexed`, each shard's index. No manifest.

    Shards are cut as their blocks leave the compressor in order, so threads never change a byte.
    """

    def __init__(
        self,
        storage: Storage,
        url: str,
        name: Callable[[int], str] = "shard-{:05d}".format,
        *,
        format: str = "tar.zst",
        shard_size: int | str = "256MB",
        level: int = DEFAULT_LEVEL,
        indexed: bool = True,
        on_shard: Callable[[StoredShard], object] | None = None,
    ) -> None:
        self._shard_size = check_options(format, shard_size, level)
        self._storage, self._url, self._name, self._format = storage, url, name, format
        self._level = level if format == "tar.zst" else None
        self._indexed, self._on_shard = indexed, on_shard
        self._block_size = min(BLOCK_SIZE, self._shard_size // 4)
        self._threads = min(usable_cores(), 8)
        self._compressors = ThreadPool(self._threads, "compress")
        self._uploader = ThreadPool(1, "store")
        self._chunks: list[bytes] = []
        self._samples: list[tuple[int, SampleInfo]] = []
        self._size = 0
        self._last_key: str | None = None
        self._blocks: deque[Future[_Compressed]] = deque()
        self._shard: _ShardFile | None = None
        self._uploads: deque[tuple[Future[None], PendingFile, StoredShard]] = deque()
        self.entries: list[ShardEntry] = []

    def check_key(self, key: str) -> None:
        if key == self._last_key:
            raise ValueError(
                f"The key {key!r} came twice in a row, which readers take for one sample. "
                "Give each sample a key of its own."
            )

    def add(self, sample: EncodedSample) -> None:
        data, info = sample
        self.check_key(info.key)
        self._last_key = info.key
        self._chunks.append(data)
        self._samples.append((self._size, info))
        self._size += len(data)
        if self._size >= self._block_size:
            self._end_block()
            self._store_blocks(keep=2 * self._threads)
        if self._uploads:
            self._report_uploads(keep=_UPLOADS_PENDING)

    def next_shard(self, metadata: bytes | None = None) -> None:
        """End the shard here, with `metadata` as a last member named manifest.json if given."""
        self._end_block()
        self._store_blocks(keep=0)
        self._end_shard(metadata)
        self._last_key = None

    def flush(self) -> None:
        """Wait until every ended shard is stored."""
        self._report_uploads(keep=0)

    def close(self) -> list[ShardEntry]:
        try:
            self.next_shard()
            self.flush()
        finally:
            self.abort()
        return self.entries

    def abort(self) -> None:
        """Stop, leaving the shards that are already whole."""
        self._compressors.close()
        for future, file, _ in self._uploads:
            if future.cancel():
                file.discard()
        self._uploader.close()
        self._uploads.clear()
        if self._shard is not None:
            self._shard.file.discard()
            self._shard = None

    def _end_block(self) -> None:
        if self._samples:
            chunks, samples = self._chunks, self._samples
            self._blocks.append(self._compressors.submit(self._compress, chunks, samples))
            self._chunks, self._samples, self._size = [], [], 0

    def _compress(self, chunks: list[bytes], samples: list[tuple[int, SampleInfo]]) -> _Compressed:
        plain = b"".join(chunks)
        data = plain if self._level is None else compression.compress_frame(plain, self._level)
        return _Compressed(data, len(plain), xxhash.xxh3_64_intdigest(plain), samples)

    def _store_blocks(self, keep: int) -> None:
        while len(self._blocks) > keep:
            block = self._blocks.popleft().result()
            if self._shard is not None and self._shard.size_with(block) > self._shard_size:
                self._end_shard()
            if self._shard is None:
                name = f"{self._name(len(self.entries))}.{self._format}"
                file = self._storage.create(urls.join(self._url, name))
                self._shard = _ShardFile(name, file, self._level, self._indexed)
            self._shard.add(block)

    def _end_shard(self, metadata: bytes | None = None) -> None:
        if (shard := self._shard) is None:
            return
        entry, index = shard.finish(metadata)
        self.entries.append(entry)
        stored = StoredShard(urls.join(self._url, entry["name"]), entry["size"], shard.keys)
        future = self._uploader.submit(self._store, shard.file, entry, index)
        self._uploads.append((future, shard.file, stored))
        self._shard = None
        self._report_uploads(keep=_UPLOADS_PENDING)

    def _store(self, file: PendingFile, entry: ShardEntry, index: bytes) -> None:
        with file:
            if self._indexed:
                self._storage.write(urls.join(self._url, index_name(entry)), index)

    def _report_uploads(self, keep: int) -> None:
        while self._uploads and (len(self._uploads) > keep or self._uploads[0][0].done()):
            future, _, stored = self._uploads.popleft()
            future.result()
            if self._on_shard is not None:
                self._on_shard(stored)


class _ShardFile:
    """One shard in the making. The last run takes in the file's tail, so no byte goes unchecked."""

    def __init__(self, name: str, file: PendingFile, level: int | None, indexed: bool) -> None:
        self.file = file
        self.keys: list[str] = []
        self._name, self._level, self._holds_tables = name, level, indexed and level is not None
        self._index = IndexBuilder()
        self._frames: list[tuple[int, int]] = []
        self._size = self._run_start = self._run_first_sample = 0
        self._run_hash = xxhash.xxh3_64()

    def size_with(self, block: _Compressed) -> int:
        """About how large the shard would be if it ended after `block`."""
        samples = len(self.keys) - self._run_first_sample + len(block.samples)
        tables = _TABLE_BYTES_PER_SAMPLE * samples + 1024 if self._holds_tables else 0
        return self._size + len(block.data) + tables + len(tar.END)

    def add(self, block: _Compressed) -> None:
        if self._index.run_is_full:
            self._end_run(self._end_table())
        offset = self._size - self._run_start
        self._index.add_block(
            Block(offset, len(block.data), block.plain_size, block.checksum, block.samples)
        )
        self.keys += [sample.key for _, sample in block.samples]
        self._write(block.data, block.plain_size)

    def finish(self, metadata: bytes | None) -> tuple[ShardEntry, bytes]:
        table_at = self._end_table()
        tail = tar.ending(metadata)
        if self._level is None:
            self._write(tail, len(tail))
        else:
            self._write(compression.compress_frame(tail, self._level), len(tail))
            self._write(compression.seek_table(self._frames), 0)
        self._end_run(table_at)
        container = "tar" if self._level is None else "zstd"
        return self._index.finish(self._name, self._size, container, metadata)

    def _end_table(self) -> int | None:
        table = self._index.end_table()
        if not self._holds_tables:
            return None
        self._write(compression.skippable_frame(table), 0)
        return self._size - len(table) - self._run_start

    def _end_run(self, table_at: int | None) -> None:
        self._index.end_run(self._size - self._run_start, self._run_hash.hexdigest(), table_at)
        self._run_start, self._run_first_sample = self._size, len(self.keys)
        self._run_hash.reset()

    def _write(self, data: bytes, plain_size: int) -> None:
        self.file.write(data)
        self._run_hash.update(data)
        self._frames.append((len(data), plain_size))
        self._size += len(data)
