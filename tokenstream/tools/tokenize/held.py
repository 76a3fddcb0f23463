"""Which inputs a data set holds already, so that an append adds none of them twice.

A job's note has a mark for each file that it read. Unlike the note's digest of all its inputs, a
mark does not depend on the other files, and for a local file not on its name or time either.
"""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from tokenstream.errors import DataError
from tokenstream.formats.index.manifest import checksum, digest
from tokenstream.runtime.threads import prefetch_map
from tokenstream.storage import FileInfo, Storage, urls

_END_BYTES = 1 << 20
_NAMESAKES_TRIED = 16

log = logging.getLogger("tokenstream")


class _Mark(NamedTuple):
    name: str  # a short hash
    size: int
    content: str

    @classmethod
    def parse(cls, text: str) -> "_Mark":
        name, size, content = text.split(":")
        return cls(name, int(size), content)


def marks_of(files: Sequence[FileInfo], storage: Storage) -> list[str]:
    return list(prefetch_map(partial(_mark, storage), files, threads=4))


def held_files(
    files: Sequence[FileInfo],
    marks: Sequence[str],
    notes: Sequence[Mapping[str, Any]],
    storage: Storage,
    label: str,
) -> set[int]:
    """The numbers of the `files` that the jobs of these `notes` have read."""
    known = [_Mark.parse(text) for note in notes for text in note.get("files", ())]
    contents = {(mark.size, mark.content) for mark in known}
    by_name = defaultdict(list)
    for mark in known:
        by_name[mark.name].append(mark)
    held, namesakes = set(), []
    for number, (file, mark) in enumerate(zip(files, map(_Mark.parse, marks), strict=True)):
        if (mark.size, mark.content) in contents:
            held.add(number)
        elif mark.name in by_name:
            _refuse_if_grown(file, by_name[mark.name], storage, label)
            namesakes.append(file)
    if namesakes:
        log.warning(
            "Files taken as new, though %s holds others of the same names: %s. The first: %s. If "
            "it is a copy or an edited version, its records will be in the data set twice.",
            *(label, f"{len(namesakes):,}", urls.redact(namesakes[0].url)),
        )
    return held


def _refuse_if_grown(file: FileInfo, earlier: list[_Mark], storage: Storage, label: str) -> None:
    smaller = [mark for mark in earlier if 0 < mark.size < file.size]
    for mark in smaller[-_NAMESAKES_TRIED:]:
        if _content(storage, file._replace(size=mark.size)) == mark.content:
            raise DataError(
                f"{urls.redact(file.url)} has grown since it was added to {label}, which holds its "
                f"first {mark.size:,} bytes. Put the rest in a file of its own, and append that."
            )


def _mark(storage: Storage, file: FileInfo) -> str:
    return f"{digest(urls.name(file.url))[:8]}:{file.size}:{_content(storage, file)}"


def _content(storage: Storage, file: FileInfo) -> str:
    """Cheap at any size: a local file's two ends, or what the server says of a remote one."""
    if not urls.is_local(file.url):
        return digest([urls.name(file.url), file.version or _start_of(storage, file)])
    head = min(file.size, _END_BYTES)
    ends = [(0, head), (max(head, file.size - _END_BYTES), file.size)]
    return checksum(b"".join(storage.read_range(file.url, *end) for end in ends if end[0] < end[1]))


def _start_of(storage: Storage, file: FileInfo) -> str:
    """From a stream, since a server that gives no version may give no ranges either."""
    data = b""
    with closing(storage.stream(file.url)) as chunks:
        while len(data) < _END_BYTES and (chunk := next(chunks, None)) is not None:
            data += chunk
    return checksum(data[: min(file.size, _END_BYTES)])
