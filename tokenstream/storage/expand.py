"""From a file, folder, glob or brace pattern to its files.

Files come sorted by URL, unless a function says otherwise. Streams and written bytes depend on
each order here, so none may change.
"""

import os
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from tokenstream.storage import urls
from tokenstream.storage.backend import FileInfo
from tokenstream.storage.storage import Storage


class Expansion(NamedTuple):
    kind: Literal["file", "folder", "glob"]  # what the URL turned out to be
    files: list[FileInfo]


def files_at(storage: Storage, url: str) -> Expansion:
    """The file at `url`, or else the files below it, or else its matches. There may be none."""
    if file := named_file(storage, url):
        return Expansion("file", [file])
    if _may_be_a_name(url) and (files := storage.list(url)):
        return Expansion("folder", _visible_below(url, files))
    return Expansion("glob", matches(storage, url) if urls.has_glob(url) else [])


def braces(url: str) -> list[str]:
    """The URLs that "shard-{000..127}.tar" stands for, in the pattern's order."""
    return [url] if _exists_locally(url) else urls.expand_braces(url)


def is_glob(url: str) -> bool:
    return urls.has_glob(url) and not _exists_locally(url)


def named_file(storage: Storage, url: str) -> FileInfo | None:
    """The one file that has this very name."""
    return storage.stat(url) if _may_be_a_name(url) else None


def below(storage: Storage, folder: str) -> list[FileInfo]:
    """The files at any depth below a folder, without hidden files and hidden folders."""
    return _visible_below(folder, storage.list(folder))


def matches(storage: Storage, pattern: str) -> list[FileInfo]:
    """The files that a glob matches, without hidden files."""
    return visible(storage.glob(pattern))


def visible(files: Iterable[FileInfo]) -> list[FileInfo]:
    """The files whose own names are not hidden, whatever their folders are called."""
    return [file for file in files if not is_hidden(urls.name(file.url))]


def is_hidden(relative_name: str) -> bool:
    return any(part.startswith(".") for part in relative_name.split("/"))


def in_natural_order(files: Iterable[FileInfo]) -> list[FileInfo]:
    """With audio_2 before audio_10, as a brace pattern would give them."""

    def with_padded_numbers(file: FileInfo) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(20), file.url)

    return sorted(files, key=with_padded_numbers)


def _visible_below(folder: str, files: list[FileInfo]) -> list[FileInfo]:
    return [file for file in files if not is_hidden(urls.relative(file.url, folder))]


def _may_be_a_name(url: str) -> bool:
    return urls.is_local(url) or not urls.has_glob(url)


def _exists_locally(url: str) -> bool:
    """A local name that looks like a pattern, such as "set [v2]", may simply exist."""
    return urls.is_local(url) and os.path.lexists(url)
