"""Snapshots: which shards a growing source had, so that a run can go back to exactly those."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress

from tokenstream.catalog.catalog import Catalog
from tokenstream.catalog.listing import Shard
from tokenstream.errors import NotFoundError, check_version
from tokenstream.formats.index.manifest import INDEX_FOLDER, content_digest
from tokenstream.storage import Storage, urls
from tokenstream.storage.cache import derived

VERSION = 1


def snapshot_name(digest: str) -> str:
    return f"{INDEX_FOLDER}/snapshots/{digest}.json"


def encode(catalog: Catalog) -> bytes:
    shards = [content_digest([shard.entry]) for shard in catalog.shards]
    return json.dumps({"version": VERSION, "shards": shards}).encode()


def remember(catalog: Catalog) -> None:
    if catalog.growing and not derived.path(snapshot_name(catalog.digest)).exists():
        derived.store(snapshot_name(catalog.digest), encode(catalog))


def select(catalog: Catalog, snapshot: bytes) -> Catalog | None:
    """The snapshot's shards, if `catalog` has them all."""
    by_content = {content_digest([shard.entry]): shard for shard in catalog.shards}
    with suppress(ValueError, KeyError, TypeError):
        body = json.loads(snapshot)
        check_version("A snapshot of the data", body["version"], VERSION)
        return Catalog([by_content[name] for name in body["shards"]], catalog.growing)
    return None


def restore(catalog: Catalog, storage: Storage, digest: str, shards: int) -> Catalog | None:
    """The earlier state of a growing `catalog` that had this digest and this many shards."""
    if not catalog.growing or not digest.isalnum():
        return None
    # No stored snapshot is needed where the shards' names, or their files' times, tell their ages.
    for by_age in (catalog.shards, sorted(catalog.shards, key=_modified)):
        oldest = {shard.url for shard in by_age[:shards]}
        first = Catalog([shard for shard in catalog.shards if shard.url in oldest], growing=True)
        if first.digest == digest:
            return first
    indexes = {shard.index_file for shard in catalog.shards if shard.info.get("scanned")}
    folders = {urls.parent(urls.parent(index)) for index in indexes if isinstance(index, str)}
    for snapshot in _stored(storage, sorted(folders), snapshot_name(digest)):
        if (earlier := select(catalog, snapshot)) and earlier.digest == digest:
            return earlier
    return None


def _modified(shard: Shard) -> int:
    version = shard.entry["version"]
    return int(version) if urls.is_local(shard.url) and version.isdecimal() else 0


def _stored(storage: Storage, folders: Sequence[str], name: str) -> Iterator[bytes]:
    if (data := derived.load(name)) is not None:
        yield data
    for folder in folders:
        with suppress(NotFoundError):
            yield storage.read(urls.join(folder, name))
