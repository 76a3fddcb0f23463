"""Catalogs: a source's shards, each with an index, frozen at one moment."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from tokenstream.catalog.listing import Shard, list_source, pretokenized_shard, stored_size
from tokenstream.catalog.pretokenized.finding import list_with_pretokenized
from tokenstream.catalog.pretokenized.layout import PretokenizedFile, TokenOptions
from tokenstream.catalog.pretokenized.scanning import scan_tokens
from tokenstream.catalog.scanning import scan
from tokenstream.catalog.skipping import SkipPolicy
from tokenstream.errors import DamagedError, DataError
from tokenstream.formats.index.builder import BLOCK_SIZE, check_index
from tokenstream.formats.index.manifest import (
    Manifest,
    ShardEntry,
    content_digest,
    decode_manifest,
    digest,
    index_name,
)
from tokenstream.formats.index.table import HUGE_BLOCK, Integers
from tokenstream.runtime.processes import FanOut
from tokenstream.runtime.progress import progress_bar
from tokenstream.runtime.threads import prefetch_map
from tokenstream.storage import FileInfo, Storage, urls
from tokenstream.storage.cache import derived, shared
from tokenstream.storage.retry import refetch_on_damage

_WORTH_PROCESSES = 64 << 20  # Fewer bytes are scanned before worker processes would have started.
_QUICK_SCAN = 64  # times as fast as that of a tar
_MANY_FILES = 2000
_SCAN_TRIES = 2
_CACHE_THREADS = 16

Unscanned = FileInfo | PretokenizedFile


class Run(NamedTuple):
    shard: Shard
    number: int  # within the shard

    @property
    def checksum(self) -> str:
        return self.shard.entry["runs"]["checksum"][self.number]

    @property
    def label(self) -> str:
        """Names its shard in errors."""
        return urls.redact(self.shard.url)

    @property
    def is_huge(self) -> bool:
        """Only a huge sample makes it so."""
        return self.shard.entry["runs"]["payload"][self.number] > HUGE_BLOCK

    @property
    def estimated_blocks(self) -> int:
        """For counting a loss where the table, which knows, is lost too."""
        runs = self.shard.entry["runs"]
        blocks = math.ceil(runs["payload"][self.number] / BLOCK_SIZE)
        return max(1, min(blocks, runs["samples"][self.number]))

    @property
    def byte_range(self) -> tuple[int, int]:
        """Where it lies in the file, or in the plain bytes of a sequential shard."""
        sizes = self.shard.entry["runs"]["size"]
        start = sum(sizes[: self.number])
        return start, start + sizes[self.number]


class Scanned(NamedTuple):
    """What a scan of a file found."""

    file: Unscanned
    entry: ShardEntry
    index_file: bytes
    info: dict[str, Any]  # "repeats", if it left samples out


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

    @property
    def pretokenized_files(self) -> list[PretokenizedFile]:
        return [shard.pretokenized for shard in self.shards if shard.pretokenized]

    def info_values(self, name: str) -> list[Any]:
        """The distinct values that the shards' manifests give `name`, None included."""
        return list(dict.fromkeys(shard.info.get(name) for shard in self.shards))


def open_catalog(
    locations: Sequence[str],
    storage: Storage,
    *,
    tokens: TokenOptions | None = None,
    whole_names: bool = False,
    policy: SkipPolicy | None = None,
    progress: bool = True,
) -> Catalog:
    """List `locations`, and scan into the cache each shard that has no index yet.

    `whole_names` makes a sample of each member name up to its last dot, as NeMo does. A `policy`
    that skips leaves out a shard that is too damaged to be indexed. With `tokens`, pretokenized
    files count too. Those that can be read without a scan stay outlines.
    """
    if tokens is None:
        listed, growing = list_source(locations, storage)
    else:
        on_damage = policy.handle if policy else None
        listed, growing = list_with_pretokenized(locations, storage, tokens, on_damage=on_damage)
    options: dict[str, Any] = {"whole_names": whole_names, "policy": policy, "progress": progress}
    lock_name = digest([*map(urls.redact, locations), whole_names])
    items = [_unless_unscanned(item) for item in listed]
    return Catalog(with_indexes(items, storage, lock_name=lock_name, **options), growing)


