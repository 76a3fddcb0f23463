"""A disk cache with a size limit, which the processes of one machine share.

    blocks-v1/KEY      the XXH3-128 digest of the data (16 bytes), then the data
    blocks-v1/.usage   never less than the bytes of the entries, so that most writes need no scan
    locks/             a file for each lock that is held now

An entry takes its full size before it is filled and gets its digest last. So the limit covers
unfinished entries, and one that is unfinished or damaged reads as absent.
"""

import logging
import os
import shutil
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from tokenstream.arguments import parse_size
from tokenstream.storage.cache import folder
from tokenstream.storage.cache.folder import BLOCKS, KEY, LOCKS, cache_dir
from tokenstream.storage.locks import file_lock, locked_file

log = logging.getLogger("tokenstream")

DEFAULT_LIMIT = 20 * 10**9
_DIGEST = 16
_PAGE = 4096
_KEPT_AFTER_EVICTION = 0.9
_MOST_KEPT_FREE = 2 * 10**9
_USAGE_DIGITS = 20
_USAGE_WAIT_SECONDS = 10
_USAGE = f"{BLOCKS}/.usage"


class Usage(NamedTuple):
    files: int
    size: int


class Cache:
    """Keys name content, so an entry is never stale. A full or read-only disk raises nothing."""

    def __init__(self, *, is_on: bool = True) -> None:
        self._is_on = is_on
        self._warned = False

    @property
    def limit(self) -> int:
        """In bytes. 0 when the cache is off."""
        text = os.environ.get("TOKENSTREAM_CACHE_SIZE", "").strip()
        if not self._is_on or text.lower() == "off":
            return 0
        return parse_size(text, "TOKENSTREAM_CACHE_SIZE") if text else DEFAULT_LIMIT

    def get(self, key: str) -> bytes | None:
        path = _entry(key)
        if not self.limit:
            return None
        try:
            with open(path, "rb", buffering=0) as file:
                digest, data = file.read(_DIGEST), file.read()
        except OSError:
            return None
        if xxhash.xxh3_128_digest(data) != digest:
            return None
        with suppress(OSError):
            os.utime(path)  # Eviction takes the least recently used first.
        return data

    def put(self, key: str, data: bytes) -> None:
        path, size = _entry(key), _DIGEST + len(data)
        if _on_disk(size) > self.limit:
            return
        try:
            file = self._reserve(path, size)
            if file is None:
                return self._warn("the disk is full or cannot be written")
            with file:
                digest = xxhash.xxh3_128_digest(data)
                if os.pwrite(file.fileno(), data, _DIGEST) < len(data):
                    raise OSError("the disk is full")
                file.write(digest)
        except OSError as error:
            self.drop(key)
            self._warn(error.strerror or str(error))

    def drop(self, key: str) -> None:
        with suppress(OSError):
            os.unlink(_entry(key))

    def lock(self, key: str, *, timeout: float | None = None) -> AbstractContextManager[object]:
        """Saves repeated work. It is not held where the disk has no locks, or after `timeout`."""
        return file_lock(f"{cache_dir()}/{LOCKS}/{_file_name(key)}", timeout)

    def usage(self) -> tuple[Usage, Usage]:
        """What the blocks take, and what the indexes take."""
        return _measure(folder.blocks()), _measure(folder.indexes())

    def clear(self, *, indexes: bool = True) -> None:
        """Remove only what is ours: the folder may be one that the user also keeps files in."""
        ours: list[os.PathLike[str]] = [*folder.blocks(), *folder.locks(), cache_dir() / _USAGE]
        with suppress(OSError), open(cache_dir() / "usage", "rb") as file:  # As 0.1 named it.
            if _parse_usage(file.read(_USAGE_DIGITS + 1)) is not None:
                ours.append(Path(file.name))
        if indexes:
            ours += folder.indexes()
        folder.remove(ours)

    def _reserve(self, path: str, size: int) -> BinaryIO | None:
        """An empty entry of its full size. All writers take turns here, so it does little."""
        spare = _spare_bytes()
        with locked_file(f"{cache_dir()}/{_USAGE}", _USAGE_WAIT_SECONDS) as usage:
            if usage is None or not self._make_room(usage, _on_disk(size), spare):
                return None
            try:
                file = open(path, "xb", buffering=0)  # noqa: SIM115
            except FileExistsError:  # A damaged entry, which someone may still have open.
                os.unlink(path)
                file = open(path, "xb", buffering=0)  # noqa: SIM115
            file.truncate(size)
            return file

    def _make_room(self, usage: int, needed: int, spare: int) -> bool:
        used, limit = _parse_usage(os.pread(usage, _USAGE_DIGITS, 0)), self.limit
        if used is None or used + needed > limit or needed > spare:
            entries = sorted(_scan())
            used = sum(size for _, size, _ in entries)
            limit = min(limit, used + _spare_bytes())  # Another thread may just have made room.
            for _, size, path in entries:
                if used + needed <= limit * _KEPT_AFTER_EVICTION:
                    break
                with suppress(FileNotFoundError):
                    os.unlink(path)
                used -= size
            if used + needed > limit:
                return False
        os.pwrite(usage, str(used + needed).zfill(_USAGE_DIGITS).encode(), 0)
        return True

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "Cannot add to the cache in %s (%s), so data is streamed without it. "
                "TOKENSTREAM_CACHE moves the cache.",
                cache_dir(),
                reason,
            )


def _file_name(key: str) -> str:
    """A name that is known as ours. A key such as "run-CHECKSUM" is one already."""
    return key if KEY.fullmatch(key) else f"key-{xxhash.xxh3_128_hexdigest(key.encode())}"


def _entry(key: str) -> str:
    return f"{cache_dir()}/{BLOCKS}/{_file_name(key)}"


def _spare_bytes() -> int:
    try:
        disk = shutil.disk_usage(cache_dir())
    except FileNotFoundError:
        cache_dir().mkdir(parents=True, exist_ok=True)
        disk = shutil.disk_usage(cache_dir())
    return disk.free - min(disk.total // 20, _MOST_KEPT_FREE)  # Checkpoints need room too.


def _parse_usage(text: bytes) -> int | None:
    return int(text) if len(text) == _USAGE_DIGITS and text.isdigit() else None


def _on_disk(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def _scan() -> list[tuple[int, int, str]]:
    """Each entry's time of last use, size on disk and path."""
    entries = []
    for entry in folder.blocks():
        with suppress(FileNotFoundError):
            status = entry.stat()
            entries.append((status.st_mtime_ns, _on_disk(status.st_size), entry.path))
    return entries


def _measure(files: Iterable["os.DirEntry[str]"]) -> Usage:
    sizes = []
    for file in files:
        with suppress(OSError):
            sizes.append(file.stat().st_size)
    return Usage(len(sizes), sum(sizes))
