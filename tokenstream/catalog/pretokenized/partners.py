"""Which of the listed files are partners of others, and which masks go with which tokens."""

import os
from collections.abc import Callable, Iterator, Sequence

from tokenstream.catalog.listing import Shard
from tokenstream.catalog.pretokenized import names
from tokenstream.catalog.pretokenized.layout import PretokenizedFile, TokenOptions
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
    indexed = [item.pretokenized for item in items if isinstance(item, Shard)]
    stated = {partner.url for file in indexed if file for partner in file.files[1:]}
    for item in items:
        owner = names.owner(item.url) if isinstance(item, FileInfo) else None
        if owner in listed or (isinstance(item, FileInfo) and item.url in stated):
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
    if not urls.name(file.url).lower().endswith(".idx"):
        return True
    return file.size >= 16 and is_megatron_index(storage.read_range(file.url, 0, 16))


def with_masks(
    items: Sequence[Item], storage: Storage, options: TokenOptions
) -> list[tuple[Item, FileInfo | None]]:
    """The items that are no masks, each with its mask. They are paired by their order."""
    masks = [file for url in options.mask_urls for file in _files_at(storage, url)]
    _refuse_other_masks(items, {mask.url for mask in masks})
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


def lacking_partners(files: Sequence[PretokenizedFile]) -> Iterator[tuple[NotFoundError, str]]:
    """An error and a URL for each file that lacks a partner which its like in the folder have."""

    def kind(file: PretokenizedFile) -> tuple[str, str]:
        return urls.parent(file.url), os.path.splitext(urls.name(file.url))[1].lower()

    with_ends = set(map(kind, (file for file in files if file.ends)))
    with_loss = {kind(file) for file in files if file.format == "datatrove" and file.columns[1:]}
    for file in files:
        _, ending = own = kind(file)
        if not file.tokens or file.format not in ("bare", "datatrove"):
            continue
        if own in with_ends and not (file.ends or file.delimiter):
            lacked, option = names.INDEXES[ending], "give Source a delimiter_id"
        elif own in with_loss and not file.columns[1:]:
            lacked, option = ".ds.loss", "ignore all masks with mask_field=None"
        else:
            continue
        cause = f"{file.label} has no {lacked} file, as others in its folder have"
        yield NotFoundError(f"{cause}. Restore that from a copy, or {option}."), file.url


def _refuse_other_masks(items: Sequence[Item], given: set[str]) -> None:
    for item in items if given else ():
        file = item.pretokenized if isinstance(item, Shard) else None
        if file and not any(file.files[mask.file].url in given for mask in file.columns[1:]):
            raise indexed_otherwise(file, "mask_url")


def indexed_otherwise(file: PretokenizedFile, option: str) -> DataError:
    return DataError(
        f"{file.label} was indexed with another {option}. Leave that option out; or remove "
        "tokenstream.json and run `tokenstream index` again."
    )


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
