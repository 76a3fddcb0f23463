"""Runs of shards that can only be decompressed from their start: one large frame, or gzip."""

import threading
from collections.abc import Iterator

from tokenstream.catalog.listing import Shard
from tokenstream.formats import compression
from tokenstream.formats.chunks import ChunkReader
from tokenstream.formats.manifest import checksum
from tokenstream.storage import Storage, urls

_REQUEST_SIZE = 2 << 20
_MOST_CURSORS = 24


class StreamRuns:
    """Reads on from where an earlier read of the shard stopped, and caches the runs that it passes.

    The plan keeps such a shard's runs in order, so this is quick even where no cache has room.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._lock = threading.Lock()
        self._shard_locks = [threading.Lock() for _ in range(64)]
        self._cursors: list[tuple[str, int, ChunkReader]] = []  # URL, next run; oldest first

    def read(self, shard: Shard, number: int) -> bytes:
        """The run's plain bytes, which the caller checks."""
        runs = shard.entry["runs"]
        use_cache = len(runs["size"]) > 1 or not urls.is_local(shard.url)
        if use_cache and (data := self._cached(runs["checksum"][number])) is not None:
            return data
        with self._shard_locks[hash(shard.url) % len(self._shard_locks)]:
            if use_cache and (data := self._cached(runs["checksum"][number])) is not None:
                return data
            at, stream = self._take_cursor(shard, number)
            for passed in range(at, number + 1):
                data = stream.read(runs["size"][passed])
                if use_cache and checksum(data) == runs["checksum"][passed]:
                    self._storage.cache.put(f"run-{runs['checksum'][passed]}", data)
            if number + 1 < len(runs["size"]):
                with self._lock:
                    self._cursors = [
                        *self._cursors[-_MOST_CURSORS:],
                        (shard.url, number + 1, stream),
                    ]
            return data or b""

    def forget(self, shard: Shard) -> None:
        with self._lock:
            self._cursors = [cursor for cursor in self._cursors if cursor[0] != shard.url]

    def _cached(self, run_checksum: str) -> bytes | None:
        data = self._storage.cache.get(f"run-{run_checksum}")
        if data is not None and checksum(data) != run_checksum:
            self._storage.cache.drop(f"run-{run_checksum}")
            return None
        if data is not None:
            self._storage.counters.add("cache_hits")
        return data

    def _take_cursor(self, shard: Shard, number: int) -> tuple[int, ChunkReader]:
        with self._lock:
            usable = [c for c in self._cursors if c[0] == shard.url and c[1] <= number]
            if usable:
                self._cursors.remove(nearest := max(usable, key=lambda cursor: cursor[1]))
                return nearest[1:]
        where = urls.redact(shard.url)
        kind, chunks = compression.sniff(_chunks(self._storage, shard), where)
        return 0, ChunkReader(compression.decompress_stream(chunks, kind, where))


def _chunks(storage: Storage, shard: Shard) -> Iterator[bytes]:
    # Plain requests, so that a paused cursor holds no file, connection or thread.
    size = shard.entry["size"]
    for start in range(0, size, _REQUEST_SIZE):
        yield storage.read_range(
            shard.url, start, min(size, start + _REQUEST_SIZE), object_size=size
        )
