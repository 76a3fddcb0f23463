"""Replacing an output: the new one is made in a hidden folder, its stage, and then switched to.

A data set is readable throughout. One write points its manifest into the stage, the shards are
linked or copied to their own names, and a second write points it at those. An output with no
manifest is marked as unfinished meanwhile. Either way, anyone can complete a switch that has begun.
"""

import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress

from tokenstream.formats.index.manifest import INDEX_FOLDER, MANIFEST_NAME, Manifest, ShardEntry
from tokenstream.storage import urls
from tokenstream.writers.place import Place, is_scratch

_PREFIX = ".tokenstream-stage-"
_STAGE = re.compile(re.escape(_PREFIX) + "[0-9a-f]{16}")


def new_stage() -> str:
    return _PREFIX + secrets.token_hex(8)


def stages_among(names: Iterable[str]) -> set[str]:
    return set(filter(_STAGE.fullmatch, (name.partition("/")[0] for name in names)))


def switching_to(folder: Place) -> str | None:
    """The stage to which a switch has begun and not ended."""
    if not (stages := stages_among(folder.sizes())):
        return None
    named = [folder.marked("whole")]
    if manifest := folder.manifest():
        named += stages_among(shard["name"] for shard in manifest.shards)
    return next((stage for stage in stages if stage in named), None)


def switch(folder: Place, stage: str) -> None:
    """Put the whole output that is in `stage` in the place of the folder's. It leaves a marker."""
    staged = folder.inside(stage)
    new = {name for name in staged.sizes() if not is_scratch(name)}
    last = set(folder.names.entry_points)
    # An index is named by its checksum, so old and new ones can lie side by side.
    indexes = {name for name in new if name.startswith(f"{INDEX_FOLDER}/")}
    folder.copy_from(staged, indexes)
    if manifest := staged.manifest():
        folder.write(MANIFEST_NAME, [_pointing_into(stage, manifest).encode()])
    folder.mark(job=None, whole=stage)
    if not manifest:
        folder.remove(last)
    # All old shards go before a new one comes, so that no pattern matches some of each.
    folder.remove(set(folder.own_files()) - indexes)
    folder.copy_from(staged, new - indexes - last)
    folder.copy_from(staged, new & last)


def remove_stages(folder: Place, *, but: Collection[str | None] = ()) -> None:
    names = list(folder.sizes())
    if urls.is_local(folder.url):
        with suppress(OSError):
            names += os.listdir(folder.url)  # A stage may hold nothing but partial files.
    for stage in stages_among(names).difference(but):
        remove_stage(folder.inside(stage))


def remove_stage(staged: Place) -> None:
    staged.remove(staged.sizes())
    if urls.is_local(staged.url):
        shutil.rmtree(staged.url, ignore_errors=True)


def _pointing_into(stage: str, manifest: Manifest) -> Manifest:
    shards: list[ShardEntry] = [
        {**shard, "name": f"{stage}/{shard['name']}"} for shard in manifest.shards
    ]
    return Manifest(shards, manifest.info)
