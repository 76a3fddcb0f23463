"""Saving and loading token files, and gathering them in partitioned tars."""

import os
import re
import secrets
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

from tokenstream.arguments import whole_number
from tokenstream.catalog.listing import list_source
from tokenstream.catalog.source import Location, location_urls
from tokenstream.errors import DataError, ExistsError
from tokenstream.formats.samples.encode import encode_members
from tokenstream.formats.samples.keys import FileKeys
from tokenstream.formats.token_files import Tokens, decode_token_file, encode_token_file
from tokenstream.runtime.threads import prefetch_map
from tokenstream.storage import Storage, urls
from tokenstream.writers.one_frame import OneFrameShard

_LEVEL = 3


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
    data = encode_token_file(tokens, codec_name, rate, aux, urls.name(url))
    try:
        Storage(storage_options).write(url, data, exclusive=not overwrite)
    except ExistsError:
        raise _exists(url) from None


def load_tokens(
    url: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> tuple[Tokens, dict[str, Any]]:
    """A token file's array, dict or list of int64 arrays, and its metadata. It never unpickles."""
    url = urls.normalize(url)
    return decode_token_file(Storage(storage_options).read(url), urls.redact(url))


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
    storage, keys = Storage(storage_options), FileKeys()
    shard_id = secrets.token_hex(8) if shard_id is None else _path_part(shard_id, "shard_id")
    found = [item.url for item in list_source(location_urls(files), storage).items]
    sources = [url for url in found if urls.name(url).lower().endswith(".npz")]
    if not sources:
        raise DataError(f"{urls.redact(found[0])} is not an npz file, nor is any other input.")
    shards: dict[str, OneFrameShard] = {}
    with ExitStack() as stack:
        contents = stack.enter_context(closing(prefetch_map(storage.read, sources, threads=8)))
        for source, data in zip(sources, contents, strict=True):
            url = _partition(root, shard_id, data, urls.redact(source))
            if url not in shards:
                if not overwrite and storage.stat(url):
                    raise _exists(url)
                shards[url] = OneFrameShard(storage, url, _LEVEL)
                stack.callback(shards[url].discard)
            shards[url].add(encode_members(keys.key_for(urls.name(source)), {"npz": data}))
        return [shard.store().url for shard in shards.values()]


def _partition(root: str | os.PathLike[str], shard_id: str, data: bytes, where: str) -> str:
    meta = decode_token_file(data, where)[1]
    try:
        return token_shard_url(
            root, codec_name=meta["codec_name"], sample_rate=meta["sample_rate"], shard_id=shard_id
        )
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(
            f"{where} has no usable codec_name and sample_rate in its metadata ({error}). "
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
