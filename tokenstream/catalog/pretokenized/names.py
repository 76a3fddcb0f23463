"""The names by which pretokenized files and their partners go."""

import re

from tokenstream.formats.index.manifest import INDEX_FOLDER
from tokenstream.storage import FileInfo, Storage, expand, urls

TABLE_ENDINGS = (".arrow", ".feather", ".parquet")
ENDINGS = (".bin", ".ds", *TABLE_ENDINGS)
INDEXES = {".bin": ".idx", ".ds": ".ds.index", ".npy": ".csv.gz"}  # by the ending of their tokens
SAVED_STATE, SAVED_SPLITS = "state.json", "dataset_dict.json"  # of `datasets`' save_to_disk
MEGATRON_TOKENS, NEOX_LABELS = "_document.bin", "_label_document.bin"

# Each partner's ending, and that of the file of tokens that it belongs to.
_PARTNERS = {
    ".bos.idx": ".bin",
    ".idx": ".bin",
    ".ds.index": ".ds",
    ".ds.loss": ".ds",
    ".ds.metadata": ".ds",
    ".csv.gz": ".npy",
    NEOX_LABELS: MEGATRON_TOKENS,
}
# Megatron keeps its sample orders beside the data, or in a folder that has the prefix's name.
_MEGATRON_CACHE = re.compile(r"[-_](doc|document|sample|shuffle|dataset)_(idx|index)\.npy\Z")


def is_token_name(url: str) -> bool:
    name = urls.name(url)
    return name.lower().endswith(ENDINGS) and not expand.is_hidden(name)


def is_index_name(url: str) -> bool:
    is_ours = urls.name(urls.parent(url)) == INDEX_FOLDER
    return urls.name(url).lower().endswith((".idx", ".ds.index")) and not is_ours


def is_npy_name(url: str) -> bool:
    return urls.name(url).lower().endswith(".npy")


def is_mask_name(url: str) -> bool:
    """As OLMo names them."""
    return urls.name(url).startswith("labels_mask") and is_npy_name(url)


def is_map_cache(url: str) -> bool:
    """What `map` and `filter` of `datasets` leave beside their input."""
    return urls.name(url).startswith("cache-") and urls.name(url).endswith(".arrow")


def is_megatron_cache(url: str) -> bool:
    return _MEGATRON_CACHE.search(urls.name(url)) is not None


def owner(url: str) -> str | None:
    """The file of tokens that `url` is a partner of, if it is named like one."""
    for ending, owners_ending in _PARTNERS.items():
        if urls.name(url).lower().endswith(ending):
            return sibling(url, ending, owners_ending)
    return None


def sibling(url: str, ending: str, new_ending: str) -> str:
    """`url` has that ending, perhaps in upper case, which the new one then has too."""
    name = urls.name(url)
    stem, own = name[: len(name) - len(ending)], name[len(name) - len(ending) :]
    return urls.join(urls.parent(url), stem + (new_ending.upper() if own.isupper() else new_ending))


def partner(storage: Storage, url: str, ending: str, new_ending: str) -> FileInfo | None:
    is_signed = "?" in url and not urls.is_local(url)  # Then it opens no other file.
    if is_signed or not urls.name(url).lower().endswith(ending):
        return None
    return storage.stat(sibling(url, ending, new_ending))
