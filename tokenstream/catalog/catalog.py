"""Catalogs: a source's shards, each with an index, frozen at one moment."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from tokenstream.catalog.listing import Shard, list_source, stored_size
from tokenstream.catalog.scanning import scan
from tokenstream.catalog.skipping import SkipPolicy
from tokenstream.errors import DamagedError, DataError
from tokenstream.formats.index.builder import check_index
from tokenstream.formats.index.manifest import (
    Manifest,
    ShardEntry,
    content_digest,
    decode_manifest,
    digest,
    index_name,
)
from tokenstream.formats.index.table import Integers
from tokenstream.runtime.processes import FanOut
from tokenstream.runtime.progress import progress_bar
from tokenstream.storage import FileInfo, Storage, urls
from tokenstream.storage.cache import derived
from tokenstream.storage.retry import refetch_on_damage

_WORTH_PROCESSES = 64 << 20  # Fewer bytes are scanned before worker processes would have started.
_MANY_FILES = 2000
_SCAN_TRIES = 2


class Run(NamedTuple):
    shard: Shard
    number: int  # within the shard

    @property
    def checksum(self) -> str:
        return self.shard.entry["runs"]["checksum"][self.number]

    @property
    def byte_range(self) -> tuple[int, int]:
        """Where it lies in the file, or in the plain bytes of a sequential shard."""
        sizes = self.shard.entry["runs"]["size"]
        start = sum(sizes[: self.number])
        return start, start + sizes[self.number]


class Catalog:
    """Runs are numbered through the shards in order."""

    def __init__(self, shards: list[Shard], growing: bool) -> None:
        self.shards, self.growing = shards, growing
        counts = np.array([len(shard.entry["runs"]["size"]) for shard in shards], np.int64)
        self.first_run: Integers = np.concatenate([[0], np.cumsum(counts)])
        self.run_shard: Integers = np.repeat(np.arange(len(shards)), counts)

    def run(self, run: int) -> Run:
        shard = self.run_shard[run]
        return Run(self.shards[shard], int(run - self.first_run[shard]))

    def run_column(self, name: str) -> Integers:
        """One of the manifest's run columns: "size", "samples" or "payload"."""
        columns: list[Any] = [shard.entry["runs"] for shard in self.shards]
        return np.array([value for runs in columns for value in runs[name]], np.int64)

    @cached_property
    def digest(self) -> str:
        return content_digest(shard.entry for shard in self.shards)

    def info_values(self, name: str) -> list[Any]:
        """The distinct values that the shards' manifests give `name`, None included."""
        return list(dict.fromkeys(shard.info.get(name) for shard in self.shards))


def open_catalog(
    locations: Sequence[str],
    storage: Storage,
    *,
    whole_names: bool = False,
    policy: SkipPolicy | None = None,
    progress: bool = True,
) -> Catalog:
    """List `locations`, and scan into the cache each shard that has no index yet.

    `whole_names` makes a sample of each member name up to its last dot, as NeMo does. A `policy`
    that skips leaves out a shard that is too damaged to be indexed.
    """
    items, growing = list_source(locations, storage)
    found = {item: cached_shard(item, whole_names) for item in items if isinstance(item, FileInfo)}
    if missing := [file for file, shard in found.items() if shard is None]:
        with derived.lock(digest([*locations, whole_names])):
            found.update((file, cached_shard(file, whole_names)) for file in missing)
            missing = [file for file in missing if found[file] is None]
            for file, entry, index in scan_files(
                storage,
                missing,
                whole_names=whole_names,
                policy=policy,
                progress=progress,
                fan_out=FanOut(),
            ):
                found[file] = keep_shard(file, entry, index, whole_names)
    shards = [found[item] if isinstance(item, FileInfo) else item for item in items]
    return Catalog([shard for shard in shards if shard], growing)


def scan_files(
    storage: Storage,
    files: Sequence[FileInfo],
    *,
    whole_names: bool = False,
    policy: SkipPolicy | None = None,
    progress: bool = True,
    fan_out: FanOut,
) -> Iterator[tuple[FileInfo, ShardEntry, bytes]]:
    """Each file with its entry and index, as its scan ends."""
    task = partial(_scan_or_damage, storage, whole_names)
    total = sum(file.size for file in files)
    with (
        progress_bar("Indexing", total, show=progress and bool(files)) as advance,
        closing(suited_to(files, fan_out).map(task, files)) as done,
    ):
        for number, result in done:
            advance(files[number].size)
            if not isinstance(result, DamagedError):
                yield files[number], *result
            elif policy is None:
                raise result
            else:
                policy.handle(result, files[number].url)


def suited_to(items: Sequence[Shard | FileInfo], fan_out: FanOut) -> FanOut:
    """`fan_out`, without new processes where they would not see the files, or would not pay."""
    in_memory = any(urls.protocol(item.url) == "memory" for item in items)
    is_small = sum(map(stored_size, items)) < _WORTH_PROCESSES and len(items) < _MANY_FILES
    if in_memory or (is_small and fan_out.workers is None):
        return fan_out.without_local_processes()
    return fan_out


def _scan_or_damage(
    storage: Storage, whole_names: bool, file: FileInfo
) -> tuple[ShardEntry, bytes] | DamagedError:
    attempt = partial(scan, storage, file, whole_names=whole_names)
    try:
        return refetch_on_damage(file.url, attempt, tries=_SCAN_TRIES)
    except DamagedError as error:
        return error


def cached_shard(file: FileInfo, whole_names: bool = False) -> Shard | None:
    """The shard as this machine has scanned it, if it has and the file is unchanged."""
    if (data := derived.load(_cache_name(file, whole_names))) is not None:
        with suppress(DataError):
            (entry,) = decode_manifest(data, file.url).shards
            check_index(derived.load(index_name(entry)) or b"", entry, file.url)
            return Shard(file.url, entry, str(derived.path(index_name(entry))), {})
    return None


def keep_shard(file: FileInfo, entry: ShardEntry, index: bytes, whole_names: bool = False) -> Shard:
    """Keep a scan's result for this machine."""
    if derived.store(index_name(entry), index):
        derived.store(_cache_name(file, whole_names), Manifest([entry], {}).encode())
        return Shard(file.url, entry, str(derived.path(index_name(entry))), {})
    return Shard(file.url, entry, index, {})


def _cache_name(file: FileInfo, whole_names: bool) -> str:
    # A signature in the URL changes from day to day, and the version tells files apart without it.
    url = urls.redact(file.url) if file.version else file.url
    return f"shards/{digest([url, file.size, file.version, whole_names])}.json"
