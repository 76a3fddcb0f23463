"""A run's table: where its blocks, members and arrays lie. It is an npz in a zstd frame."""

import json
from functools import cached_property
from itertools import islice
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import zstandard
from numpy.typing import NDArray

from tokenstream.errors import DamagedError, check_version, damaged
from tokenstream.formats import compression, limits, npy
from tokenstream.formats.index.columns import (
    check_members,
    check_slices,
    checked_array_sizes,
    read_header,
)
from tokenstream.formats.index.consistency import Inconsistent, need
from tokenstream.formats.index.manifest import MANIFEST_NAME, FieldSummary, ShardEntry, checksum
from tokenstream.formats.samples.describe import ArrayKind

VERSION = 2
PLAIN_VERSION = 1  # of a table without slices, which release 0.1 reads too
HUGE_BLOCK = 16 << 20  # A larger one is stored in slices, so that it can be read in pieces.
SLICE_SIZE = 512 << 10

Integers = NDArray[np.int64]


class StoredRange(NamedTuple):
    """The least that can be fetched and checked: a block, or a slice of a huge one."""

    offset: int
    size: int
    plain_size: int
    checksum: int


class Arrays(NamedTuple):
    """One field's arrays in a run, at most one for each sample, in stored order."""

    sample: Integers
    member: Integers
    kind: Integers  # into `RunTable.kinds`
    offset: Integers  # in the block; of use where the kind's storage is "raw"
    shape: Integers  # [arrays, most axes], padded on the left with 1


