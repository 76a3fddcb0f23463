"""The hot path: from rows of buffers to a batch of tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tokenstream.readers.base import to_tensor
from tokenstream.readers.packed.batch import IGNORED, PackedBatch, Trace
from tokenstream.readers.packed.prefetch import BufferSlice
from tokenstream.runtime.counters import Counters
from tokenstream.tokens.buffer import DAMAGED, EXCLUDED, STORED_PADDING, Provenance, WindowBuffer

_COUNTERS = {DAMAGED: "skipped_tokens", EXCLUDED: "excluded_tokens"}


class Assembler:
    def __init__(self, batch_size: int, seq_len: int, pad_id: int, counters: Counters) -> None:
        self._shape, self._size = (batch_size, seq_len), batch_size * seq_len
        self._pad_id, self._counters = pad_id, counters
        self._offsets = np.arange(self._size, dtype=np.int64)

    def batch(self, rows: Sequence[Sequence[BufferSlice]]) -> PackedBatch:
        slices = [piece for row in rows for piece in row]
        tokens, segment_lengths = [], []
        traced: list[tuple[int, Provenance, int, int]] = []
        masked = has_padding = False
        seq_len, filled = self._shape[1], 0
        for buffer, start, stop in slices:
            row = (start + buffer.lead) // seq_len
            first, last = buffer.first_segment[row : row + 2]
            tokens.append(buffer.tokens[start:stop])
            segment_lengths.append(buffer.lengths[first:last])
            traced.append((filled // seq_len, buffer.provenance, first, last))
            filled += stop - start
            masked = masked or buffer.mask is not None
            has_padding = has_padding or buffer.has_padding
            if buffer.marks:
                self._count_marks(buffer, start, stop)
        lengths = _joined(segment_lengths)
        edges = np.zeros(len(lengths) + 1, np.int64)
        np.add.accumulate(lengths, out=edges[1:])
        positions = edges[:-1].repeat(lengths)
        np.subtract(self._offsets, positions, out=positions)

        # Widening twice is quicker than a copy, which is very slow at this size on some CPUs.
        stored = np.concatenate(tokens)
        ids, labels = stored.astype(np.int64), stored.astype(np.int64)
        if masked:
            np.putmask(labels, _unlearned(slices), IGNORED)
        labels[edges[:-1]] = IGNORED
        padding = padded = 0
        if has_padding:
            codes = _joined([provenance.codes[first:last] for _, provenance, first, last in traced])
            padding, padded = self._pad(ids, labels, edges, codes)
        self._counters.add("tokens", self._size - padding)
        if masked or ids.ndim > 1:
            num_targets = int(np.count_nonzero(labels != IGNORED))
        else:
            num_targets = self._size - padding - (len(lengths) - padded)

        cu_seq_lens = torch.from_numpy(edges.astype(np.int32))
        longest = lengths.item(lengths.argmax())
        items = {
            "input_ids": self._tensor(ids),
            "labels": self._tensor(labels),
            "position_ids": self._tensor(positions),
            "cu_seq_lens_q": cu_seq_lens,
            "cu_seq_lens_k": cu_seq_lens,
            "max_length_q": longest,
            "max_length_k": longest,
            "use_cache": False,
        }
        extras = {name: self._extra(slices, name) for name in slices[0][0].extras}
        return PackedBatch(items, num_targets, extras, Trace(traced))

    def _pad(
        self, ids: NDArray[Any], labels: NDArray[Any], edges: NDArray[Any], codes: NDArray[Any]
    ) -> tuple[int, int]:
        """Blank the segments that are no document. Returns their tokens, and their number."""
        padding, segments = 0, (codes < 0).nonzero()[0].tolist()
        for segment in segments:
            (start, stop), code = edges[segment : segment + 2].tolist(), codes.item(segment)
            labels[start:stop] = IGNORED
            if code != STORED_PADDING:
                ids[start:stop] = self._pad_id
            if code in _COUNTERS:
                self._counters.add(_COUNTERS[code], stop - start)
            padding += stop - start
        self._counters.add("padding_tokens", padding)
        return padding, len(segments)

    def _count_marks(self, buffer: WindowBuffer, start: int, stop: int) -> None:
        for name, places in buffer.marks.items():
            low, high = np.searchsorted(places, [start, stop]).tolist()
            self._counters.add(name, high - low)

    def _tensor(self, values: NDArray[Any]) -> torch.Tensor:
        if values.ndim == 1:
            return torch.from_numpy(values.reshape(self._shape))
        by_codebook = values.reshape(*self._shape, -1).transpose(0, 2, 1)
        return torch.from_numpy(np.ascontiguousarray(by_codebook))

    def _extra(self, slices: Sequence[BufferSlice], name: str) -> torch.Tensor:
        values = np.concatenate([buffer.extras[name][start:stop] for buffer, start, stop in slices])
        return to_tensor(values.reshape(*self._shape, *values.shape[1:]))


def _joined(parts: list[memoryview]) -> NDArray[np.int64]:
    return np.frombuffer(b"".join(parts), np.int64)


def _unlearned(slices: Sequence[BufferSlice]) -> NDArray[np.bool_]:
    masks = [
        np.ones_like(buffer.tokens[start:stop], bool)
        if buffer.mask is None
        else buffer.mask[start:stop]
        for buffer, start, stop in slices
    ]
    return np.asarray(np.concatenate(masks) == 0)
