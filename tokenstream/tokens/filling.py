"""Filling a window's buffer: each document goes straight from its block to its shuffled place."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenstream import kernels
from tokenstream.catalog.containers import FetchedRun
from tokenstream.catalog.skipping import SKIPPABLE, SkipPolicy
from tokenstream.errors import DamagedError, DataError
from tokenstream.formats.index.table import Integers
from tokenstream.kernels.twins.batch import STORED_PADDING
from tokenstream.plan.dealing import Visit
from tokenstream.plan.windows import Part, Pieces, padded
from tokenstream.runtime.memory import Pool
from tokenstream.tokens.buffer import (
    DAMAGED,
    EXCLUDED,
    DocumentKeys,
    Provenance,
    WindowBuffer,
    blank_buffer,
)
from tokenstream.tokens.copying import Copier
from tokenstream.tokens.indexes import IndexedRun
from tokenstream.tokens.prepacked import document_ends, stated_lengths
from tokenstream.tokens.source import TokenSource

_ID_DTYPES = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.int64}  # by width


class OpenRun(NamedTuple):
    fetched: FetchedRun
    indexed: IndexedRun
    blocks: range  # those that the window may need


def fill_buffer(
    source: TokenSource,
    visit: Visit,
    runs: Sequence[OpenRun | None],
    policy: SkipPolicy,
    pool: Pool,
) -> WindowBuffer:
    """`runs` has None for each one that is lost."""
    window, size = visit.window, visit.window.stop - visit.window.start
    lengths = [
        run.indexed.lengths if run else _stand_in(source, part)
        for run, part in zip(runs, window.parts, strict=True)
    ]
    pieces = visit.plan.arrange(window, lengths) if any(runs) else None
    planned = 0 if pieces is None else int(pieces.length.sum())
    if all(runs) and planned != size:
        label = source.catalog.run(window.parts[0].run).label
        raise DataError(
            f"The index of {label} disagrees with the plan. Run `tokenstream cache clear`, and "
            "empty the folder that TOKENSTREAM_SHARED_CACHE names, if it is set."
        )
    if pieces is None or planned > size:
        _count_as_lost(source, window.parts, runs, policy)
        return blank_buffer(source, size, source.name, DAMAGED)
    if planned < size:
        pieces = padded(pieces, size, DAMAGED)  # The rows that a lost run would have filled.
    return _Filler(source, runs, size, policy, pool).fill(pieces, list(map(len, lengths)))


class _Filler:
    def __init__(
        self,
        source: TokenSource,
        runs: Sequence[OpenRun | None],
        size: int,
        policy: SkipPolicy,
        pool: Pool,
    ) -> None:
        self._source = source
        self._runs = runs
        self._policy = policy
        self._row_lengths: dict[int, Integers] = {}  # by code: what a prepacked row states
        self._truncated: list[Integers] = []  # the places of documents that were cut short
        self._excluded_rests: list[int] = []  # pieces of documents that began in another range
        self._whole = self._with_bos = self._with_eos = 0  # documents, as they are stored

        shape = (size, *source.token_shape)
        width = max(run.indexed.ids.width for run in runs if run)
        self._tokens = pool.empty(shape, _ID_DTYPES[width])
        self._mask = None
        self._extras = {}
        self._beside: list[NDArray[Any]] = []  # in the order of a run's copiers
        if source.spec.mask_field:
            self._mask = pool.empty(shape, np.uint8)
            self._mask.fill(1)
            self._beside.append(self._mask)
        for name, (dtype, each) in source.extras.items():
            self._extras[name] = pool.empty((size, *each), dtype)
            self._extras[name].reshape(-1).view(np.uint8).fill(0)
            self._beside.append(self._extras[name])

    def fill(self, pieces: Pieces, document_counts: Sequence[int]) -> WindowBuffer:
        firsts = list(accumulate(document_counts, initial=0))
        block_firsts = []
        for run, first in zip(self._runs, firsts, strict=False):
            own = run.indexed.first_documents[run.blocks.start : run.blocks.stop] if run else [0]
            block_firsts += [first + document for document in own]
        edges, moves, bounds = kernels.gather.group_by_block(
            *pieces, np.array([*block_firsts, firsts[-1]], np.int64)
        )
        codes, keys, bounds_by_block = pieces.document, [], pairwise(bounds.tolist())
        for run, first in zip(self._runs, firsts, strict=False):
            if run is None:
                codes[moves[slice(*next(bounds_by_block)), 0]] = DAMAGED
                continue
            for block, (low, high) in zip(run.blocks, bounds_by_block, strict=False):
                if low < high:
                    self._copy_or_skip(run, block, moves[low:high], first, codes)
            keys.append(_document_keys(run, first))

        for name, holders in (("bos_id", self._with_bos), ("eos_id", self._with_eos)):
            if 2 * holders > self._whole:
                self._source.warn_of_repeated(name)
        marks = self._marks(pieces, edges, codes)
        if self._source.spec.packing == "prepacked":
            edges, codes = self._documents_in_rows(edges, codes)
        return WindowBuffer(
            tokens=self._tokens,
            mask=self._mask,
            extras=self._extras,
            edges=edges,
            codes=codes,
            provenance=Provenance(self._source.name, edges, codes, keys),
            marks=marks,
        )

    def _copy_or_skip(
        self, run: OpenRun, block: int, moves: Integers, first: int, codes: Integers
    ) -> None:
        """`first` is the code of the run's first document."""
        if self._source.excluded_keys:
            excluded = run.indexed.excluded[moves[:, 1] - first]
            codes[moves[excluded, 0]] = EXCLUDED
            self._excluded_rests += [
                piece
                for piece, code in moves[excluded, :2].tolist()
                if run.indexed.tokens_before(code - first)
            ]
            moves = moves[~excluded]
        try:
            if len(moves):
                self._copy_block(run, block, moves, first)
        except SKIPPABLE as error:
            self._policy.handle(error, (run.fetched.label, run.fetched.table.block_checksum[block]))
            codes[moves[:, 0]] = DAMAGED
            for extra in self._extras.values():  # Some of its values may have been copied.
                for length, target in moves[:, 3:].tolist():
                    extra[target : target + length].reshape(-1).view(np.uint8).fill(0)

    def _copy_block(self, run: OpenRun, block: int, moves: Integers, first: int) -> None:
        (fetched, indexed, _), spec = run, self._source.spec
        is_prepacked = spec.packing == "prepacked"
        wanted = None if is_prepacked else partial(_wanted_ranges, run, moves, first)
        data = fetched.block(block, wanted)
        for bad, whole, with_bos, with_eos in indexed.ids.copy(
            self._tokens, fetched, data, moves, first
        ):
            if bad >= 0:
                raise _bad_id(fetched, spec.field, indexed.key_of(bad - first))
            self._whole += whole
            self._with_bos += with_bos
            self._with_eos += with_eos
        for copier, out in zip(indexed.beside, self._beside, strict=True):
            copier.copy(out, fetched, data, moves, first)
        if is_prepacked:
            stated = stated_lengths(fetched, block, data, spec.seq_len)
            for code in moves[:, 1].tolist():
                if (sample := indexed.samples.item(code - first)) in stated:
                    self._row_lengths[code] = stated[sample]
        if spec.overlong == "truncate" and self._mask is not None:
            is_cut = (
                indexed.ids.stored_sizes[moves[:, 1] - first] > spec.seq_len - spec.added_tokens
            )
            self._truncated.append(moves[is_cut & (moves[:, 3] == spec.seq_len), 4])

    def _marks(self, pieces: Pieces, edges: Integers, codes: Integers) -> dict[str, Integers]:
        marks, seq_len = {}, self._source.spec.seq_len
        if self._source.excluded_keys:
            begins = (pieces.start == 0) & (codes == EXCLUDED)
            begins[self._excluded_rests] = False
            marks["excluded_documents"] = edges[:-1][begins]
        if self._truncated and self._mask is not None:
            cut = np.sort(np.concatenate(self._truncated))
            untaught = [at for at in cut if not self._mask[at + 1 : at + seq_len].any()]
            marks["truncated_without_targets"] = np.array(untaught, np.int64)
        return {name: places for name, places in marks.items() if len(places)}

    def _documents_in_rows(self, edges: Integers, codes: Integers) -> tuple[Integers, Integers]:
        """Cut prepacked rows by their stated lengths, or else after each EOS."""
        seq_len, eos_id = self._source.spec.seq_len, self._source.spec.boundary_id
        new_edges, new_codes = [], []
        for start, code in zip(edges.tolist(), codes.tolist(), strict=False):
            row = self._tokens[start : start + seq_len]
            ends = (
                document_ends(row, self._row_lengths.get(code), eos_id) if code >= 0 else [seq_len]
            )
            cuts = [cut for cut in (0, *ends) if cut < seq_len]
            new_edges += [start + cut for cut in cuts]
            new_codes += [code] * len(ends) + [STORED_PADDING] * (len(cuts) - len(ends))
        return np.array([*new_edges, edges[-1]], np.int64), np.array(new_codes, np.int64)