class RunTable:
    """A decoded table. Samples and members are numbered from the start of the run."""

    def __init__(self, frame: bytes | memoryview, what: str) -> None:
        try:
            size = zstandard.frame_content_size(frame)
        except zstandard.ZstdError:
            size = -1
        if size < 0:
            raise DamagedError(f"{what} is damaged. Restore it from a copy.")
        limits.INDEX.check(size, what)
        stored = npy.read_npz(compression.decompress_frame(frame, size, what), what)
        self._columns = {name: array.load(what) for name, array in stored.items()}
        self._what = what
        self.checksum = checksum(frame)
        header = self._json("header") if "header" in stored else None
        check_version(what, header.get("version") if type(header) is dict else None, VERSION)
        try:
            self.extensions, self.kinds = read_header(header)
            check_members(self._columns, len(self.extensions))
            check_slices(self._columns, SLICE_SIZE)
            self._array_sizes = checked_array_sizes(self._columns, self.kinds, what)
        except Inconsistent as fault:
            raise _inconsistent(what, fault) from None
        self.block_offset: list[int] = self._columns["block_offset"].tolist()
        self.block_size: list[int] = self._columns["block_size"].tolist()
        self.block_plain_size: list[int] = self._columns["block_plain_size"].tolist()
        self.block_checksum: list[int] = self._columns["block_checksum"].tolist()
        self.member_extension = self._columns["member_extension"]
        self.member_offset = self._columns["member_offset"]  # in the sample's block
        self.member_size = self._columns["member_size"]
        self.member_checksum = self._columns["member_checksum"]
        self.sample_count = len(self._columns["sample_members"])

    @cached_property
    def keys(self) -> list[str]:
        return self._for_each_sample(self._json("keys"), {str}, "keys")

    def keys_between(self, start: int, stop: int) -> list[str]:
        """`keys[start:stop]`, in a fraction of the time where no key has an escape."""
        text = self._columns["keys"].tobytes()
        if text.startswith(b'["') and text.endswith(b'"]') and text.isascii() and b"\\" not in text:
            keys = text[2:-2].decode().split('","')
            if len(keys) == self.sample_count:
                return keys[start:stop]
        return self.keys[start:stop]

    @property
    def size(self) -> int:
        """About its bytes in memory, before anything has been looked up in it."""
        return sum(column.nbytes for column in self._columns.values()) + self._array_sizes.nbytes

    @cached_property
    def meta(self) -> list[dict[str, Any]]:
        """Each sample's scalar metadata."""
        stored = self._json("meta")
        if stored is None:
            return [{} for _ in range(self.sample_count)]
        return [row or {} for row in self._for_each_sample(stored, {dict, NoneType}, "metadata")]

    @cached_property
    def sample_block(self) -> Integers:
        return self._owners("block_samples")

    @cached_property
    def member_sample(self) -> Integers:
        return self._owners("sample_members")

    def stored_block(self, block: int) -> StoredRange:
        sizes = self.block_size[block], self.block_plain_size[block]
        return StoredRange(self.block_offset[block], *sizes, self.block_checksum[block])

    def slices(self, block: int) -> list[StoredRange]:
        """Empty for a block that is stored whole."""
        return self._slices_by_block[block] if "block_slices" in self._columns else []

    @cached_property
    def _slices_by_block(self) -> list[list[StoredRange]]:
        sizes, checksums = self._columns["slice_size"], self._columns["slice_checksum"]
        rows, by_block = zip(sizes.tolist(), checksums.tolist(), strict=True), []
        for block, count in enumerate(self._columns["block_slices"].tolist()):
            offset, left, slices = self.block_offset[block], self.block_plain_size[block], []
            for size, slice_checksum in islice(rows, count):
                slices.append(StoredRange(offset, size, min(left, SLICE_SIZE), slice_checksum))
                offset, left = offset + size, left - SLICE_SIZE
            by_block.append(slices)
        return by_block

    def block_range(self, block: int) -> range:
        """The samples of a block."""
        return range(*np.searchsorted(self.sample_block, [block, block + 1]).tolist())

    def sample_members(self, sample: int) -> list[tuple[str, int, int]]:
        """Each member's extension, offset in the block and size."""
        return self._members_by_sample[sample]

    @cached_property
    def _members_by_sample(self) -> list[list[tuple[str, int, int]]]:
        extensions = [self.extensions[number] for number in self.member_extension.tolist()]
        rows = zip(extensions, self.member_offset.tolist(), self.member_size.tolist(), strict=True)
        return [list(islice(rows, count)) for count in self._columns["sample_members"].tolist()]

    def member_name(self, member: int) -> str:
        extension = self.extensions[self.member_extension[member]]
        return f"{self.keys[self.member_sample[member]]}.{extension}"

    def arrays(self, field: str) -> Arrays:
        kind = self._columns["array_kind"].astype(np.int64)
        rows = np.array([k.field == field for k in self.kinds], bool)[kind].nonzero()[0]
        member = rows.copy() if self._has_one_array_each else self._owners("member_arrays")[rows]
        sample = rows if self._has_one_array_each else self.member_sample[member]
        if (sample[1:] == sample[:-1]).any():  # Two members share a field name.
            first = np.flatnonzero(np.diff(sample, prepend=-1))
            rows, member, sample = rows[first], member[first], sample[first]
        offset = self.member_offset[member].astype(np.int64)
        offset += self._columns["array_offset"][rows].astype(np.int64)
        return Arrays(sample, member, kind[rows], offset, self._shapes(kind, rows))

    def field_totals(self) -> dict[str, tuple[int, int]]:
        """For each field, how many samples have it, and how many values they hold."""
        fields = list(dict.fromkeys(kind.field for kind in self.kinds))
        sizes = self._array_sizes
        if len(fields) == 1 and self._has_one_array_each:
            return {fields[0]: (len(sizes), int(sizes.sum()))}
        numbers = {field: number for number, field in enumerate(fields)}
        field = np.array([numbers[kind.field] for kind in self.kinds], np.int64)
        field = field.take(self._columns["array_kind"].astype(np.int64))
        sample = self.member_sample.repeat(self._columns["member_arrays"].astype(np.int64))
        pairs = sample * len(fields) + field
        if not (pairs[1:] > pairs[:-1]).all():  # Only the first array of a name counts.
            first = np.unique(pairs, return_index=True)[1]
            field, sizes = field[first], sizes[first]
        samples = np.bincount(field, minlength=len(fields)).tolist()
        values = np.bincount(field, sizes, len(fields)).tolist()
        return {name: (samples[n], int(values[n])) for name, n in numbers.items()}

    @cached_property
    def _has_one_array_each(self) -> bool:
        """Whether each sample is one member with one array, as most tokenized text is."""
        counts = self._columns["member_arrays"]
        return self.sample_count == len(counts) == len(self._array_sizes) and bool(counts.all())

    def _shapes(self, kind: Integers, rows: Integers) -> Integers:
        axes = self._columns["array_shape"]
        if len(axes) == len(kind):  # Every array has one axis.
            return axes[rows, None].astype(np.int64)
        ndim = np.array([k.ndim for k in self.kinds], np.int64)[kind]
        ends, ndim = np.cumsum(ndim)[rows], ndim[rows]
        shapes = np.ones((len(rows), int(ndim.max(initial=1))), np.int64)
        for back in range(1, shapes.shape[1] + 1):
            has_axis = ndim >= back
            shapes[has_axis, -back] = axes[ends[has_axis] - back]
        return shapes

    def _for_each_sample(self, values: Any, types: set[type], name: str) -> list[Any]:
        is_list = type(values) is list and len(values) == self.sample_count
        if not is_list or not set(map(type, values)) <= types:
            raise _inconsistent(self._what, f"its {name} and its samples do not match")
        return list(values)

    def _owners(self, counts: str) -> Integers:
        column = self._columns[counts].astype(np.int64)
        return np.repeat(np.arange(len(column)), column)

    def _json(self, name: str) -> Any:
        try:
            return json.loads(self._columns[name].tobytes())
        except (ValueError, RecursionError):
            raise _inconsistent(self._what, f"{name!r} is not JSON") from None


