"""From slices of buffers to a batch of tensors."""

import numpy as np
import torch

from tokenstream import kernels
from tokenstream.readers.base import to_tensor
from tokenstream.readers.packed.batch import PackedBatch, Trace
from tokenstream.readers.packed.options import PackedOptions
from tokenstream.readers.packed.prefetch import BufferSlice
from tokenstream.runtime.memory import Pool
from tokenstream.tokens.buffer import DAMAGED, EXCLUDED

_COUNTERS = {DAMAGED: "skipped_tokens", EXCLUDED: "excluded_tokens"}


class Assembler:
    """On the caller's thread, since a kernel makes a batch sooner than a thread hands one on."""

    def __init__(
        self, batch_size: int, token_shape: tuple[int, ...], options: PackedOptions
    ) -> None:
        self._rows = batch_size
        self._seq_len = options.rows.seq_len
        self._stacked = token_shape[0] if token_shape else 0  # codebooks
        self._pad_id = options.pad_id
        self._counters = options.counters
        self._pool = Pool()

    def batch(self, slices: list[BufferSlice]) -> PackedBatch:
        rows, seq_len, stacked = self._rows, self._seq_len, self._stacked
        out = self._pool.empty((2 * (stacked or 1) + 1, rows, seq_len), np.int64)
        edges, longest, targets, paddings = kernels.batch.assemble(
            slices, out, seq_len, self._pad_id
        )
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
        self._count(slices, paddings)
        extras = {name: self._extra(slices, name) for name in slices[0][0].extras}
        traced = [(buffer.provenance, start, stop) for buffer, start, stop in slices]
        return PackedBatch(items, targets, extras, Trace(traced, seq_len))

    def _count(self, slices: list[BufferSlice], paddings: tuple[int, ...]) -> None:
        """`paddings` has the positions of each code, from -1 down."""
        add, padding = self._counters.add, sum(paddings)
        add("tokens", self._rows * self._seq_len - padding)
        if padding:
            add("padding_tokens", padding)
            for code, name in _COUNTERS.items():
                if paddings[-1 - code]:
                    add(name, paddings[-1 - code])
        for buffer, start, stop in slices:
            if buffer.marks:
                for name, places in buffer.marks.items():
                    low, high = places.searchsorted([start, stop]).tolist()
                    add(name, high - low)

    def _extra(self, slices: list[BufferSlice], name: str) -> torch.Tensor:
        parts = [buffer.extras[name][start:stop] for buffer, start, stop in slices]
        each = parts[0].shape[1:]
        values = self._pool.empty((self._rows * self._seq_len, *each), parts[0].dtype)
        np.concatenate(parts, out=values)
        return to_tensor(values.reshape(self._rows, self._seq_len, *each))
