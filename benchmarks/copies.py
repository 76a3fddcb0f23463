"""Data sets of any size that take little room: many names for the same few shards."""

from pathlib import Path

import numpy as np
import zstandard

from tokenstream.formats import compression, npy
from tokenstream.formats.index.builder import table_ranges
from tokenstream.formats.index.manifest import (
    INDEX_FOLDER,
    MANIFEST_NAME,
    Manifest,
    checksum,
    decode_manifest,
    index_name,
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


def varied_copies(source: Path, out: Path, copies: int) -> None:
    """Copies of one shard of tokens that can be planned, but not read.

    Each has an index of its own, in which every document is shorter by up to 15 tokens, at random.
    So no two runs are alike.
    """
    manifest = decode_manifest((source / MANIFEST_NAME).read_bytes(), str(source))
    (shard,), random = manifest.shards, np.random.default_rng(0)
    index, ranges = (source / index_name(shard)).read_bytes(), table_ranges(shard)
    tables = [npy.read_npz(zstandard.decompress(index[start:end]), "") for start, end in ranges]
    tables = [{name: array.load("") for name, array in table.items()} for table in tables]
    ((field, summary),) = shard["fields"].items()
    (out / INDEX_FOLDER).mkdir(parents=True)
    shards = []
    for number in range(copies):
        frames, values = [], []
        for table in tables:
            lengths = table["array_shape"]
            lengths = lengths - np.minimum(
                lengths - 1, random.integers(16, size=len(lengths), dtype="u1")
            )
            columns = {**table, "array_shape": lengths}
            frames.append(compression.compress_frame(npy.write_npz(list(columns.items())), level=1))
            values.append(int(lengths.sum()))
        data = index[: ranges[0][0]] + b"".join(frames)
        runs = {"checksum": list(map(checksum, frames)), "table_size": list(map(len, frames))}
        shards.append(
            {
                **shard,
                "name": f"shard-{number:05d}.tar.zst",
                "index": checksum(data),
                "runs": {**shard["runs"], **runs, "table_at": []},
                "fields": {field: {**summary, "values": values}},
            }
        )
        (out / index_name(shards[-1])).write_bytes(data)
        (out / shards[-1]["name"]).symlink_to(source / shard["name"])
    (out / MANIFEST_NAME).write_bytes(Manifest(shards, manifest.info).encode())
