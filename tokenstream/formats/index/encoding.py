"""Writing a run's table, which `table.py` reads."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenstream.formats import compression, npy
from tokenstream.formats.index.table import PLAIN_VERSION, VERSION
from tokenstream.formats.samples.describe import ArrayKind, SampleInfo


class Block(NamedTuple):
    offset: int  # of its stored bytes, from the start of the run
    size: int
    plain_size: int
    checksum: int  # of its plain bytes
    # Each sample, after the number to add to its members' offsets to get offsets in the block.
    samples: Sequence[tuple[int, SampleInfo]]
    slices: Sequence[tuple[int, int]] = ()  # each one's stored size, and checksum


def encode_table(blocks: Sequence[Block]) -> bytes:
    placed = [pair for block in blocks for pair in block.samples]
    samples = [sample for _, sample in placed]
    members = [member for sample in samples for member in sample.members]
    arrays = [array for member in members for array in member.arrays]
    extensions: dict[str, int] = {}
    kinds: dict[ArrayKind, int] = {}
    columns = {
        "block_offset": [block.offset for block in blocks],
        "block_size": [block.size for block in blocks],
        "block_plain_size": [block.plain_size for block in blocks],
        "block_checksum": [block.checksum for block in blocks],
        "block_samples": [len(block.samples) for block in blocks],
        "sample_members": [len(sample.members) for sample in samples],
        "member_extension": [extensions.setdefault(m.extension, len(extensions)) for m in members],
        "member_offset": [origin + m.offset for origin, sample in placed for m in sample.members],
        "member_size": [member.size for member in members],
        "member_checksum": [member.checksum for member in members],
        "member_arrays": [len(member.arrays) for member in members],
        "array_kind": [kinds.setdefault(array.kind, len(kinds)) for array in arrays],
        "array_offset": [array.offset for array in arrays],
        "array_shape": [length for array in arrays for length in array.shape],
    }
    if slices := [each for block in blocks for each in block.slices]:
        columns["block_slices"] = [len(block.slices) for block in blocks]
        columns["slice_size"] = [size for size, _ in slices]
        columns["slice_checksum"] = [slice_checksum for _, slice_checksum in slices]
    version = VERSION if slices else PLAIN_VERSION
    texts = {
        "header": {"version": version, "extensions": list(extensions), "kinds": list(kinds)},
        "keys": [sample.key for sample in samples],
        "meta": [s.meta for s in samples] if any(s.meta for s in samples) else None,
    }
    entries = [
        (name, np.frombuffer(json.dumps(value, separators=(",", ":")).encode(), np.uint8))
        for name, value in texts.items()
    ]
    for name, values in columns.items():
        column = np.array(values, np.uint64)
        entries.append((name, column.astype(np.min_scalar_type(column.max(initial=0)))))
    return compression.compress_frame(npy.write_npz(entries), level=1)
