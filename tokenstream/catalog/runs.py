"""Fetching runs and their tables, verified against the manifest."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

import xxhash

from tokenstream.catalog.catalog import Run
from tokenstream.catalog.containers.sequential import StreamRuns
from tokenstream.catalog.listing import Shard
from tokenstream.errors import DamagedError, NotFoundError
from tokenstream.formats import compression, limits
from tokenstream.formats.bf16.container import Profile
from tokenstream.formats.index import builder as index
from tokenstream.formats.index.manifest import checksum
from tokenstream.formats.index.table import RunTable
from tokenstream.storage import Storage, urls

# What `on_error="skip"` may pass over. A network that is down is not damage.
SKIPPABLE = (DamagedError, NotFoundError)

_STREAM_TRIES = 3


class FetchedRun:
    def __init__(
        self, run: Run, table: RunTable, data: bytes | memoryview, damage: Exception | None
    ) -> None:
        self.table, self.where = table, urls.redact(run.shard.url)
        self._shard, self._data, self._damage = run.shard, memoryview(data), damage

    @property
    def profile(self) -> Profile | None:
        text = self._shard.info.get("bf16_profile")
        return None if text is None else _parse_profile(text)

    def block(self, number: int) -> memoryview:
        """A block's plain bytes. In a salvaged run, raises unless this block is whole."""
        table, what = self.table, f"The shard {self.where}"
        start, size = table.block_offset[number], table.block_plain_size[number]
        data = self._data[start : start + table.block_size[number]]
        try:
            if self._shard.entry["container"] == "zstd":
                data = memoryview(compression.decompress_frame(data, size, what))
        except DamagedError as error:
            raise self._damage or error from None
        if self._damage and xxhash.xxh3_64_intdigest(data) != table.block_checksum[number]:
            raise self._damage
        return data

    def block_samples(self, number: int) -> Iterator[tuple[int, dict[str, memoryview]]]:
        """A block's samples: each one's number in the run, and its members by extension."""
        table, data = self.table, self.block(number)
        for sample in table.block_range(number):
            yield (
                sample,
                {
                    extension: data[offset : offset + size]
                    for extension, offset, size in table.sample_members(sample)
                },
            )


class RunReader:
    """Safe to share between threads. Make one in each process."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._streams = StreamRuns(storage)

    def index_file(self, shard: Shard) -> bytes:
        if isinstance(shard.index_file, bytes):
            return shard.index_file
        where = urls.redact(shard.index_file)
        try:
            return self._storage.read(
                shard.index_file, check=lambda data: index.check_index(data, shard.entry, where)
            )
        except NotFoundError:
            raise _no_index(shard) from None

    def tables(self, shard: Shard) -> Iterator[RunTable]:
        """The table of each run, from one read of the index and none of the shard."""
        data = memoryview(self.index_file(shard))
        for start, end in index.table_ranges(shard.entry):
            yield RunTable(data[start:end], _table_label(shard))

    def table(self, run: Run) -> RunTable:
        shard, what = run.shard, _table_label(run.shard)
        start, end = index.table_ranges(shard.entry)[run.number]
        if isinstance(shard.index_file, bytes):
            return RunTable(shard.index_file[start:end], what)
        parsed: list[RunTable] = []
        try:
            self._storage.read_range(
                shard.index_file,
                start,
                end,
                check=lambda data: parsed.append(RunTable(data, what)),
                cache_key=f"table-{shard.entry['index']}-{run.number}",
            )
        except NotFoundError:
            raise _no_index(shard) from None
        return parsed[-1]

    def fetch(self, run: Run, *, salvage: bool = False) -> FetchedRun:
        """With `salvage`, a damaged run comes back too, and only its damaged blocks raise."""
        runs = run.shard.entry["runs"]
        try:
            data, damage = self._verified(run), None
        except SKIPPABLE as error:
            if not salvage:
                raise
            data, damage = self._unverified(run), error
        if runs["table_at"] and not damage:
            at, size = runs["table_at"][run.number], runs["table_size"][run.number]
            table = RunTable(memoryview(data)[at : at + size], _table_label(run.shard))
        else:
            table = self.table(run)
        limits.BLOCK.check(max(table.block_plain_size), f"A block of {urls.redact(run.shard.url)}")
        return FetchedRun(run, table, data, damage)

    def _verified(self, run: Run) -> bytes | memoryview:
        shard, (start, end) = run.shard, byte_range(run)
        expected = shard.entry["runs"]["checksum"][run.number]

        def check(data: bytes | memoryview) -> None:
            if checksum(data) != expected:
                raise DamagedError(
                    f"The shard {urls.redact(shard.url)} does not match its index between bytes "
                    f"{start:,} and {end:,}: it is damaged, or was replaced. Restore it from a "
                    "copy, or pass over the damage with on_error='skip'."
                )

        if shard.entry["container"] != "stream":
            return self._storage.read_view(
                shard.url,
                start,
                end,
                check=check,
                cache_key=f"run-{expected}",
                object_size=shard.entry["size"],
            )
        tries = 1 if urls.is_local(shard.url) else _STREAM_TRIES
        while True:
            try:
                check(data := self._streams.read(shard, run.number))
                return data
            except DamagedError:
                self._streams.forget(shard)
                if not (tries := tries - 1):
                    raise

    def _unverified(self, run: Run) -> bytes:
        """As much of the run as is there."""
        start, end = byte_range(run)
        with suppress(*SKIPPABLE):
            if run.shard.entry["container"] == "stream":
                return self._streams.read(run.shard, run.number)
            if (file := self._storage.stat(run.shard.url)) and file.size > start:
                return self._storage.read_range(run.shard.url, start, min(end, file.size))
        return b""


def byte_range(run: Run) -> tuple[int, int]:
    sizes = run.shard.entry["runs"]["size"]
    start = sum(sizes[: run.number])
    return start, start + sizes[run.number]


@lru_cache(maxsize=16)
def _parse_profile(text: str) -> Profile:
    return Profile.from_json(text.encode(), "the manifest")


def _table_label(shard: Shard) -> str:
    return f"The index of {urls.redact(shard.url)}"


def _no_index(shard: Shard) -> NotFoundError:
    return NotFoundError(
        f"{_table_label(shard)} is missing: {urls.redact(str(shard.index_file))}. "
        "Copy it along with the shards, or run `tokenstream index` on their folder."
    )
