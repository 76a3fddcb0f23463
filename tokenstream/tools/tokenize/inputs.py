"""What the caller gave as input: a list of files, or records in memory."""

import io
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import xxhash

from tokenstream.errors import NotFoundError
from tokenstream.storage import FileInfo, Storage, expand, urls

log = logging.getLogger("tokenstream")

# Inputs up to this size are known by their content, so a copy or a touch changes nothing.
_HASHED_BYTES = 1 << 30
_TOOL_FOLDER = re.compile(r"(^|/)(__MACOSX|__pycache__)/")
_OUTPUT = re.compile(r"tokenstream\.|shard-[\d-]+\.tar|_index/")
_ABOUT_THE_DATA = re.compile(
    r"(README|LICEN[CS]E|COPYING|NOTICE)([.-].*)?|readme\.(md|txt)|dataset_infos?\.json"
    r"|_(SUCCESS|metadata|common_metadata)|Thumbs\.db|desktop\.ini|_(started|committed)_\d+"
    r"|(?i:.*\.(md5|sha\d+)(sums?)?(\.txt)?|(md5|sha\d+|check)sums?(\.txt)?|md5\.txt)"
    r"|.*\.(crc|sfv|sig|dvc|lock)|~\$.*|.*~"  # Also the locks and backups that editors leave.
)


def sort_out(inputs: Any) -> tuple[list[str], Iterable[Any] | None]:
    """The locations that `inputs` names, or else the records that it holds."""
    if isinstance(inputs, str | os.PathLike):
        return [os.fspath(inputs)], None
    if isinstance(inputs, io.IOBase):
        raise TypeError("inputs is an open file. Pass its path, so that its format can be told.")
    if isinstance(inputs, Mapping):
        raise TypeError(
            f"inputs is a mapping of {list(islice(inputs, 5))}. Pass one split of a data set, such "
            "as inputs['train'], or a list of records."
        )
    if hasattr(inputs, "columns") and hasattr(inputs, "to_dict"):  # A data frame iterates names.
        return [], inputs.to_dicts() if hasattr(inputs, "to_dicts") else inputs.to_dict("records")
    if hasattr(inputs, "to_pylist"):
        return [], inputs.to_pylist()
    if isinstance(inputs, bytes) or not (
        isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")
    ):
        raise TypeError(f"inputs must be paths, URLs or records, not {type(inputs).__name__}")
    first: list[Any] = []
    if isinstance(inputs, list | tuple | set):
        first = list(islice(inputs, 1))
        is_location = bool(first) and isinstance(first[0], str | os.PathLike)
    else:
        if isinstance(inputs, Iterator):
            first = list(islice(inputs, 1))
            inputs = chain(first, inputs)
        is_location = bool(first) and _names_a_file(first[0])
    if not is_location:
        return [], inputs
    locations = [os.fspath(item) for item in inputs]
    return locations if isinstance(inputs, list | tuple) else sorted(locations), None


def _names_a_file(item: Any) -> bool:
    return isinstance(item, os.PathLike) or (isinstance(item, str) and os.path.isfile(item))


def find_files(locations: list[str], storage: Storage, *, out: str) -> list[FileInfo]:
    """The files in the order given, with a folder's or a pattern's sorted by name.

    What the job itself writes to `out` is not among them.
    """
    files: dict[str, FileInfo] = {}
    for location in locations:
        found = [
            file
            for file in _files_at(urls.normalize(location), storage, out)
            if not (file.url.startswith(out + "/") and _OUTPUT.match(file.url, len(out) + 1))
        ]
        if not found:
            raise NotFoundError(
                f"No input file at {urls.redact(location)[:200]!r}. Check the path. From Python, "
                "a list of strings names files: pass texts as [{'text': ...}] or iter(texts)."
            )
        for file in found:
            if files.setdefault(file.url, file) is not file:
                log.warning("%s was given twice, and is read once.", urls.redact(file.url))
    return list(files.values())


def _files_at(url: str, storage: Storage, out: str) -> list[FileInfo]:
    if (expanded := expand.braces(url)) != [url]:
        return find_files(expanded, storage, out=out)
    kind, files = expand.files_at(storage, url)
    if kind == "folder":
        files = [file for file in files if not _TOOL_FOLDER.search(urls.relative(file.url, url))]
    return files if kind == "file" else _data_among(files)


def _data_among(files: list[FileInfo]) -> list[FileInfo]:
    data = [file for file in files if not _ABOUT_THE_DATA.fullmatch(urls.name(file.url))]
    if not data:
        return files
    if names := sorted({urls.name(file.url) for file in set(files) - set(data)}):
        log.warning("Passing over %s. Name a file itself to read it.", ", ".join(names[:10]))
    return data


def is_pipe(file: FileInfo) -> bool:
    return not file.size and os.path.exists(file.url) and not os.path.isfile(file.url)


def identities(files: list[FileInfo], storage: Storage) -> list[str]:
    """For each file, text that changes when the file does."""
    small = sum(file.size for file in files) <= _HASHED_BYTES
    result = []
    for file in files:
        version = file.version
        if small and (urls.is_local(file.url) or not version):
            content = xxhash.xxh3_128()
            for chunk in storage.stream(file.url):
                content.update(chunk)
            version = content.hexdigest()
        result.append(f"{urls.name(file.url)}:{file.size}:{version}")
    return result
