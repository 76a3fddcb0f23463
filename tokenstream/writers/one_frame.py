"""Shards that are a single zstd frame, for readers that decompress in one shot."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import zstandard

from tokenstream.errors import StorageError
from tokenstream.formats import tar
from tokenstream.formats.samples.encode import EncodedSample
from tokenstream.storage import Storage, urls
from tokenstream.writers.series import StoredShard

_PIECE = 1 << 20


class OneFrameShard:
    """A frame states its size first, so the tar waits in a nameless temporary file."""

    def __init__(self, storage: Storage, url: str, level: int) -> None:
        self._storage, self._url, self._level = storage, url, level
        self._keys: list[str] = []
        with self._spooling():
            self._spool = tempfile.TemporaryFile()  # noqa: SIM115

    def add(self, sample: EncodedSample) -> None:
        with self._spooling():
            self._spool.write(sample.data)
        self._keys.append(sample.info.key)

    def store(self, metadata: bytes | None = None) -> StoredShard:
        """Compress and store the shard, with `metadata` as a last member named manifest.json."""
        compressor, size = zstandard.ZstdCompressor(level=self._level, write_checksum=True), 0
        with self._spooling(), self._spool, self._storage.create(self._url) as file:
            self._spool.write(tar.ending(metadata))
            plain_size = self._spool.tell()
            self._spool.seek(0)
            for piece in compressor.read_to_iter(self._spool, plain_size, _PIECE, _PIECE):
                file.write(piece)
                size += len(piece)
        return StoredShard(self._url, size, self._keys)

    def discard(self) -> None:
        self._spool.close()

    @contextmanager
    def _spooling(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"Cannot keep {urls.redact(self._url)} in {tempfile.gettempdir()} while it is "
                f"written: {error.strerror or error}. Point TMPDIR at a disk with room for it."
            ) from None


class OneFrameSeries:
    """Like an unindexed `ShardSeries` whose shards end only at `next_shard`."""

    def __init__(
        self,
        storage: Storage,
        url: str,
        name: Callable[[int], str],
        *,
        level: int,
        on_shard: Callable[[StoredShard], object] | None = None,
    ) -> None:
        self._storage, self._url, self._name = storage, url, name
        self._level, self._on_shard = level, on_shard
        self._shard: OneFrameShard | None = None
        self._count = 0

    def add(self, sample: EncodedSample) -> None:
        self._current().add(sample)

    def next_shard(self, metadata: bytes | None = None) -> None:
        if self._shard is None and metadata is None:
            return
        stored = self._current().store(metadata)
        self._shard, self._count = None, self._count + 1
        if self._on_shard is not None:
            self._on_shard(stored)

    def flush(self) -> None:
        """Nothing is stored in the background."""

    def abort(self) -> None:
        if self._shard is not None:
            self._shard.discard()
            self._shard = None

    def _current(self) -> OneFrameShard:
        if self._shard is None:
            url = urls.join(self._url, f"{self._name(self._count)}.tar.zst")
            self._shard = OneFrameShard(self._storage, url, self._level)
        return self._shard
