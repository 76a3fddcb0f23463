"""What a reader needs from each kind of shard file."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from tokenstream.catalog.catalog import Run
from tokenstream.storage import Storage

Check = Callable[[bytes | memoryview], object]  # raises DamagedError for wrong bytes


class Extent(NamedTuple):
    """A stretch of one block's plain bytes, such as a tar member."""

    block_start: int  # counted as `Run.byte_range` is
    block_size: int
    block_plain_size: int
    offset: int  # in the block's plain bytes
    size: int


class Container(ABC):
    """One way in which a file holds runs. Shared by the threads of one process."""

    is_compressed: bool  # If not, an extent can be read in place, as a part of the file.

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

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
