"""From a source's URLs to its shards, pretokenized files among them."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tokenstream.catalog.listing import Lister, Listing, Shard
from tokenstream.catalog.pretokenized import doubts, names
from tokenstream.catalog.pretokenized.layout import PretokenizedFile, StatedSums, TokenOptions
from tokenstream.catalog.pretokenized.outline import outline
from tokenstream.catalog.pretokenized.partners import (
    indexed_otherwise,
    lacking_partners,
    with_masks,
    without_partners,
)
from tokenstream.catalog.pretokenized.probing import probe
from tokenstream.catalog.skipping import SKIPPABLE
from tokenstream.errors import DamagedError, DataError, NotFoundError, StorageError
from tokenstream.formats.tokens.columns import MASK
from tokenstream.runtime.threads import prefetch_map
from tokenstream.storage import FileInfo, Storage, urls

OnDamage = Callable[[Exception, str], None]  # with the file's URL, which is then left out

_REMOTE_THREADS = 32
_MAP_STAGE = re.compile(r"cache-[0-9a-f]{16}")


def list_with_pretokenized(
    locations: Sequence[str],
    storage: Storage,
    options: TokenOptions,
    *,
    on_damage: OnDamage | None = None,
    uses_manifests: bool = True,
) -> Listing:
    """Like `list_source`. A pretokenized file that no manifest lists comes as an outline."""
    lister = _TokenLister(storage, locations, options, uses_manifests)
    items, growing = lister.list_all()
    pairs = with_masks(without_partners(items, storage, lister.file), storage, options)
    npy = next((item for item in items if names.is_npy_name(item.url)), None)
    probes_npy = options.describes_arrays or (
        isinstance(npy, FileInfo) and bool(names.partner(storage, npy.url, ".npy", ".csv.gz"))
    )

    def is_candidate(item: Shard | FileInfo) -> bool:
        if isinstance(item, Shard) or Lister.is_shard(item.url):
            return isinstance(item, FileInfo) and probes_npy and names.is_npy_name(item.url)
        return True

    def look(pair: tuple[Shard | FileInfo, FileInfo | None]) -> Shard | FileInfo | None:
        file, mask = pair
        assert isinstance(file, FileInfo)
        try:
            found = probe(storage, file, options, mask)
        except SKIPPABLE as error:
            if on_damage is None:
                raise
            on_damage(error, file.url)
            return None
        return outline(found) if found else file

    candidates = [pair for pair in pairs if is_candidate(pair[0])]
    is_local = all(urls.is_local(file.url) for file, _ in candidates)
    looked = prefetch_map(look, candidates, threads=2 if is_local else _REMOTE_THREADS)
    found = iter(list(looked))
    listed = [next(found) if is_candidate(item) else item for item, _ in pairs]
    items = [_as_asked(item, options) for item in listed if item]
    files = [item.pretokenized for item in items if isinstance(item, Shard) and item.pretokenized]
    lacking = set()
    for error, url in lacking_partners(files):
        if on_damage is None:
            raise error
        on_damage(error, url)
        lacking.add(url)
    items = [item for item in items if item.url not in lacking]
    if growing:
        doubts.warn_of_merged(files)
    for item in items:
        if isinstance(item, Shard) and item.pretokenized and item.pretokenized.size:
            if item.is_outline:
                doubts.warn_of_contents(storage, item.pretokenized)
            if options.mask_field == MASK:
                doubts.warn_of_unused(item.pretokenized)
            break
    return Listing(items, growing)


def _as_asked(item: Shard | FileInfo, options: TokenOptions) -> Shard | FileInfo:
    """Refuse options that would have no effect."""
    if not isinstance(item, Shard) or not (file := item.pretokenized):
        if options.describes_arrays:
            raise DataError(
                f"{urls.redact(item.url)} is a shard, which says itself what its documents are. "
                "dtype, delimiter_id and mask_url are for pretokenized files: leave them out."
            )
        return item
    if item.is_outline:
        return item
    if name := _contradicted(file, options):
        raise indexed_otherwise(file, name)
    if options.mask_field is None and file.columns[1:]:
        # Masks take room in the index's blocks, so it would give another order than a scan does.
        sums = StatedSums(str(item.index_file), item.entry["index"], item.entry.get("sums_at", 0))
        return outline(replace(file, columns=file.columns[:1], stated_sums=sums), item)
    return item


def _contradicted(file: PretokenizedFile, options: TokenOptions) -> str | None:
    (ids, *masks), asked, stored = file.columns, options.delimiter, file.delimiter
    if asked and file.format == "llm.c":
        asked = asked._replace(is_first=True)
    differs = {
        "dtype": options.dtype and np.dtype(options.dtype) != file.dtypes[0],
        "delimiter_id or delimiter_first": asked and asked != stored,
        "field": options.field not in (None, ids.name),
        "mask_field": options.mask_field not in (None, MASK)
        and [mask.name for mask in masks] != [options.mask_field],
    }
    return next((name for name, is_other in differs.items() if is_other), None)


class _TokenLister(Lister):
    """Where shards and pretokenized files lie together, the shards are the data."""

    endings = (*Lister.endings, *names.ENDINGS)

    def __init__(
        self,
        storage: Storage,
        locations: Sequence[str],
        options: TokenOptions,
        uses_manifests: bool,
    ) -> None:
        super().__init__(storage, locations, uses_manifests=uses_manifests)
        self._options = options

    def names_a_file(self, url: str) -> bool:
        return super().names_a_file(url) or names.is_token_name(url)

    def choose(self, files: list[FileInfo]) -> list[FileInfo]:
        shards = super().choose(files)
        are_npy = all(names.is_npy_name(file.url) for file in shards)
        are_cached = any(names.is_megatron_cache(file.url) for file in shards)
        tokens = [file for file in files if names.is_token_name(file.url)]
        if shards and not (are_npy and (are_cached or self._options.describes_arrays)):
            doubts.warn_of_left_out(tokens, shards)
            return shards
        indexes = [file for file in files if names.is_index_name(file.url)]
        if not tokens:
            return shards or indexes
        if not self._options.mask_urls:
            doubts.warn_of_left_out(
                [f for f in shards if not names.is_megatron_cache(f.url)], tokens
            )
        by_name = {urls.name(file.url): file for file in files}
        if splits := by_name.get(names.SAVED_SPLITS):
            self._refuse_splits(urls.parent(splits.url))
        # `map` leaves files of its own beside those of a saved data set.
        saved = {urls.parent(f.url) for f in tokens if urls.name(f.url).startswith("data-")}
        tokens = [
            file
            for file in tokens
            if not (names.is_map_cache(file.url) and urls.parent(file.url) in saved)
        ]
        stated: list[FileInfo] = []
        for state in (file for file in files if urls.name(file.url) == names.SAVED_STATE):
            if listed := self._saved(folder := urls.parent(state.url)):
                tokens = [file for file in tokens if urls.parent(file.url) != folder]
                stated += listed
        _refuse_both_stages(tokens)
        _refuse_map_stages(tokens)
        return sorted(tokens + stated + indexes)

    def folder(self, folder: str) -> Listing | None:
        try:
            listing = super().folder(folder)
        except StorageError:
            if urls.protocol(folder) not in ("http", "https"):
                raise
            self._refuse_splits(folder)  # A web server has no listings.
            if listing := self._prefix(folder):
                return listing
            if saved := self._saved(folder):
                return Listing([*saved], growing=False)
            raise
        if listing is None or any(names.is_megatron_cache(item.url) for item in listing.items):
            return self._prefix(folder) or listing
        return listing

    def _prefix(self, url: str) -> Listing | None:
        item = self.file(names.sibling(url, "", ".bin"))
        return Listing([item], growing=False) if item else None

    def _saved(self, folder: str) -> list[FileInfo]:
        """The files of a folder that `datasets` saved."""
        label = urls.redact(url := urls.join(folder, names.SAVED_STATE))
        state = self._json(url)
        if state.get("_indices_data_files"):
            raise DataError(f"{label} selects rows by index. Load the data set and save it again.")
        files = []
        for stated in state.get("_data_files") or ():
            name = stated.get("filename") if isinstance(stated, dict) else None
            if not isinstance(name, str) or "/" in name:
                raise DamagedError(f"{label} lists {stated!r:.80}. Restore it from a copy.")
            if (file := self._storage.stat(urls.join(folder, name))) is None:
                raise NotFoundError(f"{label} lists {name}, which is missing. Restore it.")
            files.append(file)
        return files

    def _refuse_splits(self, folder: str) -> None:
        splits = self._json(urls.join(folder, names.SAVED_SPLITS)).get("splits")
        if isinstance(splits, list) and len(splits) > 1:
            raise DataError(
                f"{urls.redact(folder)} holds the splits {splits!r:.200}. Give one of them, such "
                f"as {urls.redact(urls.join(folder, str(splits[0])))}."
            )

    def _json(self, url: str) -> dict[str, list[object]]:
        try:
            value = json.loads(self._storage.read(url))
        except NotFoundError:
            return {}
        except (ValueError, RecursionError) as error:
            cause = f"{urls.redact(url)} is not valid JSON ({error})"
            raise DamagedError(f"{cause}. Restore it from a copy.") from None
        return value if isinstance(value, dict) else {}


def _refuse_map_stages(files: Sequence[FileInfo]) -> None:
    """In the cache of `load_dataset`, each `map` leaves another version of the same rows."""
    stages: dict[str, tuple[str, FileInfo]] = {}
    for file in (file for file in files if urls.name(file.url).endswith(".arrow")):
        # With `num_proc`, one stage is cache-HASH_00000_of_00002.arrow and so on.
        found = _MAP_STAGE.match(urls.name(file.url))
        stage = found[0] if found else ""
        first_stage, first = stages.setdefault(urls.parent(file.url), (stage, file))
        if stage != first_stage:
            raise DataError(
                f"{urls.redact(first.url)} and {urls.name(file.url)} are stages in the cache of "
                "`datasets`, and may hold the same rows. Save the data set that you mean with "
                "save_to_disk, or give the files of one stage, as `dataset.cache_files` lists them."
            )


def _refuse_both_stages(files: Sequence[FileInfo]) -> None:
    """datatrove removes its unshuffled files once it has shuffled them."""
    shuffled = {urls.parent(f.url) for f in files if urls.name(f.url).endswith("_shuffled.ds")}
    for file in files:
        if urls.name(file.url).endswith("_unshuffled.ds") and urls.parent(file.url) in shuffled:
            raise DataError(
                f"{urls.redact(file.url)} lies beside shuffled files, which may hold the same "
                "documents. Let its job finish, or give a pattern such as '*_shuffled.ds'."
            )
