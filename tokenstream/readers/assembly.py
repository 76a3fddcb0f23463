"""The hot path: from rows of tapes to a batch of tensors."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tokenstream.catalog.tapes import DAMAGED, STORED_PADDING, Origin
from tokenstream.readers.batch import IGNORED, PackedBatch, Trace, to_tensor
from tokenstream.readers.feed import Span
from tokenstream.threads import Counters


class Assembler:
    def __init__(self, seq_len: int, pad_id: int, counters: Counters) -> None:
        self._seq_len, self._pad_id, self._counters = seq_len, pad_id, counters
        self._ramp = np.arange(seq_len, dtype=np.int64).data

    def batch(self, rows: Sequence[Sequence[Span]]) -> PackedBatch:
        spans = [span for row in rows for span in row]
        lengths: list[int] = []
        unreal: list[
            tuple[int, int]
        ] = []  # the number and code of each segment that is no document
        traced: list[list[tuple[Origin, int, int]]] = [[] for _ in rows]
        for row, trace in zip(rows, traced, strict=True):
            for tape, start, stop in row:
                first, last = bisect_left(tape.starts, start), bisect_left(tape.starts, stop)
                if tape.has_padding:
                    codes = enumerate(tape.origin.codes[first:last], len(lengths))
                    unreal += [(number, code) for number, code in codes if code < 0]
                lengths += tape.lengths[first:last]
                trace.append((tape.origin, first, last))
        edges = list(accumulate(lengths, initial=0))
        cu_seq_lens = np.array(edges, np.int32)
        ramp = self._ramp
        positions = np.frombuffer(bytearray().join([ramp[:n] for n in lengths]), np.int64)

        ids = np.concatenate(
            [tape.tokens[start:stop] for tape, start, stop in spans], dtype=np.int64
        )
        masked = any(tape.mask is not None for tape, _, _ in spans)
        labels = np.where(_mask(spans), ids, IGNORED) if masked else ids.copy()
        labels[cu_seq_lens[:-1]] = IGNORED
        padding = damaged = 0
        for number, code in unreal:
            labels[edges[number] : edges[number + 1]] = IGNORED
            if code != STORED_PADDING:
                ids[edges[number] : edges[number + 1]] = self._pad_id
            padding += lengths[number]
            damaged += lengths[number] * (code == DAMAGED)
        if masked or ids.ndim > 1:
            num_targets = int(np.count_nonzero(labels != IGNORED))
        else:
            num_targets = edges[-1] - padding - (len(lengths) - len(unreal))
        self._counters.add("tokens", edges[-1] - padding)
        if padding:
            self._counters.add("padding_tokens", padding)
            self._counters.add("skipped_tokens", damaged)

        shape, longest, boundaries = (
            (len(rows), self._seq_len),
            max(lengths),
            torch.from_numpy(cu_seq_lens),
        )
        items = {
            "input_ids": _rows(ids, shape),
            "labels": _rows(labels, shape),
            "position_ids": _rows(positions, shape),
            "cu_seq_lens_q": boundaries,
            "cu_seq_lens_k": boundaries,
            "max_length_q": longest,
            "max_length_k": longest,
            "use_cache": False,
        }
        extras = {name: _extra(spans, name, shape) for name in spans[0][0].extras}
        return PackedBatch(items, num_targets, extras, Trace(traced))


def _mask(spans: Sequence[Span]) -> NDArray[np.bool_]:
    parts = [
        np.ones_like(tape.tokens[start:stop], np.uint8)
        if tape.mask is None
        else tape.mask[start:stop]
        for tape, start, stop in spans
    ]
    return np.concatenate(parts).astype(bool)


def _rows(values: NDArray[Any], shape: tuple[int, int]) -> torch.Tensor:
    if values.ndim == 1:
        return torch.from_numpy(values.reshape(shape))
    return torch.from_numpy(np.ascontiguousarray(values.reshape(*shape, -1).transpose(0, 2, 1)))


def _extra(spans: Sequence[Span], name: str, shape: tuple[int, int]) -> torch.Tensor:
    values = np.concatenate([tape.extras[name][start:stop] for tape, start, stop in spans])
    return to_tensor(values.reshape(*shape, *values.shape[1:]))
