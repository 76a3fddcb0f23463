"""What a reader needs from each kind of shard file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

from tokenstream.catalog.catalog import Run
from tokenstream.catalog.listing import Shard
from tokenstream.errors import DamagedError
from tokenstream.formats.bf16.container import Profile
from tokenstream.formats.index.manifest import checksum
from tokenstream.formats.index.table import RunTable
from tokenstream.storage import Storage, urls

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


class Container(ABC):
    """One way in which a file holds runs. Shared by the threads of one process.

    With `salvage`, a damaged run comes back too, and only its damaged blocks raise.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    @abstractmethod
    def parse_table(self, run: Run, data: bytes | memoryview) -> RunTable:
        """The run's table from an index, once it is known to agree with the manifest."""

    def table_without_index(self, run: Run) -> RunTable | None:
        """None where tables are stored in an index."""
        return None

    @abstractmethod
    def fetch(self, run: Run, table: Callable[[], RunTable], *, salvage: bool) -> FetchedRun: ...

    def fetch_part(
        self, run: Run, table: RunTable, blocks: range, around: range, *, salvage: bool
    ) -> FetchedRun:
        """Where `table` is an outline, the result's own table has the documents of `blocks`."""
        return self.fetch(run, lambda: table, salvage=salvage)


def check_run(run: Run, data: bytes | memoryview) -> None:
    if checksum(data) != run.checksum:
        raise mismatch(run.label, *run.byte_range)


def mismatch(label: str, start: int, end: int) -> DamagedError:
    return DamagedError(
        f"The shard {label} does not match its index between bytes {start:,} and {end:,}: it "
        "is damaged, or was replaced. Restore it from a copy, or pass over the damage with "
        "on_error='skip'."
    )


def table_label(shard: Shard) -> str:
    return f"The index of {urls.redact(shard.url)}"


@lru_cache(maxsize=16)
def _parse_profile(text: str) -> Profile:
    return Profile.from_json(text.encode(), "the manifest")
