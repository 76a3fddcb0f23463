"""A data set's life in storage: a marker first, the manifest last, and nothing replaced unasked."""

import json
import re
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
from tokenstream.storage import Storage, urls

_MARKER_VERSION = 1
_OWN_FILE = re.compile(rf"shard(-\d+)+\.tar(\.zst)?|{INDEX_FOLDER}/.*")


class Output:
    def __init__(self, storage: Storage, url: str) -> None:
        self._storage, self.url = storage, urls.normalize(url)
        self._marker = urls.join(self.url, MARKER_NAME)

    def finished(self) -> Manifest | None:
        """The manifest of the data set that is there, if it is whole."""
        try:
            return read_manifest(self._storage, self.url)
        except DamagedError:
            return None

    def begin(self, *, overwrite: bool = False, job: str | None = None) -> bool:
        """Claim the folder. True if it holds an interrupted run of the same `job`, left as it is.

        `overwrite` removes the manifest, everything under `_index/` and shards named like ours.
        """
        names = [urls.relative(file.url, self.url) for file in self._storage.list(self.url)]
        unfinished = MARKER_NAME in names and MANIFEST_NAME not in names
        if unfinished and job is not None and job == self._marked_job():
            return True
        if not overwrite:
            if MANIFEST_NAME in names:
                raise self._exists("already holds a data set")
            if unfinished:
                raise self._exists("holds a data set that is being written, or was interrupted")
            if shards := [name for name in names if is_tar_name(name)]:
                raise self._exists(f"already holds shards, such as {shards[0]}")
        marker = json.dumps({"version": _MARKER_VERSION, "job": job}).encode()
        try:
            self._storage.write(self._marker, marker, exclusive=not overwrite)
        except ExistsError:
            raise self._exists("has just been claimed by another writer") from None
        if overwrite:
            # The manifest goes first, so that it never names a shard that is gone.
            for name in sorted(names, key=MANIFEST_NAME.__ne__):
                if name == MANIFEST_NAME or _OWN_FILE.fullmatch(name):
                    self._storage.remove(urls.join(self.url, name))
        return False

    def finish(self, shards: list[ShardEntry], info: dict[str, Any]) -> Manifest:
        manifest = Manifest(shards, {k: v for k, v in info.items() if v is not None})
        self._storage.write(urls.join(self.url, MANIFEST_NAME), manifest.encode())
        self.release()
        return manifest

    def release(self) -> None:
        """Remove the marker. Only for a folder that is finished, or was given no shard."""
        self._storage.remove(self._marker)

    def _marked_job(self) -> object:
        try:
            return json.loads(self._storage.read(self._marker))["job"]
        except (NotFoundError, ValueError, KeyError, TypeError):
            return None

    def _exists(self, cause: str) -> ExistsError:
        return ExistsError(
            f"{urls.redact(self.url)} {cause}. "
            "Choose another folder, or replace it with overwrite=True (--overwrite)."
        )
