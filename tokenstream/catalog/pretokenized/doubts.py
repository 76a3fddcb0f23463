"""Signs that a pretokenized file is not read as its owner means it to be."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenstream.catalog.pretokenized.boundaries import read_ids
from tokenstream.catalog.pretokenized.layout import PretokenizedFile
from tokenstream.catalog.pretokenized.scanning import uncached
from tokenstream.storage import FileInfo, Storage, urls

_SAMPLES = (1 << 13, 1 << 16, 1 << 20)  # tokens, read until the delimiter is among them
_LARGEST_VOCABULARY = 1 << 24
_FEWEST_IDS = 16
_TRAINING = re.compile(r"(^|[\W_])train")
_HELD_OUT = re.compile(r"(^|[\W_])(val|valid|validation|test|dev)([\W_]|$)")

_log = logging.getLogger("tokenstream")


def warn_of_contents(storage: Storage, file: PretokenizedFile) -> None:
    if not file.is_flat or not file.tokens:
        return
    for size in _SAMPLES:
        ids = read_ids(file, uncached(storage, file), 0, min(size, file.tokens))
        has_delimiter = file.delimiter is None or (ids == file.delimiter.id).any()
        if has_delimiter or size >= file.tokens:
            break
    dtype, states_dtype = file.dtypes[0], file.format in ("megatron", "llm.c", "npy")
    if not states_dtype and (sign := _sign_of_another_dtype(ids)):
        _log.warning("%s: read as %s, %s. Check its dtype.", file.label, dtype, sign)
    elif file.delimiter and not has_delimiter:
        _log.warning(
            "%s: read as %s, its first %s tokens never have the delimiter %d, so its documents "
            "are not told apart. Check %sdelimiter_id.",
            *(file.label, dtype, f"{len(ids):,}", file.delimiter.id),
            "" if states_dtype else "dtype and ",
        )
    if not file.ends and not file.delimiter:
        _log.warning(
            "%s does not say where its documents end, so it is read as one. To keep them apart, "
            "give Source the delimiter_id that is stored between them.",
            file.label,
        )


def _sign_of_another_dtype(ids: NDArray[Any]) -> str | None:
    even, odd = ids[::2], ids[1::2]
    if len(ids) < _FEWEST_IDS:
        return None
    if even.any() and not odd.any():
        return "every other id is 0"
    if even.max() > 255 and odd.max() < 8:  # A vocabulary a few times too large for 16 bits.
        return "every other id is below 8"
    if np.median(ids) >= _LARGEST_VOCABULARY:
        return f"it has ids as large as {ids.max():,}"
    return None


def warn_of_unused(file: PretokenizedFile) -> None:
    if file.unused:
        _log.warning(
            "%s has %s, which is not used. Name a loss mask with Source(..., mask_field=...), and "
            "index it with that; or pass mask_field=None.",
            *(file.label, ", ".join(map(repr, file.unused))),
        )


def warn_of_left_out(left_out: Sequence[FileInfo], chosen: Sequence[FileInfo]) -> None:
    """Files of another kind than those that are read. Small ones are taken for side notes."""
    if 2 * sum(file.size for file in left_out) > sum(file.size for file in chosen):
        _log.warning(
            "Reading files such as %s, and leaving out %s of another kind, such as %s. To choose, "
            "give a pattern or a list.",
            *(urls.redact(chosen[0].url), f"{len(left_out):,}", urls.redact(left_out[0].url)),
        )


def warn_of_merged(files: Sequence[PretokenizedFile]) -> None:
    """Megatron's preprocessing with --partitions leaves the parts beside their merge."""
    by_folder = defaultdict(list)
    for file in files:
        if file.format == "megatron" and file.tokens:
            by_folder[urls.parent(file.url)].append(file)
    for own in by_folder.values():
        largest = max(own, key=lambda file: file.tokens)
        if len(own) > 2 and 2 * largest.tokens == sum(file.tokens for file in own):
            _log.warning(
                "%s has exactly as many tokens as the others in its folder together. If it is "
                "their merge, each document is read twice: give its prefix alone.",
                largest.label,
            )


def warn_of_held_out(name: str, files: Sequence[PretokenizedFile]) -> None:
    """nanoGPT, llm.c and the Hub keep validation data beside the training data."""
    shared = set.intersection(*(set(file.label.split("/")) for file in files)) if files else set()
    paths = ["/".join(set(file.label.split("/")) - shared).lower() for file in files]
    held_out = [file for file, path in zip(files, paths, strict=True) if _HELD_OUT.search(path)]
    if held_out and any(_TRAINING.search(path) for path in paths):
        _log.warning(
            "%s holds training files and also %s, and all are read. To keep that out of "
            "training, give a pattern such as '*train*'.",
            *(name, held_out[0].label),
        )
