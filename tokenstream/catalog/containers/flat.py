"""Pretokenized files whose values lie in them as they are: flat arrays, and Arrow."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenstream.catalog.catalog import Run
from tokenstream.catalog.containers.base import Container, FetchedRun, Wanted, mismatch, table_label
from tokenstream.catalog.listing import Shard
from tokenstream.catalog.pretokenized.layout import SUMMED_BYTES, PretokenizedFile
from tokenstream.catalog.skipping import SKIPPABLE
from tokenstream.formats import limits
from tokenstream.formats.index.manifest import checksum, digest
from tokenstream.formats.index.table import HUGE_BLOCK, RunTable, inconsistent
from tokenstream.formats.tokens.columns import Values, loss_mask
from tokenstream.formats.tokens.table import DocumentTable, Placement, decode_placement
from tokenstream.runtime.memory import Pool
from tokenstream.runtime.sharing import SharedValues
from tokenstream.storage import Storage, urls

_SUMS_IN_A_PAGE = 1024
_PAGES_KEPT = 4096

# A block's values, or what went wrong when they were read.
Blocks = dict[int, Values | Exception]


def pretokenized(shard: Shard) -> PretokenizedFile:
    assert shard.pretokenized
    return shard.pretokenized


def check_totals(run: Run, placement: Placement) -> None:
    entry, ids = run.shard.entry, pretokenized(run.shard).columns[0]
    stated = entry["runs"]["samples"][run.number], entry["fields"][ids.name]["values"][run.number]
    if stated != (len(placement.lengths), np.maximum(placement.lengths, 0).sum()):
        raise inconsistent(table_label(run.shard), f"run {run.number} does not match the manifest")


class Flat(Container):
    """Each block is one request for each column, checked if the file is indexed."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self._pool = Pool()
        self._sums = SharedValues[NDArray[np.uint64]](_PAGES_KEPT)

    def parse_table(self, run: Run, data: bytes | memoryview) -> RunTable:
        file, label = pretokenized(run.shard), table_label(run.shard)
        if checksum(data) != run.checksum:
            raise inconsistent(label, f"run {run.number} fails its checksum")
        placement = decode_placement(data, len(file.columns), label)
        if file.keys_are_offsets:
            origins = [file.token_at(at[0]) for at in placement.block_at]
            numbers = np.repeat(origins, placement.block_samples) + placement.starts
            placement = placement._replace(numbers=numbers)
        placement = _across_files(run, placement)
        check_totals(run, placement)
        return DocumentTable(placement, file.kinds, file.key_prefix)

    def fetch(self, run: Run, table: Callable[[], RunTable], *, salvage: bool) -> FetchedRun:
        blocks = range(len((found := table()).block_size))
        return self.fetch_part(run, found, blocks, blocks, salvage=salvage)

    def fetch_part(
        self, run: Run, table: RunTable, blocks: range, around: range, *, salvage: bool
    ) -> FetchedRun:
        assert isinstance(table, DocumentTable)
        read = partial(self.read_block, run, table.placement)
        small = [block for block in blocks if table.block_size[block] <= HUGE_BLOCK]
        return FlatRun(run.shard, table, self.each_block(read, small, salvage), read)

    @staticmethod
    def each_block(read: Callable[[int], Values], blocks: Sequence[int], salvage: bool) -> Blocks:
        found: Blocks = {}
        for block in blocks:
            try:
                found[block] = read(block)
            except SKIPPABLE as error:
                if not salvage:
                    raise
                found[block] = error
        return found

    def read_block(
        self, run: Run, placement: Placement, block: int, start: int = 0, stop: int | None = None
    ) -> Values:
        """Each column from one token of the block to another."""
        size, shard = placement.block_tokens[block], run.shard
        stop = size if stop is None else stop
        if not shard.rest:
            return self.read_values(shard, placement.block_at[block], start, stop)
        at = placement.block_at[block]
        own = pretokenized(shard).tokens - pretokenized(shard).token_at(at[0])
        stretches = [(shard, at, own)]
        stretches += [(s, pretokenized(s).offsets_of(0), s.entry["head"]) for s in shard.rest]
        parts = []
        for each, offsets, length in stretches:
            low, high = min(max(start, 0), length), min(max(stop, 0), length)
            parts.append(self.read_values(each, offsets, low, high))
            start, stop = start - length, stop - length
        return [np.concatenate(column) for column in zip(*parts, strict=True)]

    def read_values(self, shard: Shard, offsets: Sequence[int], start: int, stop: int) -> Values:
        """`start` and `stop` count tokens from each column's offset."""
        file, values = pretokenized(shard), []
        for column, dtype, offset in zip(file.columns, file.dtypes, offsets, strict=False):
            span = offset + start * dtype.itemsize, offset + stop * dtype.itemsize
            values.append(np.frombuffer(self.read_range(shard, column.file, *span), dtype))
        return values

    def read_range(self, shard: Shard, number: int, start: int, stop: int) -> bytes | memoryview:
        """Bytes of one of a pretokenized file's files."""
        if start == stop:
            return b""
        file = pretokenized(shard).files[number]
        if not 0 <= start < stop <= file.size:
            raise inconsistent(table_label(shard), f"a block lies outside {urls.name(file.url)}")
        low, high, check = start, stop, None
        if "sums_at" in shard.entry:
            low = start // SUMMED_BYTES * SUMMED_BYTES
            high = min(-(-stop // SUMMED_BYTES) * SUMMED_BYTES, file.size)
            check = partial(self._check, shard, number, low)
        content = ""
        if not urls.is_local(file.url):
            content = digest([urls.redact(file.url), *file[1:], shard.entry["index"]])
        view = self._storage.read_view(
            file.url,
            low,
            high,
            check=check or len,
            cache_key=f"tokens-{content}-{low}-{high}",
            object_size=file.size,
            pool=self._pool,
        )
        return view[start - low : stop - low]

    def _check(self, shard: Shard, number: int, start: int, data: bytes | memoryview) -> None:
        file, view = pretokenized(shard), memoryview(data)
        first = file.sums_before(number) + start // SUMMED_BYTES
        ats = range(0, len(view), SUMMED_BYTES)
        found = [xxhash.xxh3_64_intdigest(view[at : at + SUMMED_BYTES]) for at in ats]
        pages = range(first // _SUMS_IN_A_PAGE, (first + len(found) - 1) // _SUMS_IN_A_PAGE + 1)
        sums = np.concatenate([self._page(shard, page) for page in pages])
        stated = sums[first % _SUMS_IN_A_PAGE :][: len(found)].tolist()
        for at, own, right in zip(ats, found, stated, strict=True):
            if own != right:
                end = start + min(at + SUMMED_BYTES, len(view))
                raise mismatch(urls.redact(file.files[number].url), start + at, end)

    def _page(self, shard: Shard, page: int) -> NDArray[np.uint64]:
        def read() -> NDArray[np.uint64]:
            file, first = pretokenized(shard), page * _SUMS_IN_A_PAGE
            count = min(_SUMS_IN_A_PAGE, file.sums_before(len(file.files)) - first)
            start = shard.entry["sums_at"] + 8 * first
            if isinstance(index := shard.index_file, bytes):
                return np.frombuffer(index, "<u8", count, start)
            return np.frombuffer(self._storage.read_range(index, start, start + 8 * count), "<u8")

        return self._sums.get((shard.entry["index"], page), read)


class FlatRun(FetchedRun):
    table: DocumentTable

    def __init__(
        self,
        shard: Shard,
        table: DocumentTable,
        blocks: Blocks,
        read: Callable[..., Values],
        *,
        are_combined: bool = False,
    ) -> None:
        """`read` gives a block that `blocks` lacks, or its tokens from a start to a stop.

        With `are_combined`, the file's masks and labels have become one mask already.
        """
        super().__init__(shard, table)
        self._blocks = blocks
        self._read = read
        self._are_combined = are_combined

    def block(self, number: int, wanted: Wanted | None = None) -> memoryview:
        if isinstance(values := self._blocks.get(number), Exception):
            raise values
        if values is None and self.table.block_size[number] > HUGE_BLOCK:
            return self._huge(number, wanted)
        ids, *mask = self._with_mask(number, values or self._read(number))
        return np.concatenate([ids, *mask]).data if mask else ids.data

    def _huge(self, number: int, wanted: Wanted | None) -> memoryview:
        size, tokens = self.table.block_size[number], self.table.placement.block_tokens[number]
        limits.BLOCK.check(size, f"A document of {self.label}")
        item_size = self.table.kinds[0].numpy_dtype.itemsize
        ids_end, block = tokens * item_size, np.empty(size, np.uint8)  # Untouched pages are free.
        for low, high in (wanted() if wanted else None) or [(0, ids_end)]:
            if low < ids_end:
                start, stop = low // item_size, high // item_size
                ids, *masks = self._with_mask(number, self._read(number, start, stop), start)
                block[low:high] = ids
                for mask in masks:
                    block[ids_end + start : ids_end + stop] = mask
        return block.data

    def _with_mask(self, block: int, values: Values, start: int = 0) -> list[NDArray[Any]]:
        """The bytes of the ids, and of their mask."""

        def place(position: int) -> str:
            return f"{self.label}, sample {self.table.key_at(block, start + position)!r}"

        if len(values) > 1 and not self._are_combined:
            values = [values[0], loss_mask(pretokenized(self._shard).columns, values, place)]
        return [array.view(np.uint8) for array in values]


def _across_files(run: Run, placement: Placement) -> Placement:
    """Without a document that an earlier file begins, and with the rest of the last one."""
    shard = run.shard
    if shard.rest and run.number == len(shard.entry["runs"]["size"]) - 1:
        more = sum(later.entry["head"] for later in shard.rest)
        placement.lengths[-1] += more
        placement.block_tokens[-1] += more
    if shard.skips_head and not run.number:
        placement.block_samples[0] -= 1
        starts, lengths, numbers, *_ = placement
        return placement._replace(starts=starts[1:], lengths=lengths[1:], numbers=numbers[1:])
    return placement
