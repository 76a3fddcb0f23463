"""What `Storage` needs from each kind of storage."""

from abc import ABC, abstractmethod
from types import TracebackType
from typing import NamedTuple


class FileInfo(NamedTuple):
    url: str
    size: int
    version: str  # An ETag, a modification time or a CID. Empty when unknown.


class PendingFile(ABC):
    """A file in the making. It appears under its name only on `commit`."""

    @abstractmethod
    def write(self, data: bytes | bytearray | memoryview) -> int: ...

    @abstractmethod
    def commit(self) -> None:
        """Block until the file is safely stored. May be called from another thread."""

    @abstractmethod
    def discard(self) -> None:
        """Leave nothing behind. Does nothing after `commit`."""

    def __enter__(self) -> "PendingFile":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.commit()
        else:
            self.discard()
