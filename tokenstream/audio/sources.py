"""One corpus of audio, opened: its indexed shards and the table of its clips."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import xxhash

from tokenstream.audio import find
from tokenstream.audio.clips import Clip, ClipTable, LeftOut
from tokenstream.audio.find import Selection
from tokenstream.audio.nemo.files import MISSING, CorpusFiles
from tokenstream.catalog import snapshots
from tokenstream.catalog.catalog import Catalog, open_catalog
from tokenstream.catalog.listing import Shard
from tokenstream.errors import DamagedError
from tokenstream.formats.index.manifest import digest
from tokenstream.storage import FileInfo, Storage, urls


class ClipSource:
    """`shards` has each tar with its index, or the reason why it has none."""

    def __init__(
        self,
        storage: Storage,
        name: str,
        shards: list[Shard | str],
        selection: Selection,
        manifests: object,
        find: Callable[[], Iterator[Clip | LeftOut]],
    ) -> None:
        self.storage, self.name, self.shards, self.selection = storage, name, shards, selection
        indexes = [
            s if isinstance(s, str) else [urls.redact(s.url), s.entry["index"]] for s in shards
        ]
        options = [selection.text_field, repr(selection.tags), selection.filter.identity()]
        self.table = ClipTable(digest([manifests, indexes, options]), find)

    def identity(self) -> dict[str, Any]:
        return {"clips": len(self.table), "data": self.table.digest}


class NemoSource(ClipSource):
    def __init__(
        self, storage: Storage, files: CorpusFiles, selection: Selection, *, skip: bool
    ) -> None:
        shards = _index_tars(storage, files.tars, skip)
        super().__init__(
            storage,
            urls.redact(files.manifests[0].url),
            shards,
            selection,
            [_version(storage, manifest) for manifest in files.manifests],
            partial(find.in_tars, storage, files, shards, selection)
            if files.tars
            else partial(find.in_loose_files, storage, files, selection),
        )


class WebDatasetSource(ClipSource):
    def __init__(
        self,
        storage: Storage,
        locations: tuple[str, ...],
        selection: Selection,
        catalog: Catalog | None = None,
    ) -> None:
        self.locations = locations
        self.catalog = catalog or open_catalog(locations, storage)
        snapshots.remember(self.catalog)
        search = partial(find.in_webdataset, storage, self.catalog.shards, selection)
        name, shards = urls.redact(locations[0]), list[Shard | str](self.catalog.shards)
        super().__init__(storage, name, shards, selection, None, search)

    def identity(self) -> dict[str, Any]:
        snapshot = {"snapshot": self.catalog.digest, "shards": len(self.shards)}
        return super().identity() | snapshot

    def with_catalog(self, catalog: Catalog) -> WebDatasetSource:
        if catalog.digest == self.catalog.digest:
            return self
        changed = WebDatasetSource(self.storage, self.locations, self.selection, catalog)
        changed.name = self.name
        return changed

    def relisted(self) -> Catalog:
        return open_catalog(self.locations, self.storage)


def _index_tars(storage: Storage, tars: tuple[FileInfo, ...], skip: bool) -> list[Shard | str]:
    def index(locations: list[str]) -> list[Shard | str]:
        try:
            return [*open_catalog(locations, storage, whole_names=True).shards]
        except DamagedError as error:
            if not skip:
                raise
            if len(locations) == 1:
                return [str(error)]
            middle = len(locations) // 2
            return index(locations[:middle]) + index(locations[middle:])

    present = [tar.url for tar in tars if tar.size != MISSING]
    found = dict(zip(present, index(present), strict=True)) if present else {}
    return [found.get(tar.url, "the tar does not exist") for tar in tars]


def _version(storage: Storage, file: FileInfo) -> list[object]:
    """What tells this manifest from any other."""
    if file.version:
        return [urls.redact(file.url), file.size, file.version]
    content = xxhash.xxh3_64()
    for chunk in storage.stream(file.url):
        content.update(chunk)
    return [urls.redact(file.url), content.hexdigest()]
