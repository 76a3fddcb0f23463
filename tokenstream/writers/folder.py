"""An output folder's life: a marker first, the manifest last, and nothing replaced unasked.

This is the one place where a folder is claimed, replaced and finished, for every writer and tool.
"""

import glob
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tokenstream.catalog.listing import is_tar_name, read_manifest
from tokenstream.errors import DamagedError, ExistsError, NotFoundError
from tokenstream.formats.index.manifest import (
    INDEX_FOLDER,
    MANIFEST_NAME,
    MARKER_NAME,
    Manifest,
    ShardEntry,
)
from tokenstream.runtime.threads import prefetch_map
from tokenstream.storage import Storage, urls

# Files whose names start like this last only until the folder is finished.
SCRATCH = f"{INDEX_FOLDER}/job-"

_MARKER_VERSION = 1
_ORDER = 2  # The newest stream order that readers may default to for what we write.


@dataclass(frozen=True, kw_only=True)
class FileNames:
    """How one kind of output names its files, relative to the folder."""

    own: re.Pattern[str]  # Those that we may remove, besides the manifest.
    is_shard: Callable[[str], object]  # Those that a reader would take for part of the output.
    partial_globs: tuple[str, ...]  # The hidden files that a killed worker leaves on a disk.


DATA_SET = FileNames(
    own=re.compile(rf"shard(-\d+)+\.tar(\.zst)?|{INDEX_FOLDER}/.*"),
    is_shard=is_tar_name,
    partial_globs=(".shard-*.partial", f"{INDEX_FOLDER}/.*.partial"),
)


class Folder:
    def __init__(self, storage: Storage, url: str, names: FileNames = DATA_SET) -> None:
        self.url = urls.normalize(url)
        self._storage = storage
        self._names = names

    def url_of(self, name: str) -> str:
        return urls.join(self.url, name)

    def sizes(self) -> dict[str, int]:
        """Of every file that is there now, by name."""
        files = self._storage.list(self.url)
        return {urls.relative(file.url, self.url): file.size for file in files}

    def manifest(self) -> Manifest | None:
        """That of the data set that is there, if it is whole."""
        try:
            return read_manifest(self._storage, self.url)
        except DamagedError:
            return None

    def marked_job(self) -> object:
        """The `job` that claimed the folder and has not finished it, if any."""
        try:
            return json.loads(self._storage.read(self.url_of(MARKER_NAME)))["job"]
        except (NotFoundError, ValueError, KeyError, TypeError):
            return None

    def claim(self, *, overwrite: bool, job: str | None = None, extend: bool = False) -> None:
        """Mark the folder as unfinished. An interrupted run of the same `job` is left as it is.

        Args:
            overwrite: Remove the manifest and our own files, rather than refuse the folder.
            extend: Remove only the manifest. The caller has found the rest to be part of `job`.
        """
        names = self.sizes()
        unfinished = MARKER_NAME in names and MANIFEST_NAME not in names
        if unfinished and job is not None and job == self.marked_job():
            return
        must_be_free = not overwrite and not extend
        if must_be_free:
            if MANIFEST_NAME in names:
                raise self.refusal("already holds a data set")
            if unfinished:
                raise self.refusal("holds a data set that is being written, or was interrupted")
            if shards := [name for name in names if self._names.is_shard(name)]:
                raise self.refusal(f"already holds shards, such as {shards[0]}")
        marker = json.dumps({"version": _MARKER_VERSION, "job": job}).encode()
        try:
            self._storage.write(self.url_of(MARKER_NAME), marker, exclusive=must_be_free)
        except ExistsError:
            raise self.refusal("has just been claimed by another writer") from None
        # The manifest goes first, so that it never names a shard that is gone.
        if MANIFEST_NAME in names:
            self._remove([MANIFEST_NAME])
        if overwrite and not extend:
            self._remove(filter(self._names.own.fullmatch, names))

    def finish(
        self, shards: list[ShardEntry], info: dict[str, Any], *, spare: Collection[str] = ()
    ) -> Manifest:
        """Finish the folder as a data set of `shards`."""
        stated = {name: value for name, value in info.items() if value is not None}
        manifest = Manifest(shards, stated | {"order": _ORDER})
        self.finish_with({MANIFEST_NAME: [manifest.encode()]}, spare=spare)
        return manifest

    def finish_with(
        self, last_files: Mapping[str, Iterable[bytes]], *, spare: Collection[str] = ()
    ) -> None:
        """Write the files that make the output usable, and remove those of `spare` that are ours.

        Scratch files go last, so that a run that is interrupted here loses no work.
        """
        doomed = [name for name in spare if self._names.own.fullmatch(name)]
        scratch = {name for name in doomed if name.startswith(SCRATCH)}
        self._remove(name for name in doomed if name not in scratch)
        for name, chunks in last_files.items():
            with self._storage.create(self.url_of(name)) as file:
                for chunk in chunks:
                    file.write(chunk)
        self.release()
        self._remove(scratch)
        if scratch and urls.is_local(self.url):
            with suppress(OSError):  # It is empty only where the output has no indexes.
                os.rmdir(self.url_of(INDEX_FOLDER))

    def discard(self) -> None:
        """Remove our own files and the marker, unless the folder has been finished."""
        names = self.sizes()
        if MARKER_NAME in names and self.manifest() is None:
            self._remove(filter(self._names.own.fullmatch, names))
            self.release()

    def release(self) -> None:
        """Remove the marker. Only for a folder that is finished, or was given no shard."""
        self._storage.remove(self.url_of(MARKER_NAME))

    def remove_partial_files(self) -> None:
        if urls.is_local(self.url):
            for pattern in self._names.partial_globs:
                for path in glob.glob(os.path.join(glob.escape(self.url), pattern)):
                    self._storage.remove(path)

    def refusal(self, cause: str) -> ExistsError:
        """The error for a folder that only `overwrite` would make usable."""
        return ExistsError(
            f"{urls.redact(self.url)} {cause}. "
            "Choose another folder, or replace it with overwrite=True (--overwrite)."
        )

    def _remove(self, names: Iterable[str]) -> None:
        if doomed := [self.url_of(name) for name in names]:
            list(prefetch_map(self._storage.remove, doomed, threads=16))