def _unless_unscanned(item: Shard | FileInfo) -> Shard | Unscanned:
    file = item.pretokenized if isinstance(item, Shard) and item.is_outline else None
    return file if file and file.needs_scan else item


def with_indexes(
    items: Sequence[Shard | Unscanned],
    storage: Storage,
    *,
    lock_name: str,
    whole_names: bool = False,
    policy: SkipPolicy | None = None,
    progress: bool = True,
) -> list[Shard]:
    """Each file as a shard, from the cache, the shared cache or a scan."""
    files = [item for item in items if not isinstance(item, Shard)]
    found = {file: cached_shard(file, whole_names) for file in files}

    def missing() -> list[Unscanned]:
        return [file for file, shard in found.items() if shard is None]

    def look() -> bool | None:
        files, find = missing(), partial(_known_shard, whole_names=whole_names)
        found.update(zip(files, prefetch_map(find, files, threads=_CACHE_THREADS), strict=True))
        return None if missing() else True

    def scan_missing() -> bool:
        options: dict[str, Any] = {
            "whole_names": whole_names,
            "policy": policy,
            "progress": progress,
        }
        scans = scan_files(storage, missing(), **options, fan_out=FanOut())
        keep = partial(_keep_and_share, whole_names=whole_names)
        found.update(prefetch_map(keep, scans, threads=_CACHE_THREADS))
        return True

    if missing():
        derived.once(lock_name, look, scan_missing)
    for shard in filter(None, found.values()):
        check_repeats(shard, policy)
    shards = [item if isinstance(item, Shard) else found[item] for item in items]
    return [shard for shard in shards if shard]


def check_repeats(shard: Shard | Scanned, policy: SkipPolicy | None = None) -> None:
    """Raise, or count, the samples that a scan left out because they have a member twice."""
    if repeats := shard.info.get("repeats"):
        error = DamagedError(repeats["first"])
        if policy is None:
            raise error
        policy.handle(error, repeats["first"], repeats["count"])


def scan_files(
    storage: Storage,
    files: Sequence[Unscanned],
    *,
    whole_names: bool = False,
    check_order: bool = True,
    policy: SkipPolicy | None = None,
    progress: bool = True,
    fan_out: FanOut,
) -> Iterator[Scanned]:
    """Each file's scan, as it ends. Pass each one to `check_repeats`."""
    task = partial(_scan_or_damage, storage, whole_names=whole_names, check_order=check_order)
    total = sum(file.size for file in files)
    with (
        progress_bar("Indexing", total, show=progress and bool(files)) as advance,
        closing(suited_to(files, fan_out).map(task, files)) as done,
    ):
        for number, result in done:
            advance(files[number].size)
            if not isinstance(result, DamagedError):
                yield result
            elif policy is None:
                raise result
            else:
                policy.handle(result, files[number].url)


def suited_to(items: Sequence[Shard | Unscanned], fan_out: FanOut) -> FanOut:
    """`fan_out`, without new processes where they would not see the files, or would not pay."""
    is_small = sum(map(_bytes_to_scan, items)) < _WORTH_PROCESSES and len(items) < _MANY_FILES
    if are_in_memory(items) or (is_small and fan_out.workers is None):
        return fan_out.without_local_processes()
    return fan_out


def _bytes_to_scan(item: Shard | Unscanned) -> int:
    """Of most pretokenized files on a disk, a scan reads little or does little."""
    if isinstance(item, PretokenizedFile) and not item.wants_sums and urls.is_local(item.url):
        is_slow = item.format == "parquet" or (item.is_flat and item.needs_scan)
        return item.size if is_slow else item.size // _QUICK_SCAN
    return stored_size(item)


def are_in_memory(items: Sequence[Shard | Unscanned]) -> bool:
    """Whether other processes cannot see some of them."""
    return any(urls.protocol(item.url) == "memory" for item in items)


def _scan_or_damage(
    storage: Storage, file: Unscanned, *, whole_names: bool, check_order: bool = True
) -> Scanned | DamagedError:
    repeats: list[DamagedError] = []

    def attempt() -> tuple[ShardEntry, bytes]:
        if isinstance(file, PretokenizedFile):
            return scan_tokens(storage, file)
        return scan(
            storage, file, whole_names=whole_names, check_order=check_order, repeats=repeats
        )

    try:
        entry, index = refetch_on_damage(file.url, attempt, tries=_SCAN_TRIES)
    except DamagedError as error:
        return error
    info = {"repeats": {"first": str(repeats[0]), "count": len(repeats)}} if repeats else {}
    return Scanned(file, entry, index, info)


