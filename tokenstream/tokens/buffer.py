"""Tapes: a window's tokens in row order, with the boundaries of their documents."""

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
from tokenstream.tokens.copying import Copier, Moves, Role, load_member_field
from tokenstream.tokens.documents import Documents, find_documents
from tokenstream.tokens.source import TokenSource

# A segment's code is (run << 32 | sample) for a document; else PADDING or one of these.
STORED_PADDING = -2  # inside a prepacked row, whose ids stay as they are
DAMAGED = -3


class Origin:
    """Where a tape's segments came from. Batches keep it, so it holds no tokens."""

    def __init__(self, name: str | None, tables: Sequence[RunTable], codes: Integers) -> None:
        self.name, self._tables, self.codes = name, tables, codes.data

    def keys(self, first: int, last: int) -> list[str]:
        codes = self.codes[first:last].tolist()
        return [self._tables[code >> 32].keys[code & 0xFFFFFFFF] for code in codes if code >= 0]


class Tape(NamedTuple):
    tokens: NDArray[Any]
    mask: NDArray[np.uint8] | None
    extras: dict[str, NDArray[Any]]
    # Segments: the pieces of documents and of padding, cut wherever a row begins.
    lengths: memoryview
    first_segment: memoryview  # of each row or part of one, and then the number of segments
    lead: int  # tokens of its first row that lie on the tape before
    origin: Origin
    has_padding: bool


def blank_tape(source: TokenSource, window: Window, code: int = PADDING) -> Tape:
    size = window.stop - window.start
    tokens, extras = np.zeros((size, *source.token_shape), np.uint8), _blank_extras(source, size)
    starts, codes = np.array([0]), np.array([code])
    return _finish(source, window, tokens, None, extras, starts, codes, None, [])


def fill_tape(
    source: TokenSource, plan: Pass, window: Window, runs: Sequence[FetchedRun], policy: SkipPolicy
) -> Tape:
    reading, size = source.reading, window.stop - window.start
    documents = [find_documents(run.table, reading, run.where) for run in runs]
    pieces = plan.arrange(window, [found.length for found in documents])
    if pieces.length.sum() != size:
        raise DataError(
            f"The index of {runs[0].where} disagrees with the plan. Run `tokenstream cache clear`."
        )
    starts = np.cumsum(pieces.length) - pieces.length
    tokens = memory.zeros((size, *source.token_shape), _stored_dtype(source, runs, documents))
    mask = memory.zeros(tokens.shape, np.uint8) if reading.mask_field else None
    extras = _blank_extras(source, size)
    fields: list[tuple[NDArray[Any], str, Role]] = [(tokens, reading.field, "tokens")]
    if mask is not None and reading.mask_field:
        mask.fill(1)
        fields.append((mask, reading.mask_field, "mask"))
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
        moves = _moves(document, Pieces(*(c[own] for c in pieces)), starts[own], found, source)
        copiers = [Copier(*field, run, found, moves, reading) for field in fields]
        blocks = run.table.sample_block[sample]
        for block in np.flatnonzero(np.bincount(blocks)).tolist():
            try:
                data = run.block(block)
                for copier in copiers:
                    copier.copy(block, data)
                if reading.packing == "prepacked":
                    row_lengths |= _stored_lengths(run, number, block, data, reading.seq_len)
            except SKIPPABLE as error:
                policy.handle(error, (run.where, window.parts[number].run, block))
                codes[own[blocks == block]] = DAMAGED

    tokens = _add_special_ids(source, tokens, mask, pieces, starts, stored, codes >= 0)
    if reading.packing == "prepacked":
        starts, codes = _recover_documents(source, tokens, starts, codes, row_lengths)
    tables = [run.table for run in runs]
    return _finish(source, window, tokens, mask, extras, starts, codes, source.source.name, tables)


def _moves(
    document: Integers, pieces: Pieces, starts: Integers, found: Documents, source: TokenSource
) -> Moves:
    """Each piece's stored values, which lie between any BOS and EOS."""
    start, stored = pieces.start - (source.reading.bos_id is not None), found.stored[document]
    low, high = np.clip(start, 0, stored), np.clip(start + pieces.length, 0, stored)
    return Moves(document, low, high, starts + low - start)


def _stored_dtype(
    source: TokenSource, runs: Sequence[FetchedRun], documents: Sequence[Documents]
) -> np.dtype[Any]:
    dtypes = {
        run.table.kinds[kind].numpy_dtype
        for run, found in zip(runs, documents, strict=True)
        for kind in np.flatnonzero(np.bincount(found.arrays.kind)).tolist()
    }
    dtype = _common_dtype(np.dtype(np.uint8) if not dtypes else dtypes.pop(), *dtypes)
    offsets = source.reading.codebook_offsets
    most = max(int(found.codebooks.max(initial=1)) for found in documents)
    return _with_room(dtype, offsets * most if isinstance(offsets, int) else max(offsets))


