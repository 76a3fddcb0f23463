"""Buffers: a window's tokens in row order, with the boundaries of their documents."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenstream.catalog.runs import SKIPPABLE, FetchedRun
from tokenstream.catalog.skipping import SkipPolicy
from tokenstream.errors import DataError
from tokenstream.formats.index.table import Integers, RunTable
from tokenstream.plan.windows import PADDING, Pass, Pieces, Window
from tokenstream.runtime import memory
from tokenstream.tokens.compose import add_special_ids, stored_dtype, stored_moves
from tokenstream.tokens.copying import Copier, Role
from tokenstream.tokens.documents import find_documents
from tokenstream.tokens.prepacked import document_ends, stated_lengths
from tokenstream.tokens.source import TokenSource

# A segment's code is (run << 32 | sample) for a document; else PADDING or one of these.
STORED_PADDING = -2  # inside a prepacked row, whose ids stay as they are
DAMAGED = -3


class Provenance:
    """Where a buffer's segments came from. Batches keep it, so it holds no tokens."""

    def __init__(self, name: str | None, tables: Sequence[RunTable], codes: Integers) -> None:
        self.name, self._tables, self.codes = name, tables, codes.data

    def keys(self, first: int, last: int) -> list[str]:
        codes = self.codes[first:last].tolist()
        return [self._tables[code >> 32].keys[code & 0xFFFFFFFF] for code in codes if code >= 0]


class WindowBuffer(NamedTuple):
    tokens: NDArray[Any]
    mask: NDArray[np.uint8] | None
    extras: dict[str, NDArray[Any]]
    # Segments: the pieces of documents and of padding, cut wherever a row begins.
    lengths: memoryview
    first_segment: memoryview  # of each row or part of one, and then the number of segments
    lead: int  # tokens of its first row that lie on the buffer before
    origin: Provenance
    has_padding: bool


def blank_buffer(source: TokenSource, window: Window, code: int = PADDING) -> WindowBuffer:
    size = window.stop - window.start
    tokens, extras = np.zeros((size, *source.token_shape), np.uint8), _blank_extras(source, size)
    starts, codes = np.array([0]), np.array([code])
    return _finish(source, window, tokens, None, extras, starts, codes, None, [])


def fill_buffer(
    source: TokenSource, plan: Pass, window: Window, runs: Sequence[FetchedRun], policy: SkipPolicy
) -> WindowBuffer:
    spec, size = source.spec, window.stop - window.start
    documents = [find_documents(run.table, spec, run.label) for run in runs]
    pieces = plan.arrange(window, [found.length for found in documents])
    if pieces.length.sum() != size:
        raise DataError(
            f"The index of {runs[0].label} disagrees with the plan. Run `tokenstream cache clear`."
        )
    starts = np.cumsum(pieces.length) - pieces.length
    tokens = memory.zeros((size, *source.token_shape), stored_dtype(spec, runs, documents))
    mask = memory.zeros(tokens.shape, np.uint8) if spec.mask_field else None
    extras = _blank_extras(source, size)
    fields: list[tuple[NDArray[Any], str, Role]] = [(tokens, spec.field, "tokens")]
    if mask is not None and spec.mask_field:
        mask.fill(1)
        fields.append((mask, spec.mask_field, "mask"))
    fields += [(out, name, "extra") for name, out in extras.items()]

    codes, stored = np.full(len(starts), PADDING), np.zeros_like(starts)
    row_lengths: dict[int, Integers] = {}
    by_document, first = np.argsort(pieces.document), 0
    in_order = pieces.document[by_document]
    for number, (run, found) in enumerate(zip(runs, documents, strict=True)):
        low, high = np.searchsorted(in_order, [first, first + len(found.length)])
        own, document = by_document[low:high], in_order[low:high] - first
        first += len(found.length)
        sample = found.arrays.sample[document]
        codes[own], stored[own] = number << 32 | sample, found.stored[document]
        moves = stored_moves(document, Pieces(*(c[own] for c in pieces)), starts[own], found, spec)
        copiers = [Copier(*field, run, found, moves, spec) for field in fields]
        blocks = run.table.sample_block[sample]
        for block in np.flatnonzero(np.bincount(blocks)).tolist():
            try:
                data = run.block(block)
                for copier in copiers:
                    copier.copy(block, data)
                if spec.packing == "prepacked":
                    stated = stated_lengths(run, block, data, spec.seq_len)
                    row_lengths |= {number << 32 | sample: n for sample, n in stated.items()}
            except SKIPPABLE as error:
                policy.handle(error, (run.label, window.parts[number].run, block))
                codes[own[blocks == block]] = DAMAGED

    tokens = add_special_ids(spec, tokens, mask, pieces, starts, stored, codes >= 0)
    if spec.packing == "prepacked":
        starts, codes = _recover_documents(source, tokens, starts, codes, row_lengths)
    tables = [run.table for run in runs]
    return _finish(source, window, tokens, mask, extras, starts, codes, source.name, tables)


def _recover_documents(
    source: TokenSource,
    tokens: NDArray[Any],
    starts: Integers,
    codes: Integers,
    row_lengths: dict[int, Integers],
) -> tuple[Integers, Integers]:
    """Cut prepacked rows by their stated lengths, or else after each EOS."""
    seq_len, eos_id = source.spec.seq_len, source.spec.boundary_id
    new_starts, new_codes = [], []
    for start, code in zip(starts.tolist(), codes.tolist(), strict=True):
        row = tokens[start : start + seq_len]
        ends = document_ends(row, row_lengths.get(code), eos_id) if code >= 0 else [seq_len]
        cuts = [cut for cut in (0, *ends) if cut < seq_len]
        new_starts += [start + cut for cut in cuts]
        new_codes += [code] * len(ends) + [STORED_PADDING] * (len(cuts) - len(ends))
    return np.array(new_starts, np.int64), np.array(new_codes, np.int64)


def _blank_extras(source: TokenSource, size: int) -> dict[str, NDArray[Any]]:
    return {
        name: memory.zeros((size, *shape), dtype) for name, (dtype, shape) in source.extras.items()
    }


def _finish(
    source: TokenSource,
    window: Window,
    tokens: NDArray[Any],
    mask: NDArray[np.uint8] | None,
    extras: dict[str, NDArray[Any]],
    starts: Integers,
    codes: Integers,
    name: str | None,
    tables: Sequence[RunTable],
) -> WindowBuffer:
    seq_len = source.spec.seq_len
    lead = window.start % seq_len
    rows = row_starts = np.maximum(0, np.arange(-lead, len(tokens), seq_len))
    after = np.searchsorted(starts, rows, "right")
    inside = starts[after - 1] != rows
    rows, after = rows[inside], after[inside]
    cuts, codes = np.insert(starts, after, rows), np.insert(codes, after, codes[after - 1])
    lengths = np.diff(cuts, append=len(tokens))
    origin = Provenance(name, tables, codes)
    first = np.append(np.searchsorted(cuts, row_starts), len(cuts))
    return WindowBuffer(
        tokens, mask, extras, lengths.data, first.data, lead, origin, bool(codes.min() < 0)
    )