def cached_shard(file: Unscanned, whole_names: bool = False) -> Shard | None:
    """The shard as this machine has scanned it, if it has and the file is unchanged."""
    scanned = cached_scan(file, whole_names)
    return None if scanned is None else _shard_in_cache(scanned, whole_names)


def cached_scan(
    file: Unscanned, whole_names: bool = False, load: Callable[[str], bytes | None] = derived.load
) -> Scanned | None:
    if (data := load(_cache_name(file, whole_names))) is not None:
        with suppress(DataError):
            (entry,), info = decode_manifest(data, file.url)
            index = load(index_name(entry)) or b""
            check_index(index, entry, file.url)
            return Scanned(file, entry, index, info)
    return None


def _shared_scan(file: Unscanned, whole_names: bool) -> Scanned | None:
    return cached_scan(file, whole_names, shared.read) if file.version else None


def _known_shard(file: Unscanned, whole_names: bool) -> Shard | None:
    """The shard as any machine has scanned it."""
    if shard := cached_shard(file, whole_names):
        return shard
    scanned = _shared_scan(file, whole_names)
    return None if scanned is None else keep_shard(scanned, whole_names)


def _keep_and_share(scanned: Scanned, whole_names: bool) -> tuple[Unscanned, Shard]:
    file, entry, index, info = scanned
    shard = keep_shard(scanned, whole_names)
    if file.version:  # Without one, no other machine can tell that its file is the same.
        shared.write(index_name(entry), index)
        shared.write(_cache_name(file, whole_names), Manifest([entry], info).encode())
    return file, shard


def keep_shard(scanned: Scanned, whole_names: bool = False) -> Shard:
    """Keep a scan's result for this machine."""
    file, entry, index, info = scanned
    if derived.store(index_name(entry), index):
        derived.store(_cache_name(file, whole_names), Manifest([entry], info).encode())
        return _shard_in_cache(scanned, whole_names)
    return _shard(scanned, index)


def scan_again(storage: Storage, shard: Shard) -> Shard:
    """A shard whose index the cache has lost, with that index in memory and back in the cache."""
    file = shard.pretokenized or FileInfo(shard.url, shard.entry["size"], shard.entry["version"])
    with derived.lock(shard.entry["index"]):
        known = cached_scan(file, shard.whole_names)  # Another worker may have been first.
        elsewhere = known or _shared_scan(file, shard.whole_names)
        found = elsewhere or _scan_or_damage(storage, file, whole_names=shard.whole_names)
        if isinstance(found, DamagedError):
            raise found
        if found.entry["runs"]["checksum"] != shard.entry["runs"]["checksum"]:
            raise DamagedError(
                f"The shard {urls.redact(shard.url)} has changed since it was first read: it is "
                "damaged, or was replaced. Restore it from a copy."
            )
        if known is None:
            keep_shard(found, shard.whole_names)
    entry = (
        shard.entry if shard.pretokenized else found.entry
    )  # Its neighbours may have changed it.
    return shard._replace(entry=entry, index_file=found.index_file, in_cache=False)


def _shard_in_cache(scanned: Scanned, whole_names: bool) -> Shard:
    index_file = str(derived.path(index_name(scanned.entry)))
    return _shard(scanned, index_file)._replace(in_cache=True, whole_names=whole_names)


def _shard(scanned: Scanned, index_file: str | bytes) -> Shard:
    file, entry, _, info = scanned
    if isinstance(file, PretokenizedFile):
        return pretokenized_shard(file, entry, index_file, info)
    return Shard(file.url, entry, index_file, info)


def _cache_name(file: Unscanned, whole_names: bool) -> str:
    # A signature in the URL changes from day to day, and the version tells files apart without it.
    url = urls.redact(file.url) if file.version else file.url
    reading: object = whole_names
    if isinstance(file, PretokenizedFile):
        reading = [
            file.stored(),
            file.stated_sums.checksum if file.stated_sums else file.wants_sums,
        ]
    return f"shards/{digest([url, file.size, file.version, reading])}.json"