def check_table(table: RunTable, entry: ShardEntry, run_number: int, label: str) -> None:
    """Raise unless `table` is of the run that the manifest describes. `label` names the index."""
    runs, fields, totals = entry["runs"], entry["fields"], table.field_totals()
    samples = runs["samples"][run_number]
    try:
        need(table.sample_count == samples, f"it has {table.sample_count} samples, not {samples}")
        end = 0
        for offset, size in zip(table.block_offset, table.block_size, strict=True):
            need(offset >= end, "its blocks overlap")
            end = offset + size
        need(end <= runs["size"][run_number], "a block lies outside the run")
        if entry["container"] != "zstd":
            need(table.block_size == table.block_plain_size, "a plain block has two sizes")
        need(totals.keys() <= fields.keys(), "it has a field that is not listed")
        for field, summary in fields.items():
            (holders, values), stated = totals.get(field, (0, 0)), summary["values"][run_number]
            need(values == stated, f"{field!r} has {values:,} values, not {stated:,}")
            lacking = sum(runs["samples"]) - summary["samples"]
            need(
                samples - lacking <= holders <= summary["samples"],
                f"{holders:,} of its samples have {field!r}",
            )
        for kind in table.kinds:
            _check_kind(table, kind, fields[kind.field])
    except Inconsistent as fault:
        cause = f"run {run_number} does not match the manifest, since {fault}"
        raise _inconsistent(label, cause) from None


def _check_kind(table: RunTable, kind: ArrayKind, summary: FieldSummary) -> None:
    is_listed = kind.dtype in summary["dtypes"] and (kind.storage != "json" or summary["json"])
    if is_listed and (kind.ndim == 1 or not summary["flat"]):
        return
    arrays = table.arrays(kind.field)  # A kind does not count where another member hides it.
    shapes = arrays.shape[arrays.kind == table.kinds.index(kind)]
    need(is_listed or not len(shapes), f"{kind.field!r} has another type")
    need(not summary["flat"] or (shapes[:, :-1] == 1).all(), f"{kind.field!r} has another shape")


def _inconsistent(what: str, fault: object) -> DamagedError:
    return damaged(
        f"{what} is inconsistent: {fault}",
        f"Restore the data set from a copy, or remove {MANIFEST_NAME} and run `tokenstream index`.",
    )
