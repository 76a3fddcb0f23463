"""A full shuffle in bounded memory: a sort by a seeded hash of each example's key.

Tasks spill their examples to scratch files, sorted into bins by that hash. Then each new task
takes a range of bins from every file and sorts it. A file is a table of each bin's offset, then a
zstd frame for each bin that holds anything.
"""

import json
import math
import struct
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise

import numpy as np
import xxhash

from tokenstream.formats import layouts
from tokenstream.formats.compression import compress_frame, decompress_stream
from tokenstream.formats.samples.encode import narrow_tokens
from tokenstream.runtime.threads import prefetch_map
from tokenstream.storage import Storage, urls
from tokenstream.text.examples import Example
from tokenstream.writers.jobs import Result
from tokenstream.writers.place import SCRATCH

_BIN_BITS = 12
_BINS = 1 << _BIN_BITS
_SPILL_BYTES = 128_000_000
_OFFSET = struct.Struct("<Q")
# Hash, bytes of [key, meta], tokens, bytes per token, whether masked. Big-endian, so that entries
# sort by their hash as plain bytes.
_HEAD = struct.Struct(">QIIB?")
_ENTRY_OVERHEAD_BYTES = 40


def spill(
    examples: Iterable[Example], storage: Storage, url: str, task_number: int, seed: int
) -> Result:
    """Returns the files' sizes, and the "memory" that their examples take."""
    entries = (_packed(example, seed) for example in examples)
    files: dict[str, int] = {}
    memory = 0
    while True:
        bins: list[list[bytes]] = [[] for _ in range(_BINS)]
        held = 0
        for entry in entries:
            bins[int.from_bytes(entry[:2], "big") >> (16 - _BIN_BITS)].append(entry)
            held += len(entry) + _ENTRY_OVERHEAD_BYTES
            if held >= _SPILL_BYTES:
                break
        if not held:
            return {"scratch": files, "memory": memory}
        name = f"{SCRATCH}spill-{task_number:05d}-{len(files):03d}"
        files[name] = _store(bins, storage, urls.join(url, name))
        memory += held


def bin_ranges(memory: int, task_memory: int) -> list[tuple[int, int]]:
    count = min(math.ceil(memory / task_memory), _BINS)
    return list(pairwise(_BINS * n // count for n in range(count + 1)))


def gather(storage: Storage, files: list[str], bins: tuple[int, int]) -> Iterator[Example]:
    def fetch(url: str) -> list[bytes]:
        table = storage.read_range(url, bins[0] * _OFFSET.size, (bins[1] + 1) * _OFFSET.size)
        (start,) = _OFFSET.unpack(table[: _OFFSET.size])
        (end,) = _OFFSET.unpack(table[-_OFFSET.size :])
        if start >= end:
            return []
        frames = storage.read_range(url, start, end)
        return list(_entries(b"".join(decompress_stream([frames], "zstd", urls.redact(url)))))

    entries = sorted(entry for part in prefetch_map(fetch, files, threads=8) for entry in part)
    return map(_unpacked, entries)


def _store(bins: list[list[bytes]], storage: Storage, url: str) -> int:
    frames = []
    for entries in bins:
        frames.append(compress_frame(b"".join(entries), 1) if entries else b"")
        entries.clear()
    offsets = list(accumulate(map(len, frames), initial=(_BINS + 1) * _OFFSET.size))
    with storage.create(url) as file:
        file.write(b"".join(map(_OFFSET.pack, offsets)))
        for frame in filter(None, frames):
            file.write(frame)
    return offsets[-1]


def _packed(example: Example, seed: int) -> bytes:
    key, ids, mask, meta = example
    key_and_meta = json.dumps([key, meta]).encode()
    ids = narrow_tokens(ids, key)
    order = xxhash.xxh3_64_intdigest(f"{seed} {layouts.key_without_content(key)}".encode())
    head = _HEAD.pack(order, len(key_and_meta), len(ids), ids.itemsize, mask is not None)
    return b"".join([head, key_and_meta, ids.tobytes(), b"" if mask is None else mask.tobytes()])


def _entries(data: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(data):
        _, json_size, count, width, masked = _HEAD.unpack_from(data, start)
        end = start + _HEAD.size + json_size + count * (width + masked)
        yield data[start:end]
        start = end


def _unpacked(entry: bytes) -> Example:
    _, json_size, count, width, masked = _HEAD.unpack_from(entry)
    start = _HEAD.size + json_size
    key, meta = json.loads(entry[_HEAD.size : start])
    ids = np.frombuffer(entry, f"<u{width}", count, start)
    mask = np.frombuffer(entry, bool, count, start + ids.nbytes) if masked else None
    return Example(key, ids, mask, meta)
