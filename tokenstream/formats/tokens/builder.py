"""Cutting a pretokenized file's documents into blocks and runs. Saved positions depend on it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tokenstream.formats.index.table import Integers
from tokenstream.formats.samples.describe import SAMPLE_PAYLOAD
from tokenstream.formats.tokens.table import NULL, encode_placement

BLOCK_SIZE = 512 << 10
BLOCKS_IN_A_RUN = 8


class Documents(NamedTuple):
    """Some documents of one array, in order."""

    starts: Integers
    lengths: Integers  # or NULL
    meta: Sequence[dict[str, Any]] = ()  # none, or one for each


class BuiltRun(NamedTuple):
    table: bytes
    samples: int
    nulls: int
    tokens: int
    payload: int


class _Block(NamedTuple):
    gaps: Integers
    lengths: Integers
    at: list[int]
    meta: Sequence[dict[str, Any]]


class RunBuilder:
    """Call `begin_array`, and `add` its documents in any portions; at last, `end_run`."""

    def __init__(self, item_sizes: Sequence[int], bytes_per_token: int) -> None:
        """`item_sizes` has one for each column."""
        self.runs: list[BuiltRun] = []
        self._item_sizes = item_sizes
        self._bytes_per_token = bytes_per_token
        self._origins = [0] * len(item_sizes)
        self._waiting: Documents | None = None  # too few for a block
        self._blocks: list[_Block] = []
        self._payload = 0
        self._documents = 0

    @property
    def run_is_half_full(self) -> bool:
        return 2 * self._payload >= BLOCKS_IN_A_RUN * BLOCK_SIZE

    def begin_array(self, origins: Sequence[int]) -> None:
        """`origins` has the byte offset of its first token in each column."""
        self._end_block()
        self._origins = list(origins)

    def add(self, documents: Documents) -> None:
        if (old := self._waiting) is not None:
            documents = Documents(
                np.concatenate([old.starts, documents.starts]),
                np.concatenate([old.lengths, documents.lengths]),
                [*old.meta, *documents.meta],
            )
        starts, lengths, meta = documents
        overhead = np.arange(len(starts)) * SAMPLE_PAYLOAD
        before = starts * self._bytes_per_token + overhead
        after = before + np.maximum(lengths, 0) * self._bytes_per_token + SAMPLE_PAYLOAD
        first, self._waiting = 0, None
        while first < len(starts):
            stop = int(after.searchsorted(before[first] + BLOCK_SIZE)) + 1
            self._waiting = Documents(starts[first:stop], lengths[first:stop], meta[first:stop])
            if stop <= len(starts):
                self._end_block()
            first = stop

    def end_run(self) -> None:
        self._end_block()
        if not (blocks := self._blocks):
            return
        lengths = np.concatenate([block.lengths for block in blocks])
        table = encode_placement(
            np.concatenate([block.gaps for block in blocks]),
            lengths,
            self._documents,
            [len(block.lengths) for block in blocks],
            [block.at for block in blocks],
            [row for block in blocks for row in block.meta],
        )
        nulls = int(np.count_nonzero(lengths == NULL))
        tokens = int(lengths.sum()) - nulls * NULL
        self.runs.append(BuiltRun(table, len(lengths), nulls, tokens, self._payload))
        self._blocks, self._payload = [], 0
        self._documents += len(lengths)

    def _end_block(self) -> None:
        if self._waiting is None:
            return
        (starts, lengths, meta), self._waiting = self._waiting, None
        ends, first = starts + np.maximum(lengths, 0), int(starts[0])
        at = [o + first * size for o, size in zip(self._origins, self._item_sizes, strict=True)]
        self._blocks.append(_Block(starts - np.append(first, ends[:-1]), lengths, at, meta))
        self._payload += (int(ends[-1]) - first) * self._bytes_per_token
        self._payload += len(starts) * SAMPLE_PAYLOAD
        if self._payload >= BLOCKS_IN_A_RUN * BLOCK_SIZE:
            self.end_run()
