"""Writing a run's table, which `table.py` reads."""

import json
from array import array
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tokenstream.formats import compression, npy
from tokenstream.formats.index.table import PLAIN_VERSION, VERSION
from tokenstream.formats.samples.describe import ArrayKind, SampleInfo

T = TypeVar("T", bound=Hashable)

_MEMBER_COLUMNS = ("member_offset", "member_size", "member_checksum", "member_arrays")
_ARRAY_COLUMNS = ("array_offset", "array_shape")


class SampleColumns:
    """What a table holds of some samples. `placed` are the first, as `add` takes them."""

    def __init__(self, placed: Iterable[tuple[int, SampleInfo]] = ()) -> None:
        self.keys: list[str] = []
        self.meta: list[dict[str, Any] | None] = []
        self.extensions: list[str] = []  # of each member
        self.kinds: list[ArrayKind] = []  # of each array
        names = ("sample_members", *_MEMBER_COLUMNS, *_ARRAY_COLUMNS)
        self.numbers = {name: array("Q") for name in names}
        self.payload = 0
        for origin, sample in placed:
            self.add(origin, sample)

    def __len__(self) -> int:
        return len(self.keys)

    def add(self, origin: int, sample: SampleInfo) -> None:
        """`origin` and a member's offset add up to its offset in the block."""
        numbers = self.numbers
        self.keys.append(sample.key)
        self.meta.append(sample.meta)
        self.payload += sample.payload
        numbers["sample_members"].append(len(sample.members))
        for member in sample.members:
            self.extensions.append(member.extension)
            numbers["member_offset"].append(origin + member.offset)
            numbers["member_size"].append(member.size)
            numbers["member_checksum"].append(member.checksum)
            numbers["member_arrays"].append(len(member.arrays))
            for kind, offset, shape in member.arrays:
                self.kinds.append(kind)
                numbers["array_offset"].append(offset)
                numbers["array_shape"].extend(shape)

    def extend(self, other: "SampleColumns") -> None:
        self.keys += other.keys
        self.meta += other.meta
        self.extensions += other.extensions
        self.kinds += other.kinds
        self.payload += other.payload
        for name, column in other.numbers.items():
            self.numbers[name] += column


class Block(NamedTuple):
    offset: int  # of its stored bytes, from the start of the run
    size: int
    plain_size: int
    checksum: int  # of its plain bytes
    samples: SampleColumns
    slices: Sequence[tuple[int, int]] = ()  # each one's stored size, and checksum


def encode_table(blocks: Sequence[Block]) -> bytes:
    samples = SampleColumns()
    for block in blocks:
        samples.extend(block.samples)
    extensions, member_extension = _numbered(samples.extensions)
    kinds, array_kind = _numbered(samples.kinds)
    columns: dict[str, Sequence[int]] = {
        "block_offset": [block.offset for block in blocks],
        "block_size": [block.size for block in blocks],
        "block_plain_size": [block.plain_size for block in blocks],
        "block_checksum": [block.checksum for block in blocks],
        "block_samples": [len(block.samples) for block in blocks],
        "sample_members": samples.numbers["sample_members"],
        "member_extension": member_extension,
        **{name: samples.numbers[name] for name in _MEMBER_COLUMNS},
        "array_kind": array_kind,
        **{name: samples.numbers[name] for name in _ARRAY_COLUMNS},
    }
    if slices := [each for block in blocks for each in block.slices]:
        columns["block_slices"] = [len(block.slices) for block in blocks]
        columns["slice_size"] = [size for size, _ in slices]
        columns["slice_checksum"] = [slice_checksum for _, slice_checksum in slices]
    version = VERSION if slices else PLAIN_VERSION
    texts = {
        "header": {"version": version, "extensions": extensions, "kinds": kinds},
        "keys": samples.keys,
        "meta": samples.meta if any(samples.meta) else None,
    }
    entries = [
        (name, np.frombuffer(json.dumps(value, separators=(",", ":")).encode(), np.uint8))
        for name, value in texts.items()
    ]
    for name, values in columns.items():
        column = np.array(values, np.uint64)
        entries.append((name, column.astype(np.min_scalar_type(column.max(initial=0)))))
    return compression.compress_frame(npy.write_npz(entries), level=1)


def _numbered(values: Sequence[T]) -> tuple[list[T], Sequence[int]]:
    """The distinct values as they first appear, and each value's place among them."""
    places = {value: place for place, value in enumerate(dict.fromkeys(values))}
    if len(places) == 1:
        return list(places), array("Q", [0]) * len(values)
    return list(places), array("Q", map(places.__getitem__, values))
