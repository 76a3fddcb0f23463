"""Adding a stage's shards to a data set, so that readers get all of them or none.

They are linked or copied to their own names under a marker, which lists them and keeps readers off
any shard that the manifest lacks. Then one write of the manifest adds them. So no manifest ever
names a file that will go, and a job that is reading is not disturbed.
"""

import re
from collections.abc import Iterable, Mapping

from tokenstream.catalog.listing import read_manifest
from tokenstream.formats.index.manifest import MANIFEST_NAME, MARKER_NAME, Manifest, index_name
from tokenstream.writers.place import Place

_NUMBERED = re.compile(r"shard-(\d+)(.*)")


def names_after(taken: Iterable[str], staged: Iterable[str]) -> dict[str, str]:
    """For each staged shard, which are numbered from 0, a name that sorts after those `taken`."""
    first = 1 + max((int(found[1]) for found in map(_NUMBERED.match, taken) if found), default=-1)
    return {
        found[0]: f"shard-{first + int(found[1]):05d}{found[2]}"
        for found in map(_NUMBERED.match, staged)
        if found
    }


def add(folder: Place, staged: Place, names: Mapping[str, str], manifest: Manifest) -> None:
    """`names` maps the staged files to their names in `manifest`. It leaves the marker."""
    folder.mark(job=None, adding=sorted(names.values()))
    folder.copy_as(staged, names)
    folder.write(MANIFEST_NAME, [manifest.encode()])


def settle(folder: Place) -> bool:
    """Whether an append that stopped under its marker has added its shards. If not, undo it."""
    adding = folder.marked("adding")
    if not isinstance(adding, list):
        return False
    manifest = read_manifest(folder.storage, folder.url)
    spare = set(map(str, adding)) - (files_of(manifest) if manifest else set())
    if not spare:
        return True
    folder.remove(filter(folder.names.own.fullmatch, spare))
    folder.remove([MARKER_NAME])
    return False


def files_of(manifest: Manifest) -> set[str]:
    return {name for shard in manifest.shards for name in (shard["name"], index_name(shard))}
