"""What is worked out once for each machine and kept in the cache: indexes, plans and snapshots.

A cache that cannot be written costs time, never an error.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from tokenstream.errors import StorageError
from tokenstream.storage.cache.ranges import cache_dir
from tokenstream.storage.storage import Storage


def path(name: str) -> Path:
    return cache_dir() / "index" / name


def load(name: str) -> bytes | None:
    with suppress(OSError):
        return path(name).read_bytes()
    return None


def store(name: str, data: bytes) -> bool:
    with suppress(StorageError):
        Storage().write(str(path(name)), data)
        return True
    return False


@contextmanager
def lock(name: str) -> Iterator[None]:
    """Lets one process do the work while the others wait. The system frees it if that one dies."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            file = path(f"locks/{name}")
            file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(file))
        yield
