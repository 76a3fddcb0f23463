"""Runs of shards that can only be decompressed from their start: one large frame, or gzip."""

import threading
from collections.abc import Iterator

from tokenstream.catalog.listing import Shard
from tokenstream.formats import compression
from tokenstream.formats.chunks import ChunkReader
from tokenstream.formats.index.manifest import checksum
from tokenstream.storage import Storage, urls

_REQUEST_SIZE = 2 << 20
_MOST_CURSORS = 24
_MOST_HELD = 64 << 20
_SHORT_SKIP = 8  # runs


class StreamRuns:
    """Reads on from where an earlier read of the shard stopped, and keeps the runs that it passes.

    The plan keeps such a shard's runs in order, so this is quick even where no cache has room.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._lock = threading.Lock()
        self._shard_locks = [threading.Lock() for _ in range(64)]
        self._cursors: list[tuple[str, int, ChunkReader]] = []  # URL, next run; oldest first
        self._held: dict[str, bytes] = {}  # by checksum; oldest first

    def read(self, shard: Shard, number: int) -> bytes:
        """The run's plain bytes, which the caller checks."""
        runs = shard.entry["runs"]
        if (data := self._kept(runs["checksum"][number])) is not None:
            return data
        with self._shard_locks[hash(shard.url) % len(self._shard_locks)]:
            if (data := self._kept(runs["checksum"][number])) is not None:
                return data
            at, stream = self._take_cursor(shard, number)
            # Decompressing a few local runs again costs less than writing them and reading back.
            to_cache = number - at > _SHORT_SKIP or not urls.is_local(shard.url)
            for passed in range(at, number + 1):
                data, name = stream.read(runs["size"][passed]), runs["checksum"][passed]
                if to_cache and self._storage.cache.limit:
                    if checksum(data) == name:
                        self._storage.cache.put(f"run-{name}", data)
                elif passed < number:
                    self._hold(name, data)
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
            self._held.clear()

    def _hold(self, run_checksum: str, data: bytes) -> None:
        """Threads ask out of turn, and a run that was just passed would cost a new start."""
        with self._lock:
            self._held[run_checksum] = data
            while sum(map(len, self._held.values())) > _MOST_HELD:
                del self._held[next(iter(self._held))]

    def _kept(self, run_checksum: str) -> bytes | None:
        with self._lock:
            if (data := self._held.pop(run_checksum, None)) is not None:
                return data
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
