"""Filling a window's buffer: each document goes straight from its block to its shuffled place."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenstream.catalog.runs import SKIPPABLE, FetchedRun
from tokenstream.catalog.skipping import SkipPolicy
from tokenstream.errors import DamagedError, DataError
from tokenstream.formats.index.table import Integers, RunTable
from tokenstream.plan.dealing import Visit
from tokenstream.plan.windows import PADDING, Part, Pieces, padded
from tokenstream.runtime import memory
from tokenstream.tokens.buffer import (
    DAMAGED,
    EXCLUDED,
    STORED_PADDING,
    Contents,
    KeyOf,
    WindowBuffer,
    blank_contents,
    blank_extras,
    cut_into_rows,
)
from tokenstream.tokens.compose import (
    add_special_ids,
    repeated_special_ids,
    stored_dtype,
    stored_moves,
)
from tokenstream.tokens.copying import Copier, Role, bad_id, wanted_ranges
from tokenstream.tokens.indexes import IndexedRun
from tokenstream.tokens.prepacked import document_ends, stated_lengths
from tokenstream.tokens.source import TokenSource


class OpenRun(NamedTuple):
    fetched: FetchedRun
    indexed: IndexedRun


def fill_buffer(
    source: TokenSource,
    visit: Visit,
    runs: Sequence[OpenRun | None],
    seq_len: int,
    policy: SkipPolicy,
) -> WindowBuffer:
    """`runs` has None for each one that is lost. `seq_len` is that of the rows to deliver."""
    window, size = visit.window, visit.window.stop - visit.window.start
    lengths = [
        run.indexed.documents.length if run else _stand_in(source, part)
        for run, part in zip(runs, window.parts, strict=True)
    ]
    pieces = visit.plan.arrange(window, lengths) if any(runs) else None
    if pieces is not None and all(runs) and pieces.length.sum() != size:
        label = source.catalog.run(window.parts[0].run).label
        raise DataError(
            f"The index of {label} disagrees with the plan. Run `tokenstream cache clear`."
        )
    if pieces is None or pieces.length.sum() > size:
        _count_as_lost(source, window.parts, runs, policy)
        contents = blank_contents(source, size, DAMAGED)
    else:
        filler = _Filler(source, runs, padded(pieces, size), policy)
        if pieces.length.sum() < size:
            filler.codes[-1] = DAMAGED  # The rows that a lost run would have filled.
        contents = filler.fill([len(run_lengths) for run_lengths in lengths])
    return cut_into_rows(contents, source.name, visit.origin % seq_len, seq_len)


def pieces_by_run(pieces: Pieces, counts: Sequence[int]) -> Iterator[tuple[Integers, Integers]]:
    """For runs with `counts` documents: which pieces are each one's, and of which documents."""
    by_document = np.argsort(pieces.document)
    in_order, first = pieces.document[by_document], 0
    for count in counts:
        low, high = np.searchsorted(in_order, [first, first + count])
        yield by_document[low:high], in_order[low:high] - first
        first += count


