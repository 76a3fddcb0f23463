"""Samples of every form that `ShardWriter` takes, the same on every machine."""

import numpy as np
import xxhash
import zstandard

import tokenstream as ts
from tokenstream.plan.shuffle import random_keys

_KEYS = ["{}", "{:0>96}", "{:0>97}", "ключ{}", "a.b/{}", "\udcff{}", 'x"y\\{}']
_DTYPES = ["u1", "i2", "<u2", ">i4", "u4", "i8", "u8", "O"]


def write(writer, count, longest):
    pool = random_keys(2 * longest, "ids")
    for number, draw in enumerate(random_keys(count, "forms").tolist()):
        length, form, dtype = draw % longest, (draw >> 20) % 12, _DTYPES[(draw >> 30) % 8]
        limit = 256 if dtype == "u1" else 30_000 if "2" in dtype else [200, 60_000, 2**31][draw % 3]
        ids = (pool[: length if number % 50 else 0] % np.uint64(limit)).astype(dtype)
        key = _KEYS[(draw >> 40) % len(_KEYS)].format(number) if number % 5 == 1 else None
        if form == 0:
            writer.write({"__key__": f"s{number}", "txt": "é" * (length % 9), "json": {"n": [1]}})
            continue
        options = {}
        if form in (1, 2):
            ids = np.stack([ids, ids[::-1]], axis=1).T
        if form in (2, 3, 4, 5):
            mask = (ids if number % 2 else ids[0] if form == 2 else ids) % 2
            options["loss_mask"] = mask.astype(["?", "i8", "f4", "u1"][number % 4])
        if form in (4, 5, 6, 7):
            options["meta"] = [{}, {"n": number, "é\ud800": "x" * (length % 1500)}][number % 3 > 0]
        if form in (5, 8):
            options["extras"] = {"weight": (pool[: ids.shape[-1]] % np.uint64(7)).astype("f2")}
        writer.write_tokens(ids[::-1] if form == 9 else ids, key=key, **options)


def digests(folder):
    """Of plain tars, and of their tables once decompressed: zstd's bytes depend on its version."""
    found = {}
    for name, count, longest, size in [("shards", 400, 300, "200kB"), ("runs", 60, 90_000, "1GB")]:
        with ts.ShardWriter(folder / name, format="tar", shard_size=size) as writer:
            write(writer, count, longest)
        shards = [path.read_bytes() for path in sorted((folder / name).glob("*.tar"))]
        tables = sorted(
            zstandard.ZstdDecompressor()
            .stream_reader(path.read_bytes()[12:], read_across_frames=True)
            .read()
            for path in (folder / name).glob("_index/*.idx")
        )
        found[name] = [xxhash.xxh3_64_hexdigest(data) for data in (*shards, *tables)]
    return found