def _common_dtype(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.result_type(*dtypes).newbyteorder("=")
    return dtype if dtype.kind in "iu" and dtype.itemsize < 8 else np.dtype(np.int64)


def _with_room(dtype: np.dtype[Any], offset: int) -> np.dtype[Any]:
    """A dtype in which adding `offset` to any value of `dtype` cannot wrap."""
    highest = min(int(np.iinfo(dtype).max) + offset, np.iinfo(np.int64).max)
    return _common_dtype(dtype, np.min_scalar_type(highest)) if offset else dtype


def _add_special_ids(
    source: TokenSource,
    tokens: NDArray[Any],
    mask: NDArray[np.uint8] | None,
    pieces: Pieces,
    starts: Integers,
    stored: Integers,
    whole: NDArray[np.bool_],
) -> NDArray[Any]:
    reading = source.reading
    dtype = _with_room(tokens.dtype, reading.token_offset)
    if (highest := max(reading.bos_id or 0, reading.eos_id or 0)) > np.iinfo(dtype).max:
        dtype = _common_dtype(dtype, np.min_scalar_type(highest))
    if dtype != tokens.dtype:
        narrow, tokens = tokens, memory.zeros(tokens.shape, dtype)
        tokens[...] = narrow
    if reading.token_offset:
        tokens += dtype.type(reading.token_offset)
    if reading.bos_id is not None:
        tokens[starts[whole & (pieces.start == 0)]] = reading.bos_id
    if reading.eos_id is not None:
        ends = whole & (pieces.start + pieces.length == stored + reading.added_tokens)
        places = (starts + pieces.length - 1)[ends]
        tokens[places] = reading.eos_id
        if mask is not None:
            mask[places] = mask[places - 1]  # The EOS is learned where the token before it is.
    return tokens


def _stored_lengths(
    run: FetchedRun, number: int, block: int, data: memoryview, seq_len: int
) -> dict[int, Integers]:
    """The documents' lengths that a block's prepacked rows state, by segment code."""
    arrays, found = run.table.arrays("lengths"), {}
    for row in np.flatnonzero(run.table.sample_block[arrays.sample] == block).tolist():
        lengths = load_member_field(run, "lengths", arrays.member[row], data)
        if lengths.ndim != 1 or (lengths < 0).any() or lengths.sum() > seq_len:
            raise DataError(
                f"{run.where}: the 'lengths' of {run.table.keys[arrays.sample[row]]!r} do not fit "
                f"its row of {seq_len} tokens. Write the shard again."
            )
        found[number << 32 | int(arrays.sample[row])] = lengths[lengths > 0].astype(np.int64)
    return found


def _recover_documents(
    source: TokenSource,
    tokens: NDArray[Any],
    starts: Integers,
    codes: Integers,
    row_lengths: dict[int, Integers],
) -> tuple[Integers, Integers]:
    """Cut prepacked rows by their stated lengths, or else after each EOS."""
    seq_len, eos_id = source.reading.seq_len, source.reading.boundary_id
    new_starts, new_codes = [], []
    for start, code in zip(starts.tolist(), codes.tolist(), strict=True):
        ends = [seq_len]
        if code in row_lengths:
            ends = np.cumsum(row_lengths[code]).tolist()
        elif code >= 0 and eos_id is not None:
            is_eos = (tokens[start : start + seq_len] == eos_id).reshape(seq_len, -1).all(axis=1)
            # Of the EOS ids that close a row, the first ends a document and the rest are padding.
            used = min(seq_len, int(np.flatnonzero(~is_eos).max(initial=-1)) + 2)
            ends = [*(np.flatnonzero(is_eos[: used - 1]) + 1).tolist(), used]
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
) -> Tape:
    seq_len = source.reading.seq_len
    lead = window.start % seq_len
    rows = row_starts = np.maximum(0, np.arange(-lead, len(tokens), seq_len))
    after = np.searchsorted(starts, rows, "right")
    inside = starts[after - 1] != rows
    rows, after = rows[inside], after[inside]
    cuts, codes = np.insert(starts, after, rows), np.insert(codes, after, codes[after - 1])
    lengths = np.diff(cuts, append=len(tokens))
    origin = Origin(name, tables, codes)
    first = np.append(np.searchsorted(cuts, row_starts), len(cuts))
    return Tape(tokens, mask, extras, lengths.data, first.data, lead, origin, bool(codes.min() < 0))
