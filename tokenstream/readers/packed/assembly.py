"""From slices of buffers to a batch of tensors."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tokenstream import kernels
from tokenstream.plan.windows import Integers
from tokenstream.readers.base import to_tensor
from tokenstream.readers.packed.batch import PackedBatch, Trace
from tokenstream.readers.packed.options import PackedOptions
from tokenstream.readers.packed.prefetch import BufferSlice
from tokenstream.runtime.memory import Pool
from tokenstream.tokens.buffer import DAMAGED, EXCLUDED
from tokenstream.tokens.source import TokenSource

_CELLS_AT_ONCE = 3 << 18  # of int64
_MOST_AT_ONCE = 8


class Made(NamedTuple):
    batch: PackedBatch
    counts: dict[str, int]  # to be added when it is delivered


class Assembler:
    """On the caller's thread, since a kernel makes a batch sooner than a thread hands one on."""

    def __init__(
        self, batch_size: int, sources: Sequence[TokenSource], options: PackedOptions
    ) -> None:
        self._rows = batch_size
        self._seq_len = options.rows.seq_len
        self._stacked = sum(sources[0].token_shape)  # codebooks; 0 if they are not stacked
        self._has_marks = any(s.excluded_keys or s.spec.overlong == "truncate" for s in sources)
        self._pad_id = options.pad_id
        self._shape = (2 * (self._stacked or 1) + 1, batch_size, self._seq_len)
        self._pool = Pool()

    def batches(self, take: Callable[[int], list[BufferSlice]], steps: int) -> Iterator[list[Made]]:
        """Several at a time. Each one's arrays would push the Python around it out of the cache."""
        most = min(_MOST_AT_ONCE, max(1, _CELLS_AT_ONCE // math.prod(self._shape)))
        size = 1  # The first batch waits for no other's windows.
        while steps:
            group: list[list[BufferSlice]] = []
            try:
                while len(group) < min(size, steps):
                    group.append(take(self._rows))
            except Exception:
                yield self._make(group)  # An error belongs to its own step.
                raise
            steps, size = steps - len(group), min(most, 2 * size)
            yield self._make(group)

    def _make(self, group: list[list[BufferSlice]]) -> list[Made]:
        assemble, seq_len, pad_id = kernels.batch.assemble, self._seq_len, self._pad_id
        outs = [self._pool.empty(self._shape, np.int64) for _ in group]
        results = [assemble(s, out, seq_len, pad_id) for s, out in zip(group, outs, strict=True)]
        return [
            Made(self._batch(slices, out, *result[:3]), self._counts(slices, result[3]))
            for slices, out, result in zip(group, outs, results, strict=True)
        ]

    def _batch(
        self,
        slices: list[BufferSlice],
        out: Integers,
        edges: NDArray[np.int32],
        longest: int,
        targets: int,
    ) -> PackedBatch:
        rows, seq_len, stacked = self._rows, self._seq_len, self._stacked
        ids_and_labels = out[:-1].reshape(2, rows, stacked, seq_len) if stacked else out
        cu_seq_lens = torch.from_numpy(edges)
        items = {
            "input_ids": torch.from_numpy(ids_and_labels[0]),
            "labels": torch.from_numpy(ids_and_labels[1]),
            "position_ids": torch.from_numpy(out[-1]),
            "cu_seq_lens_q": cu_seq_lens,
            "cu_seq_lens_k": cu_seq_lens,
            "max_length_q": longest,
            "max_length_k": longest,
            "use_cache": False,
        }
        extras = {name: self._extra(slices, name) for name in slices[0][0].extras}
        traced = [(buffer.provenance, start, stop) for buffer, start, stop in slices]
        return PackedBatch(items, targets, extras, Trace(traced, seq_len))

    def _counts(self, slices: list[BufferSlice], paddings: tuple[int, ...]) -> dict[str, int]:
        """`paddings` has the positions of each code, from -1 down."""
        padding = sum(paddings)
        counts = {"tokens": self._rows * self._seq_len - padding}
        if padding:
            counts["padding_tokens"] = padding
            counts["skipped_tokens"] = paddings[-1 - DAMAGED]
            counts["excluded_tokens"] = paddings[-1 - EXCLUDED]
        if self._has_marks:
            for buffer, start, stop in slices:
                for name, places in buffer.marks.items():
                    low, high = places.searchsorted([start, stop]).tolist()
                    counts[name] = counts.get(name, 0) + high - low
        return counts

    def _extra(self, slices: list[BufferSlice], name: str) -> torch.Tensor:
        parts = [buffer.extras[name][start:stop] for buffer, start, stop in slices]
        each = parts[0].shape[1:]
        values = self._pool.empty((self._rows * self._seq_len, *each), parts[0].dtype)
        np.concatenate(parts, out=values)
        return to_tensor(values.reshape(self._rows, self._seq_len, *each))
