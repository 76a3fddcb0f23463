"""Which of the listed files are partners of others, and which masks go with which tokens."""

from collections.abc import Callable, Sequence

from tokenstream.catalog.listing import Shard
from tokenstream.catalog.pretokenized import names
from tokenstream.catalog.pretokenized.layout import TokenOptions
from tokenstream.errors import DataError, NotFoundError
from tokenstream.formats.tokens.headers import is_megatron_index
from tokenstream.storage import FileInfo, Storage, expand, urls

Item = Shard | FileInfo


def without_partners(
    items: Sequence[Item], storage: Storage, find: Callable[[str], Item | None]
) -> list[Item]:
    """An index that is given alone stands for its tokens."""
    listed, kept = {item.url for item in items}, []
    has_tokens = any(map(names.is_token_name, listed))
    for item in items:
        owner = names.owner(item.url) if isinstance(item, FileInfo) else None
        if owner in listed:
            continue
        if owner is None or not names.is_index_name(item.url):
            kept.append(item)
        elif file := find(owner):
            listed.add(owner)
            kept.append(file)
        elif isinstance(item, FileInfo) and _is_index(item, storage):
            raise NotFoundError(
                f"{urls.redact(item.url)} is the index of {urls.name(owner)}, which is missing. "
                "Restore that from a copy, or remove the index."
            )
        elif not has_tokens:
            kept.append(item)
    return kept


def _is_index(file: FileInfo, storage: Storage) -> bool:
    """Other things end in .idx too."""
    if not urls.name(file.url).endswith(".idx"):
        return True
    return file.size >= 16 and is_megatron_index(storage.read_range(file.url, 0, 16))


def with_masks(
    items: Sequence[Item], storage: Storage, options: TokenOptions
) -> list[tuple[Item, FileInfo | None]]:
    """The items that are no masks, each with its mask. They are paired by their order."""
    masks = [file for url in options.mask_urls for file in _files_at(storage, url)]
    if not masks and (options.describes_arrays or any(map(_is_pretokenized, items))):
        masks = [i for i in items if isinstance(i, FileInfo) and names.is_mask_name(i.url)]
    taken = {mask.url for mask in masks}
    tokens = [item for item in items if item.url not in taken]
    if not masks or all(isinstance(item, Shard) for item in tokens or [masks[0]]):
        return [(item, None) for item in tokens]
    if len(masks) != len(tokens):
        raise DataError(
            f"There are {len(tokens):,} files of tokens and {len(masks):,} of masks, such as "
            f"{urls.redact(masks[0].url)}. Give one mask for each, in the same order."
        )
    return list(zip(tokens, masks, strict=True))


def _is_pretokenized(item: Item) -> bool:
    return isinstance(item, Shard) and item.pretokenized is not None


def _files_at(storage: Storage, pattern: str) -> list[FileInfo]:
    found = []
    for url in expand.braces(pattern):
        file = expand.named_file(storage, url)
        file = file or expand.named_file(storage, names.sibling(url, "", ".bin"))  # a prefix
        files = [file] if file else expand.files_at(storage, url).files
        if not files:
            raise NotFoundError(f"mask_url: {urls.redact(url)} names no file. Check it.")
        found += [each for each in files if not names.is_index_name(each.url)]
    return found
