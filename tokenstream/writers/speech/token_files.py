"""Token files: one compressed npz for a batch of a codec's output.

The arrays are `tokens`, `tokens_<key>` for a dict or `tokens_level_<i>` for a list, each with the
batch on its first axis. `_meta_json` is UTF-8 JSON as a uint8 array.
"""

import io
import os
import re
import secrets
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenstream.arguments import whole_number
from tokenstream.catalog.listing import list_source
from tokenstream.catalog.source import Location, location_urls
from tokenstream.errors import DataError, ExistsError
from tokenstream.formats import limits, npy
from tokenstream.formats.samples.decode import META_ARRAYS, array_meta
from tokenstream.formats.samples.encode import dump_json, encode_members, to_numpy
from tokenstream.formats.samples.keys import FileKeys
from tokenstream.runtime.threads import prefetch_map
from tokenstream.storage import Storage, urls
from tokenstream.writers.series import ShardSeries

Codes = NDArray[np.int64]
Tokens = Codes | dict[str, Codes] | list[Codes]

_LEVEL_KEY = re.compile(r"level_(0|[1-9]\d*)")
_ZSTD_LEVEL = 3


def save_tokens(
    url: str | os.PathLike[str],
    tokens: Any,
    *,
    codec_name: str,
    sample_rate: int,
    aux: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Save a batch of codec output as one compressed npz, whole or not at all.

    Args:
        tokens: An integer array or tensor, a dict of them, or a list of them for levels. The first
            axis is the batch; an array with one axis is saved as a batch of one.
        aux: Plain data, arrays and tensors, kept as JSON. Any other value is an error.
    """
    url = urls.normalize(url)
    if not isinstance(codec_name, str):
        raise TypeError(f"codec_name must be a string, not {codec_name!r}")
    rate = whole_number(sample_rate, "sample_rate", 1)
    data = _encode_file(tokens, codec_name, rate, aux, urls.name(url))
    try:
        Storage(storage_options).write(url, data, exclusive=not overwrite)
    except ExistsError:
        raise _exists(url) from None


def load_tokens(
    url: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> tuple[Tokens, dict[str, Any]]:
    """A token file's array, dict or list of int64 arrays, and its metadata. It never unpickles."""
    url = urls.normalize(url)
    return _decode_file(Storage(storage_options).read(url), urls.redact(url))


def token_shard_url(
    root: str | os.PathLike[str], *, codec_name: str, sample_rate: int, shard_id: str | int
) -> str:
    """`<root>/tokens/codec=<codec_name>/sr=<sample_rate>/shard=<shard_id>.tar`"""
    return urls.join(
        urls.normalize(root),
        "tokens",
        f"codec={_path_part(codec_name, 'codec_name')}",
        f"sr={whole_number(sample_rate, 'sample_rate', 1)}",
        f"shard={_path_part(shard_id, 'shard_id')}.tar",
    )


def gather_tokens(
    files: Location,
    root: str | os.PathLike[str],
    *,
    shard_id: str | int | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Copy token files into one tar for each codec and sample rate, at its `token_shard_url`.

    Each tar is one zstd frame. Every file is checked before any tar is stored. Returns their URLs.

    Args:
        files: A folder, a pattern or a list of npz files.
        shard_id: By default a random one, so that many machines can add to one `root`.
    """
    storage = Storage(storage_options)
    keys = FileKeys()
    shard_id = secrets.token_hex(8) if shard_id is None else _path_part(shard_id, "shard_id")
    found = [item.url for item in list_source(location_urls(files), storage).items]
    sources = [url for url in found if urls.name(url).lower().endswith(".npz")]
    if not sources:
        raise DataError(f"{urls.redact(found[0])} is not an npz file, nor is any other input.")
    partitions: dict[str, ShardSeries] = {}
    with ExitStack() as stack:
        contents = stack.enter_context(closing(prefetch_map(storage.read, sources, threads=8)))
        for source, data in zip(sources, contents, strict=True):
            url = _partition(root, shard_id, data, urls.redact(source))
            if url not in partitions:
                if not overwrite and storage.stat(url):
                    raise _exists(url)
                partitions[url] = stack.enter_context(_one_tar(storage, url))
            partitions[url].add(encode_members(keys.key_for(urls.name(source)), {"npz": data}))
        for series in partitions.values():
            series.close()
    return list(partitions)


def narrow_codes(codes: Any, label: str) -> NDArray[Any]:
    """`codes` as uint16 where they fit, else int32, else int64. No value ever wraps."""
    try:
        array = to_numpy(codes)
    except ValueError:
        raise ValueError(f"{label} has rows of different lengths. Pad or split them.") from None
    if not array.ndim or (array.size and array.dtype.kind not in "iu"):
        found = f"{array.dtype} values" if array.ndim else f"{codes!r:.60}"
        raise TypeError(f"{label} must be an array of integers of at most 64 bits, not {found}")
    lowest, highest = (int(array.min()), int(array.max())) if array.size else (0, 0)
    for dtype in ("<u2", "<i4", "<i8"):
        if np.iinfo(dtype).min <= lowest and highest <= np.iinfo(dtype).max:
            return np.ascontiguousarray(array, dtype)
    raise ValueError(f"{label} holds {highest:,}, which is beyond int64")


def _encode_file(
    tokens: Any, codec_name: str, sample_rate: int, aux: Mapping[str, Any] | None, label: str
) -> bytes:
    arrays = {
        array_name: np.atleast_2d(narrow_codes(codes, f"{label}: {array_name!r}"))
        for array_name, codes in _by_array_name(tokens).items()
    }
    summary = ", ".join(f"{array_name}={array.shape}" for array_name, array in arrays.items())
    if len(batch_sizes := {len(array) for array in arrays.values()}) > 1:
        raise ValueError(f"{label}: the first axis is the batch, but it differs: {summary}")
    limits.MEMBER.check(sum(array.nbytes for array in arrays.values()), label)
    meta: dict[str, Any] = {
        "codec_name": codec_name,
        "sample_rate": sample_rate,
        "batch_size": batch_sizes.pop(),
        "shapes_summary": summary,
    }
    if aux is not None:
        meta["aux"] = dict(aux)
    stored: dict[str, Any] = arrays | {
        "_meta_json": np.frombuffer(dump_json(meta, label), np.uint8)
    }
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **stored)
    return buffer.getvalue()


def _decode_file(data: bytes, label: str) -> tuple[Tokens, dict[str, Any]]:
    stored = npy.read_npz(data, label)
    meta = array_meta(stored, label)
    arrays = {
        array_name: _widened(array.load(label), f"{label}: {array_name!r}")
        for array_name, array in stored.items()
        if array_name not in META_ARRAYS
    }
    if list(arrays) == ["tokens"]:
        return arrays["tokens"], meta
    if not arrays or not all(array_name.startswith("tokens_") for array_name in arrays):
        raise DataError(
            f"{label} is not a token file: its arrays are {list(arrays)}, where 'tokens' or "
            "'tokens_<key>' were expected. Read it with SampleDataset or numpy.load."
        )
    named = {array_name.removeprefix("tokens_"): array for array_name, array in arrays.items()}
    levels = [f"level_{number}" for number in range(len(named))]
    if set(levels) == set(named):
        return [named[level] for level in levels], meta
    return named, meta


def _by_array_name(tokens: Any) -> dict[str, Any]:
    if isinstance(tokens, Mapping):
        if not tokens:
            raise ValueError("tokens is an empty dict, so there is nothing to save")
        for key in tokens:
            if not isinstance(key, str) or not key.isprintable() or _LEVEL_KEY.fullmatch(key):
                raise ValueError(
                    f"The key {key!r} of tokens would not read back. Use printable strings, and "
                    "pass levels as a list."
                )
        return {f"tokens_{key}": codes for key, codes in tokens.items()}
    # Nested plain lists are one array; arrays or tensors in a list are levels.
    if isinstance(tokens, list | tuple) and any(getattr(item, "ndim", 0) for item in tokens):
        return {f"tokens_level_{number}": codes for number, codes in enumerate(tokens)}
    return {"tokens": tokens}


def _widened(array: NDArray[Any], label: str) -> Codes:
    if array.dtype.kind not in "iu" or (array.size and int(array.max()) > np.iinfo(np.int64).max):
        raise DataError(f"{label} holds {array.dtype} values that are not token ids.")
    return array.astype(np.int64, order="C")


def _one_tar(storage: Storage, url: str) -> ShardSeries:
    name = urls.name(url)
    return ShardSeries(storage, urls.parent(url), lambda _: name, level=_ZSTD_LEVEL, one_frame=True)


def _partition(root: str | os.PathLike[str], shard_id: str, data: bytes, label: str) -> str:
    meta = _decode_file(data, label)[1]
    try:
        return token_shard_url(
            root, codec_name=meta["codec_name"], sample_rate=meta["sample_rate"], shard_id=shard_id
        )
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(
            f"{label} has no usable codec_name and sample_rate in its metadata ({error}). "
            "Save it again with save_tokens."
        ) from None


def _path_part(value: object, name: str) -> str:
    if not isinstance(value, str | int) or not re.fullmatch(r"[\w.+@-]+", str(value)):
        raise ValueError(
            f"{name} becomes part of a path, so it may hold only letters, digits and _.+@-, "
            f"not {value!r}"
        )
    return str(value)


def _exists(url: str) -> ExistsError:
    return ExistsError(
        f"{urls.redact(url)} already exists. Choose another name, or pass overwrite=True."
    )
