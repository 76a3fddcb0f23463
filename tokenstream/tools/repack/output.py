"""A repack's folder: what may be replaced there, and what an earlier run has finished.

`repack.json` holds a digest of each shard's inputs and is written before the shards. A tar appears
under its name only when it is whole, so one that exists under the same digest is done.
"""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from tokenstream.audio.nemo import manifest as nemo
from tokenstream.audio.nemo.config import config_snippet
from tokenstream.errors import ExistsError, NotFoundError, check_version
from tokenstream.formats.index.manifest import INDEX_FOLDER, MANIFEST_NAME, MARKER_NAME
from tokenstream.storage import Storage, urls

JOURNAL_NAME = "repack.json"
REPORT_NAME = "repack_report.jsonl"
SNIPPET_NAME = "config_snippet.yaml"

_VERSION = 1
_OUR_FILES = re.compile(
    rf"audio_\d+\.tar|{nemo.SHARDED_MANIFESTS}/manifest_\d+\.json|{INDEX_FOLDER}/.*|"
    + "|".join(map(re.escape, (nemo.COMBINED_MANIFEST, SNIPPET_NAME, MANIFEST_NAME)))
)
_log = logging.getLogger("tokenstream")


class RepackOutput:
    def __init__(self, storage: Storage, url: str, *, overwrite: bool) -> None:
        self._storage, self.url, self._overwrite = storage, url, overwrite
        self._sizes = {urls.relative(file.url, url): file.size for file in storage.list(url)}
        self._digests = self._read_journal()
        self._ours = [name for name in self._sizes if _OUR_FILES.fullmatch(name)]

    def check_free(self, inputs: Iterable[str]) -> None:
        """Refuse early what `begin` would refuse whatever the plan, and never replace an input."""
        ours = {_resolved(self.path(name)) for name in self._ours}
        if clash := next((url for url in inputs if _resolved(url) in ours), None):
            raise ExistsError(
                f"The output would replace its own input {urls.redact(clash)}. "
                "Choose another folder."
            )
        tars = [name for name in self._sizes if "/" not in name and ".tar" in name]
        foreign = [name for name in tars if name not in self._ours and not name.startswith(".")]
        if foreign:
            raise ExistsError(
                f"{urls.redact(self.url)} holds other shards, such as {foreign[0]}, which would be "
                "read as part of the set. Choose another folder."
            )
        if self._ours and self._digests is None and not self._overwrite:
            raise self._exists(f"already holds {self._ours[0]}")

    def begin(self, digests: Sequence[str], sizes: Sequence[int]) -> set[int]:
        """Claim the folder. Returns the shards that are there already."""
        earlier = self._digests or []
        # A run may extend one that `max_shards` stopped.
        continues = self._digests is not None and list(digests[: len(earlier)]) == earlier
        if self._ours and not continues and not self._overwrite:
            raise self._exists("holds a repack of other inputs, or with other options")
        self.write(MARKER_NAME, json.dumps({"version": 1, "job": "repack"}).encode())
        reuse = continues and (MARKER_NAME in self._sizes or not self._overwrite)
        done = {
            shard
            for shard in range(len(earlier) if reuse else 0)
            if self._sizes.get(nemo.tar_name(shard)) == sizes[shard]
        }
        stale = self._ours if not done else [MANIFEST_NAME] * (len(done) < len(digests))
        for name in sorted(stale, key=MANIFEST_NAME.__ne__):
            self._storage.remove(self.path(name))
        self.write(JOURNAL_NAME, nemo.json_line({"version": _VERSION, "shards": list(digests)}))
        return done

    def report(self, faults: Sequence[dict[str, Any]]) -> str | None:
        if not faults:
            self._storage.remove(self.path(REPORT_NAME))
            return None
        self.write(REPORT_NAME, b"".join(map(nemo.json_line, faults)))
        return urls.redact(self.path(REPORT_NAME))

    def finish(self, manifests: Iterable[bytes], count: int) -> None:
        with self._storage.create(self.path(nemo.COMBINED_MANIFEST)) as combined:
            for manifest in manifests:
                combined.write(manifest)
        folder, every = urls.redact(self.url), f"_OP_0..{count - 1}_CL_" if count > 1 else "0"
        if re.search(r"[(\[<{}>\]),]|_OP_|_CL_", folder):
            _log.warning(
                "NeMo takes brackets and commas in a path for a pattern, so it will not find %s. "
                "Move the set to a plainer path, and change the paths in %s.",
                *(folder, SNIPPET_NAME),
            )
        names = nemo.tar_name(every), nemo.COMBINED_MANIFEST, nemo.manifest_name(every)
        self.write(SNIPPET_NAME, config_snippet(*(f"{folder}/{name}" for name in names)).encode())
        self._storage.remove(self.path(MARKER_NAME))

    def path(self, name: str) -> str:
        return urls.join(self.url, name)

    def write(self, name: str, data: bytes) -> None:
        self._storage.write(self.path(name), data)

    def _read_journal(self) -> list[str] | None:
        try:
            journal = json.loads(self._storage.read(self.path(JOURNAL_NAME)))
            version, digests = journal["version"], list(journal["shards"])
        except (NotFoundError, ValueError, KeyError, TypeError):
            return None
        check_version(urls.redact(self.path(JOURNAL_NAME)), version, _VERSION)
        return digests

    def _exists(self, cause: str) -> ExistsError:
        return ExistsError(
            f"{urls.redact(self.url)} {cause}. "
            "Choose another folder, or replace it with overwrite=True (--overwrite)."
        )


def _resolved(url: str) -> str:
    return os.path.realpath(url) if urls.is_local(url) else urls.redact(url)
