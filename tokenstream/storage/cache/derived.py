"""What is worked out once for each machine and kept in the cache: indexes, plans and snapshots.

A cache that cannot be written costs time, never an error.
"""

from contextlib import AbstractContextManager, suppress
from pathlib import Path

from tokenstream.errors import StorageError
from tokenstream.storage.cache.folder import INDEXES, cache_dir
from tokenstream.storage.locks import file_lock
from tokenstream.storage.storage import Storage


def path(name: str) -> Path:
    """`name` must be one that folder.py knows as ours, or the file is never cleared."""
    return cache_dir() / INDEXES / name


def load(name: str) -> bytes | None:
    with suppress(OSError):
        return path(name).read_bytes()
    return None


def store(name: str, data: bytes) -> bool:
    with suppress(StorageError):
        Storage().write(str(path(name)), data)
        return True
    return False


def lock(name: str) -> AbstractContextManager[object]:
    """Lets one process do the work while the others wait. The system frees it if that one dies."""
    return file_lock(str(path(f"locks/{name}")), timeout=None)