class _Filler:
    def __init__(
        self,
        source: TokenSource,
        runs: Sequence[OpenRun | None],
        pieces: Pieces,
        policy: SkipPolicy,
    ) -> None:
        self._source = source
        self._runs = runs
        self._pieces = pieces
        self._policy = policy
        self._starts = np.cumsum(pieces.length) - pieces.length
        self.codes = np.full(len(self._starts), PADDING)
        self._stored = np.zeros_like(self._starts)  # by piece: its document's stored tokens
        self._row_lengths: dict[int, Integers] = {}  # by code: what a prepacked row states

        spec, size = source.spec, int(pieces.length.sum())
        dtype = stored_dtype(spec, [(r.indexed.table, r.indexed.documents) for r in runs if r])
        zeros = partial(memory.zeros, (size, *source.token_shape), releasable=source.is_wide)
        self._zeros = zeros
        self._tokens = zeros(dtype)
        self._extras = blank_extras(source, size)
        self._mask = None
        self._fields: list[tuple[NDArray[Any], str, Role]] = [(self._tokens, spec.field, "tokens")]
        if spec.mask_field:
            self._mask = zeros(np.uint8)
            self._mask.fill(1)
            self._fields.append((self._mask, spec.mask_field, "mask"))
        self._fields += [(out, name, "extra") for name, out in self._extras.items()]

    def fill(self, document_counts: Sequence[int]) -> Contents:
        spec, keys = self._source.spec, list[KeyOf]()
        for number, (own, document) in enumerate(pieces_by_run(self._pieces, document_counts)):
            if (run := self._runs[number]) is None:
                self.codes[own] = DAMAGED
                keys.append(str)
                continue
            sample = run.indexed.documents.arrays.sample[document]
            keys.append(_key_lookup(run.indexed.table, sample, compact=self._source.is_wide))
            self.codes[own] = number << 32 | sample
            if self._source.excluded_keys:
                excluded = run.indexed.excluded[sample]
                self.codes[own[excluded]] = EXCLUDED
                own, document = own[~excluded], document[~excluded]
            self._copy(number, run, own, document)

        self._check_ids(self._tokens)
        layout = (self._pieces, self._starts, self._stored, self.codes >= 0)
        for name in repeated_special_ids(spec, self._tokens, *layout):
            self._source.warn_of_repeated(name)
        tokens = add_special_ids(spec, self._tokens, self._mask, *layout, zeros=self._zeros)
        if spec.token_offset:
            self._check_ids(tokens)
        starts, codes = self._starts, self.codes
        if spec.packing == "prepacked":
            starts, codes = self._documents_in_rows(tokens)
        return Contents(
            tokens=tokens,
            mask=self._mask,
            extras=self._extras,
            starts=starts,
            codes=codes,
            keys=keys,
            marks=self._marks(),
        )

    def _copy(self, number: int, run: OpenRun, own: Integers, document: Integers) -> None:
        spec, fetched, found = self._source.spec, run.fetched, run.indexed.documents
        self._stored[own] = found.stored[document]
        pieces = Pieces(*(column[own] for column in self._pieces))
        moves = stored_moves(document, pieces, self._starts[own], found, spec)
        copiers = [Copier(*field, fetched, found, moves, spec) for field in self._fields]
        blocks = fetched.table.sample_block[found.arrays.sample[document]]
        is_prepacked = spec.packing == "prepacked"
        for block in np.flatnonzero(np.bincount(blocks)).tolist():
            try:
                wanted = None if is_prepacked else partial(wanted_ranges, copiers, block)
                data = fetched.block(block, wanted)
                for copier in copiers:
                    copier.copy(block, data)
                if is_prepacked:
                    stated = stated_lengths(fetched, block, data, spec.seq_len)
                    self._row_lengths |= {number << 32 | sample: n for sample, n in stated.items()}
            except SKIPPABLE as error:
                self._policy.handle(error, (fetched.label, fetched.table.block_checksum[block]))
                self.codes[own[blocks == block]] = DAMAGED

    def _check_ids(self, tokens: NDArray[Any]) -> None:
        """Ids of 2**63 or more have wrapped, so they are negative too."""
        if tokens.dtype.kind != "i" or tokens.min() >= 0:
            return
        places = np.flatnonzero((tokens < 0).reshape(len(tokens), -1).any(axis=1))
        codes = self.codes[np.searchsorted(self._starts, places, "right") - 1]
        for code in codes[codes >= 0][:1].tolist():
            if run := self._runs[code >> 32]:
                raise bad_id(run.fetched, self._source.spec.field, code & 0xFFFFFFFF)

    def _marks(self) -> dict[str, Integers]:
        spec, pieces = self._source.spec, self._pieces
        begins = pieces.start == 0
        marks = {}
        if self._source.excluded_keys:
            marks["excluded_documents"] = self._starts[begins & (self.codes == EXCLUDED)]
        if spec.overlong == "truncate" and self._mask is not None:
            is_cut = self._stored + spec.added_tokens > spec.seq_len
            cut = self._starts[is_cut & (pieces.length == spec.seq_len) & (self.codes >= 0)]
            untaught = [at for at in cut if not self._mask[at + 1 : at + spec.seq_len].any()]
            marks["truncated_without_targets"] = np.array(untaught, np.int64)
        return {name: places for name, places in marks.items() if len(places)}

    def _documents_in_rows(self, tokens: NDArray[Any]) -> tuple[Integers, Integers]:
        """Cut prepacked rows by their stated lengths, or else after each EOS."""
        seq_len, eos_id = self._source.spec.seq_len, self._source.spec.boundary_id
        starts, codes = [], []
        for start, code in zip(self._starts.tolist(), self.codes.tolist(), strict=True):
            row = tokens[start : start + seq_len]
            ends = (
                document_ends(row, self._row_lengths.get(code), eos_id) if code >= 0 else [seq_len]
            )
            cuts = [cut for cut in (0, *ends) if cut < seq_len]
            starts += [start + cut for cut in cuts]
            codes += [code] * len(ends) + [STORED_PADDING] * (len(cuts) - len(ends))
        return np.array(starts, np.int64), np.array(codes, np.int64)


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


def _key_lookup(table: RunTable, samples: Integers, *, compact: bool) -> KeyOf:
    """`compact` lets go of the table, which is large beside a small window."""
    if not compact or not len(samples):
        return lambda sample: table.keys[sample]
    keys = table.keys_between(samples[0], samples[-1] + 1)
    text, first = "".join(keys), int(samples[0])
    edges = np.cumsum([0, *map(len, keys)], dtype=np.int32)
    return lambda sample: text[edges[sample - first] : edges[sample - first + 1]]
