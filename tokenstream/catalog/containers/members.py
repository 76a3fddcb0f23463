"""What shards share whose samples are files: the members of a tar, or a lone npz or npy."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import xxhash

from tokenstream.catalog.catalog import Run
from tokenstream.catalog.containers.base import (
    Container,
    FetchedRun,
    Wanted,
    check_run,
    table_label,
)
from tokenstream.catalog.listing import Shard
from tokenstream.catalog.skipping import SKIPPABLE
from tokenstream.errors import DamagedError
from tokenstream.formats import limits
from tokenstream.formats.index.table import RunTable, check_table

Check = Callable[[bytes | memoryview], object]  # raises DamagedError for wrong bytes


class Extent(NamedTuple):
    """A stretch of one block's plain bytes, such as a tar member."""

    block_start: int  # counted as `Run.byte_range` is
    block_size: int
    block_plain_size: int
    offset: int  # in the block's plain bytes
    size: int


class MemberContainer(Container):
    """A run is checked as a whole, by the manifest's checksum."""

    is_compressed: bool  # If not, an extent can be read in place, as a part of the file.

    def parse_table(self, run: Run, data: bytes | memoryview) -> RunTable:
        return parse_table(run, data)

    def fetch(self, run: Run, table: Callable[[], RunTable], *, salvage: bool) -> FetchedRun:
        runs = run.shard.entry["runs"]
        try:
            data, damage = self.read_run(run, partial(check_run, run)), None
        except SKIPPABLE as error:
            if not salvage:
                raise
            data, damage = b"", error
            with suppress(*SKIPPABLE):
                data = self.salvage_run(run)
        if runs["table_at"] and not damage:
            at, size = runs["table_at"][run.number], runs["table_size"][run.number]
            found = parse_table(run, memoryview(data)[at : at + size])
        else:
            found = table()
        limits.BLOCK.check(max(found.block_plain_size), f"A block of {run.label}")
        return _WholeRun(run.shard, self, found, data, damage)

    @abstractmethod
    def read_run(self, run: Run, check: Check) -> bytes | memoryview:
        """The bytes that the run's checksum covers, once they have passed `check`."""

    @abstractmethod
    def salvage_run(self, run: Run) -> bytes:
        """As much of a damaged run as is there, unchecked."""

    @abstractmethod
    def read_extent(self, run: Run, extent: Extent, check: Check, cache_key: str) -> bytes:
        """The extent's bytes, once they have passed `check`. `cache_key` names their content."""

    def plain_block(self, block: memoryview, plain_size: int, label: str) -> memoryview:
        """A block's plain bytes, from its part of what `read_run` gave."""
        return block


class _WholeRun(FetchedRun):
    """A run in memory. With `damage`, it was salvaged and failed its checksum."""

    def __init__(
        self,
        shard: Shard,
        container: MemberContainer,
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


def parse_table(run: Run, data: bytes | memoryview) -> RunTable:
    label = table_label(run.shard)
    table = RunTable(data, label)
    check_table(table, run.shard.entry, run.number, label)
    return table
