"""Data sets of any size that take no room: many names for the same few shards."""

from pathlib import Path

from tokenstream.formats.index.manifest import (
    INDEX_FOLDER,
    MANIFEST_NAME,
    Manifest,
    decode_manifest,
)


def link_copies(source: Path, out: Path, copies: int) -> None:
    """Make `out` a data set that holds each shard of `source` `copies` times, as links."""
    manifest = decode_manifest((source / MANIFEST_NAME).read_bytes(), str(source))
    out.mkdir(parents=True)
    (out / INDEX_FOLDER).symlink_to(source / INDEX_FOLDER)
    shards = []
    for number, shard in enumerate(manifest.shards * copies):
        shards.append({**shard, "name": f"shard-{number:05d}.tar.zst"})
        (out / shards[-1]["name"]).symlink_to(source / shard["name"])
    (out / MANIFEST_NAME).write_bytes(Manifest(shards, manifest.info).encode())
