"""The files of a repacked set, besides its shards and its record."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from tokenstream.audio.nemo.config import config_snippet
from tokenstream.audio.nemo.manifest import (
    COMBINED_MANIFEST,
    SHARDED_MANIFESTS,
    json_line,
    manifest_name,
    tar_name,
)
from tokenstream.errors import ExistsError
from tokenstream.formats.index.manifest import INDEX_FOLDER, MANIFEST_NAME
from tokenstream.storage import urls
from tokenstream.writers.folder import Folder
from tokenstream.writers.place import INDEX_FILES, FileNames

REPORT_NAME = "repack_report.jsonl"
SNIPPET_NAME = "config_snippet.yaml"

_TAR = r"audio_\d+\.tar"
_OWN_FILES = (
    _TAR,
    rf"{SHARDED_MANIFESTS}/manifest_\d+\.json",
    INDEX_FILES,
    *map(re.escape, (COMBINED_MANIFEST, SNIPPET_NAME, MANIFEST_NAME)),
)
NEMO_SET = FileNames(
    own=re.compile("|".join(_OWN_FILES)),
    is_shard=re.compile(_TAR).fullmatch,
    entry_points=(COMBINED_MANIFEST, SNIPPET_NAME, MANIFEST_NAME),
    partial_globs=(
        ".audio_*.partial",
        f"{SHARDED_MANIFESTS}/.*.partial",
        f"{INDEX_FOLDER}/.*.partial",
    ),
)

_log = logging.getLogger("tokenstream")


def check_suitable(folder: Folder, found: Iterable[str], inputs: Iterable[str]) -> None:
    """Refuse a folder that even `overwrite` cannot clear: one with inputs, or with other tars."""
    ours = set()
    foreign_tars = []
    for name in found:
        if NEMO_SET.own.fullmatch(name):
            ours.add(_resolved(folder.root.url_of(name)))
        elif ".tar" in name and "/" not in name and not name.startswith("."):
            foreign_tars.append(name)
    for url in inputs:
        if _resolved(url) in ours:
            raise ExistsError(
                f"The output would replace its own input {urls.redact(url)}. Choose another folder."
            )
    if foreign_tars:
        raise ExistsError(
            f"{urls.redact(folder.url)} holds other shards, such as {foreign_tars[0]}, which would "
            "be read as part of the set. Choose another folder."
        )


def write_report(folder: Folder, faults: Sequence[dict[str, Any]]) -> str | None:
    """Returns the report's URL. With no faults, it removes an earlier report."""
    if not faults:
        folder.root.remove([REPORT_NAME])
        return None
    folder.root.write(REPORT_NAME, map(json_line, faults))
    return urls.redact(folder.root.url_of(REPORT_NAME))


def last_files(
    folder: Folder, manifests: Iterable[bytes], shard_count: int
) -> dict[str, Iterable[bytes]]:
    """The shards' `manifests` joined, and the lines for NeMo's config."""
    path = urls.redact(folder.url)
    if re.search(r"[(\[<{}>\]),]|_OP_|_CL_", path):
        _log.warning(
            "NeMo takes brackets and commas in a path for a pattern, so it will not find %s. "
            "Move the set to a plainer path, and change the paths in %s.",
            path,
            SNIPPET_NAME,
        )
    every = f"_OP_0..{shard_count - 1}_CL_" if shard_count > 1 else "0"
    snippet = config_snippet(
        f"{path}/{tar_name(every)}", f"{path}/{COMBINED_MANIFEST}", f"{path}/{manifest_name(every)}"
    )
    return {COMBINED_MANIFEST: manifests, SNIPPET_NAME: [snippet.encode()]}


def _resolved(url: str) -> str:
    return os.path.realpath(url) if urls.is_local(url) else urls.redact(url)
