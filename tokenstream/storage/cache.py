"""A disk cache that the processes of one machine share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tokenstream.errors import StorageError
from tokenstream.storage import local


def cache_dir() -> Path:
    if chosen := os.environ.get("TOKENSTREAM_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tokenstream"


class Cache:
    def get(self, key: str) -> bytes | None:
        with suppress(StorageError):
            return local.read(str(cache_dir() / "blocks" / key))
        return None

    def put(self, key: str, data: bytes) -> None:
        with suppress(StorageError), local.LocalFile(str(cache_dir() / "blocks" / key)) as file:
            file.write(data)

    def drop(self, key: str) -> None:
        with suppress(StorageError):
            local.remove(str(cache_dir() / "blocks" / key))

    @contextmanager
    def lock(self, key: str) -> Iterator[None]:
        yield
