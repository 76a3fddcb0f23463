"""What `Storage` needs from each kind of storage."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import IO, NamedTuple

from tokenstream.errors import StorageError
from tokenstream.storage import urls
from tokenstream.storage.retry import Retrier

_PARTIAL = re.compile(r"\..*\.[0-9a-f]{8,}\.partial", re.DOTALL)


def partial_name(name: str, tag: str = "") -> str:
    """A hidden name for a file that is not yet whole. `tag` is hexadecimal."""
    return f".{name[:50]}.{os.urandom(4).hex()}{tag}.partial"


def is_partial(name: str) -> bool:
    return _PARTIAL.fullmatch(name) is not None


class FileInfo(NamedTuple):
    url: str
    size: int
    version: str  # An ETag, a modification time or a CID. Empty when unknown.


class Reply(NamedTuple):
    """The answer to a read. `chunks` begins at the first byte that was asked for."""

    chunks: Iterator[bytes]
    size: int | None  # Of the whole object.
    version: str
    close: Callable[[], object] = lambda: None
    ranged: bool = True  # False when the server sends everything, whatever is asked.


class Backend(ABC):
    """One kind of remote storage, shared by the threads of one process.

    `get` makes one attempt, since its caller knows where to continue. The other methods retry
    through `retrier`.
    """

    @abstractmethod
    def get(self, url: str, start: int, end: int | None, retrier: Retrier) -> Reply: ...

    @abstractmethod
    def stat(self, url: str, retrier: Retrier) -> FileInfo | None: ...

    @abstractmethod
    def files(self, url: str, retrier: Retrier, *, deep: bool) -> list[FileInfo]:
        """The files in a folder, and with `deep` those in the folders below it."""

    def hides_absence(self, url: str, retrier: Retrier) -> bool:
        """Whether a refusal to read `url` may only mean that there is no such file."""
        return False

    def check_writable(self, url: str) -> None:
        raise StorageError(
            f"Cannot write to {urls.redact(url)}: {urls.protocol(url)}:// is read-only. "
            "Write to a folder or a bucket. `tokenstream publish` puts a folder on IPFS."
        )

    def put(
        self, url: str, file: IO[bytes], size: int, retrier: Retrier, *, exclusive: bool
    ) -> None:
        """Store all of `file` under `url`, or nothing."""
        self.check_writable(url)

    def copy(self, source: str, target: str, retrier: Retrier) -> bool:
        """Copy on the server, all or nothing. False where it cannot."""
        return False

    def remove(self, url: str, retrier: Retrier) -> None:
        self.check_writable(url)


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
