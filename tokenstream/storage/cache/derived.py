"""What is worked out once and kept in the cache: indexes, plans and snapshots.

A cache that cannot be written costs time, never an error. `load`, `store` and `lock` are for this
machine alone. `find`, `keep` and `once` go on to the shared cache, if there is one.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TypeVar

from tokenstream.errors import StorageError
from tokenstream.storage.cache import shared
from tokenstream.storage.cache.folder import INDEXES, cache_dir
from tokenstream.storage.locks import file_lock
from tokenstream.storage.storage import Storage

T = TypeVar("T")

# Another machine's turn may end with nothing to download: it failed, or may not share its result.
_TURNS_TO_WAIT_FOR = 2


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


def find(name: str, parse: Callable[[bytes], T | None]) -> T | None:
    """`parse` gives None for bytes that are damaged."""
    if (data := load(name)) is not None and (found := parse(data)) is not None:
        return found
    if (data := shared.read(name)) is not None and (found := parse(data)) is not None:
        store(name, data)
        return found
    return None


def keep(name: str, data: bytes) -> None:
    store(name, data)
    shared.write(name, data)


def once(name: str, look: Callable[[], T | None], work_out: Callable[[], T]) -> T:
    """What `look` finds, or else what `work_out` gives and keeps, while all others wait for it."""
    with lock(name):
        for _ in range(_TURNS_TO_WAIT_FOR):
            if (found := look()) is not None:
                return found
            if not shared.is_writable():
                return work_out()
            with shared.turn(name) as is_ours:
                if is_ours:  # Another machine's turn may have ended just before.
                    return work_out() if (found := look()) is None else found
        return work_out() if (found := look()) is None else found