def _document_keys(run: OpenRun, first: int) -> DocumentKeys:
    _, indexed, blocks = run
    low, high = indexed.first_documents[blocks.start], indexed.first_documents[blocks.stop]
    samples = indexed.samples[low:high].copy()
    keys = indexed.keys.between(*(samples.item(0), samples.item(-1) + 1) if high > low else (0, 0))
    return DocumentKeys(first + low, samples, keys)


def _wanted_ranges(run: OpenRun, moves: Integers, first: int) -> list[tuple[int, int]] | None:
    wanted: list[tuple[int, int]] = []
    copiers: list[Copier[Any]] = [run.indexed.ids, *run.indexed.beside]
    for copier in copiers:
        if (ranges := copier.ranges(run.fetched, moves, first)) is None:
            return None
        wanted += ranges
    return wanted


def _bad_id(run: FetchedRun, field: str, key: str) -> DataError:
    return DataError(
        f"{run.label}: {field!r} of the sample {key!r} holds a value that is no "
        "token id: one below 0, or one of 2**63 or more with its offset. If this array is labels, "
        "choose the ids with Source(..., field=...); else leave the sample out with exclude=."
    )


def _stand_in(source: TokenSource, part: Part) -> Integers:
    """Lengths for a run whose table is lost, with which the other runs can still be placed."""
    tokens, seq_len = int(source.runs.tokens[part.run]), source.spec.seq_len
    if source.spec.packing == "best_fit":
        return np.zeros(part.stop, np.int64)
    if source.spec.packing == "prepacked":
        return np.full(tokens // seq_len, seq_len)
    return np.array([tokens])


def _count_as_lost(
    source: TokenSource, parts: Sequence[Part], runs: Sequence[OpenRun | None], policy: SkipPolicy
) -> None:
    """Best fit can need more rows for fewer documents. Then the healthy runs are lost too."""
    for part, opened in zip(parts, runs, strict=True):
        if opened:
            run = source.catalog.run(part.run)
            error = DamagedError(f"A run of {run.label} cannot be placed beside a lost one.")
            policy.handle(error, (run.label, run.number), run.estimated_blocks)
