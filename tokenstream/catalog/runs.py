"""Fetching runs and their tables, verified against the manifest."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from typing import TypeVar

import xxhash

from tokenstream.catalog.catalog import Run, scan_again
from tokenstream.catalog.containers import Container, Containers
from tokenstream.catalog.listing import Shard
from tokenstream.errors import DamagedError, DataError, NotFoundError, StorageError
from tokenstream.formats import limits
from tokenstream.formats.bf16.container import Profile
from tokenstream.formats.index.builder import check_index, table_ranges
from tokenstream.formats.index.manifest import checksum, index_name
from tokenstream.formats.index.table import RunTable, check_table
from tokenstream.storage import Storage, urls
from tokenstream.storage.cache import derived

T = TypeVar("T")

# What `on_error="skip"` may pass over. A network that is down is not damage.
SKIPPABLE = (DamagedError, NotFoundError)


# Tells which ranges of a block's plain bytes are needed; None for all. Asked only of huge blocks.
Wanted = Callable[[], Iterable[tuple[int, int]] | None]


class FetchedRun(ABC):
    """A run's table, and its blocks on demand."""

    def __init__(self, shard: Shard, table: RunTable) -> None:
        self.table = table
        self.label = urls.redact(shard.url)  # names the shard in errors
        self._shard = shard

    @property
    def profile(self) -> Profile | None:
        text = self._shard.info.get("bf16_profile")
        return None if text is None else _parse_profile(text)

    @abstractmethod
    def block(self, number: int, wanted: Wanted | None = None) -> memoryview:
        """A block's plain bytes, once they are known to be right. Others than `wanted` are void."""

    def block_samples(self, number: int) -> Iterator[tuple[int, dict[str, memoryview]]]:
        """A block's samples: each one's number in the run, and its members by extension."""
        table, data = self.table, self.block(number)
        for sample in table.block_range(number):
            members = {
                extension: data[offset : offset + size]
                for extension, offset, size in table.sample_members(sample)
            }
            yield sample, members


class _WholeRun(FetchedRun):
    """A run in memory. With `damage`, it was salvaged and failed its checksum."""

    def __init__(
        self,
        shard: Shard,
        container: Container,
        table: RunTable,
        data: bytes | memoryview,
        damage: Exception | None,
    ) -> None:
        super().__init__(shard, table)
        self._container = container
        self._data = memoryview(data)
        self._damage = damage

    def block(self, number: int, wanted: Wanted | None = None) -> memoryview:
        whole, label = self.table.stored_blocks[number], f"The shard {self.label}"
        frames = self.table.slices(number) if self._container.is_compressed else []
        try:
            parts = [
                self._container.plain_block(
                    self._data[f.offset : f.offset + f.size], f.plain_size, label
                )
                for f in frames or [whole]
            ]
        except DamagedError as error:
            raise self._damage or error from None
        data = memoryview(b"".join(parts)) if frames else parts[0]
        if self._damage and xxhash.xxh3_64_intdigest(data) != whole.checksum:
            raise self._damage
        return data


class RunReader:
    """Safe to share between threads. Make one in each process."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._containers = Containers(storage)
        # By URL, what a second scan found that the cache cannot hold.
        self._scanned_again: dict[str, Shard | DamagedError] = {}

    def __reduce__(self) -> tuple[type["RunReader"], tuple[Storage]]:
        return RunReader, (self._storage,)

    def container_of(self, shard: Shard) -> Container:
        return self._containers.of(shard)

    def index_file(self, shard: Shard) -> bytes:
        return self._from_index(shard, self._read_index)

    def tables(self, shard: Shard) -> Iterator[RunTable]:
        """The table of each run, from one read of the index and none of the shard."""
        shard, data = self._from_index(shard, lambda found: (found, self._read_index(found)))
        for number, (start, end) in enumerate(table_ranges(shard.entry)):
            yield parse_table(Run(shard, number), memoryview(data)[start:end])

    def table(self, run: Run) -> RunTable:
        return self._from_index(run.shard, lambda found: self._read_table(Run(found, run.number)))

    def _from_index(self, shard: Shard, read: Callable[[Shard], T]) -> T:
        """A fault in the cache's index is none of the shard's, which is then scanned again."""
        try:
            return read(shard)
        except (DataError, StorageError):
            if not shard.in_cache:
                raise
        found = self._scanned_again.get(shard.url)
        if isinstance(found, DamagedError):
            raise DamagedError(str(found))
        if found is None:
            try:
                found = scan_again(self._storage, shard)
            except DamagedError as error:
                self._scanned_again[shard.url] = DamagedError(str(error))
                raise
            if derived.load(index_name(found.entry)) != found.index_file:
                self._scanned_again[shard.url] = found
        return read(found)

    def _read_index(self, shard: Shard) -> bytes:
        if isinstance(shard.index_file, bytes):
            return shard.index_file
        label = urls.redact(shard.index_file)

        def checked(data: bytes) -> bytes:
            check_index(data, shard.entry, label)
            return data

        try:
            return self._storage.read(shard.index_file, parse=checked)
        except NotFoundError:
            raise _no_index(shard) from None

    def _read_table(self, run: Run) -> RunTable:
        shard = run.shard
        start, end = table_ranges(shard.entry)[run.number]
        if isinstance(shard.index_file, bytes):
            return parse_table(run, shard.index_file[start:end])
        try:
            return self._storage.parse_range(
                shard.index_file,
                start,
                end,
                parse=partial(parse_table, run),
                cache_key=f"table-{shard.entry['index']}-{run.number}",
            )
        except NotFoundError:
            raise _no_index(shard) from None

    def fetch(self, run: Run, *, salvage: bool = False) -> FetchedRun:
        """With `salvage`, a damaged run comes back too, and only its damaged blocks raise."""
        runs, container = run.shard.entry["runs"], self._containers.of(run.shard)
        try:
            data, damage = container.read_run(run, partial(_check_run, run)), None
        except SKIPPABLE as error:
            if not salvage:
                raise
            data, damage = _salvage(container, run), error
        if runs["table_at"] and not damage:
            at, size = runs["table_at"][run.number], runs["table_size"][run.number]
            table = parse_table(run, memoryview(data)[at : at + size])
        else:
            table = self.table(run)
        limits.BLOCK.check(max(table.block_plain_size), f"A block of {urls.redact(run.shard.url)}")
        return _WholeRun(run.shard, container, table, data, damage)


def parse_table(run: Run, data: bytes | memoryview) -> RunTable:
    """The run's table, once it is known to agree with the manifest."""
    label = _table_label(run.shard)
    table = RunTable(data, label)
    check_table(table, run.shard.entry, run.number, label)
    return table


def _check_run(run: Run, data: bytes | memoryview) -> None:
    if checksum(data) != run.checksum:
        raise mismatch(run, *run.byte_range)


def mismatch(run: Run, start: int, end: int) -> DamagedError:
    return DamagedError(
        f"The shard {run.label} does not match its index between bytes {start:,} and {end:,}: it "
        "is damaged, or was replaced. Restore it from a copy, or pass over the damage with "
        "on_error='skip'."
    )


def _salvage(container: Container, run: Run) -> bytes:
    try:
        return container.salvage_run(run)
    except SKIPPABLE:
        return b""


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
