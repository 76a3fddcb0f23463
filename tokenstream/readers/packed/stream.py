"""The stream of packed rows, from one source or a mixture."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from typing import Any

from tokenstream.catalog.skipping import SkipPolicy
from tokenstream.catalog.snapshots import Snapshot
from tokenstream.catalog.source import MixSpec
from tokenstream.errors import DataError
from tokenstream.plan.lanes import Ranks, Steps
from tokenstream.plan.mixing import Mixer
from tokenstream.plan.position import Identity, State, refusal
from tokenstream.readers.packed.assembly import Assembler
from tokenstream.readers.packed.batch import PackedBatch
from tokenstream.readers.packed.prefetch import EpochRange, Prefetcher
from tokenstream.readers.stream import Stream
from tokenstream.runtime.counters import Counters
from tokenstream.tokens.source import TokenSource
from tokenstream.tokens.spec import PackOptions

DEFAULT_LANES = 16

_NOTABLE_OVERLAP = 4
_NOTABLE_OVERLAP_UNSHUFFLED = 32  # Validation sets are small, and most are read on one lane.


@dataclass(frozen=True, kw_only=True)
class PackedOptions:
    """A PackedDataset's arguments, checked."""

    mix: MixSpec
    packing: PackOptions
    pad_id: int
    seed: int | None  # None keeps the stored order
    lanes: int | None
    threads: int | None
    policy: SkipPolicy
    counters: Counters

    @property
    def shares(self) -> list[float]:
        total = math.fsum(self.mix.weights)  # sum() rounds differently between Python releases.
        return [weight / total for weight in self.mix.weights]

    @property
    def epoch_rows(self) -> int | None:
        tokens = self.mix.epoch_tokens
        return -(-tokens // self.packing.seq_len) if tokens else self.mix.epoch_rows


class PackedStream(Stream[PackedBatch]):
    snapshots: Sequence[Snapshot]

    def __init__(
        self,
        options: PackedOptions,
        snapshots: Sequence[Snapshot],
        sources: Sequence[TokenSource],
        lanes: int,
    ) -> None:
        self._options = options
        self._sources = sources
        self.snapshots = snapshots
        self.lanes = lanes
        # Padding differs between sources, and weights are shares of tokens, not of rows.
        pairs = zip(options.shares, sources, strict=True)
        self._mixer = Mixer([Fraction(share) * s.rows / s.tokens for share, s in pairs], lanes)
        self.rows = options.epoch_rows or self._mixer.rows_to_cover([s.rows for s in sources])

    @classmethod
    def open(
        cls, options: PackedOptions, snapshots: Sequence[Snapshot], lanes: int | None = None
    ) -> PackedStream:
        sources = [
            TokenSource(spec, s.storage, s.catalog, options.packing, seed=options.seed, share=share)
            for spec, s, share in zip(options.mix.sources, snapshots, options.shares, strict=True)
        ]
        for source in sources:
            if (source.token_shape, source.extras) != (sources[0].token_shape, sources[0].extras):
                raise DataError(
                    f"{sources[0].name} and {source.name} cannot share a batch: "
                    "their stacked codebooks, or the dtypes or shapes of their extras, differ."
                )
        for snapshot in snapshots:
            snapshot.remember()
        default_lanes = 1 if options.seed is None else DEFAULT_LANES
        return cls(options, snapshots, sources, lanes or options.lanes or default_lanes)

    def identity(self) -> Identity:
        options = self._options
        own = {
            "shuffle": options.seed is not None,
            "seed": options.seed,
            "seq_len": options.packing.seq_len,
            "pad_id": options.pad_id,
            "epoch_rows": options.epoch_rows,
        }
        sources = [
            source.identity() | {"share": share if len(self._sources) > 1 else None}
            for source, share in zip(self._sources, options.shares, strict=True)
        ]
        return Identity(own, sources)

    def batches(self, epoch: int, steps: Steps) -> Generator[PackedBatch, None, None]:
        options = self._options
        if options.epoch_rows:
            place = EpochRange(rows=self.rows, first_row=epoch * self.rows, number=0)
        else:
            place = EpochRange(rows=self.rows, first_row=0, number=epoch)
        assembler = Assembler(
            steps.batch_size, options.packing.seq_len, options.pad_id, options.counters
        )
        prefetcher = Prefetcher(self._sources, self._mixer, place, options.policy, options.threads)
        with closing(prefetcher):
            prefetcher.begin(chain.from_iterable(steps))
            for step in steps:
                yield assembler.batch([prefetcher.row(row) for row in step])

    def with_snapshots(self, snapshots: Sequence[Snapshot | None]) -> PackedStream:
        chosen = [new or old for new, old in zip(snapshots, self.snapshots, strict=True)]
        if [s.catalog.digest for s in chosen] == [s.catalog.digest for s in self.snapshots]:
            return self
        return PackedStream.open(self._options, chosen, self.lanes)

    def ordered_as(self, state: State) -> PackedStream:
        if state.lanes == self.lanes:
            return self
        if self._options.lanes is not None:
            raise refusal(f"lanes: {state.lanes} in the state, {self.lanes} here")
        return PackedStream(self._options, self.snapshots, self._sources, state.lanes)

    def summary(self) -> list[dict[str, Any]]:
        lines = []
        for number, source in enumerate(self._sources):
            drawn = sum(self._mixer.count(number, self.rows, lane) for lane in range(self.lanes))
            line = {
                "name": source.name,
                "share": self._options.shares[number],
                "documents": source.counts["documents"],
                "tokens": source.tokens,
                "rows": source.rows,
                "repeats": drawn / source.rows,
            }
            lines.append(line)
        return lines

    def stats(self, counts: dict[str, float]) -> dict[str, float]:
        stats = {
            "tokens": 0,
            "padding_tokens": 0,
            "skipped_blocks": 0,
            "skipped_tokens": 0,
        } | counts
        left_out: Counter[str] = Counter()
        for source in self._sources:
            left_out.update(source.left_out())
        places = stats["tokens"] + stats["padding_tokens"]
        return {**stats, "padding": stats["padding_tokens"] / (places or 1), **left_out}

    def advice(self, ranks: Ranks) -> str | None:
        overlap = ranks.world_size // math.gcd(ranks.world_size, self.lanes)
        shuffles = self._options.seed is not None
        if overlap < (_NOTABLE_OVERLAP if shuffles else _NOTABLE_OVERLAP_UNSHUFFLED):
            return None
        better = ranks.world_size * -(-DEFAULT_LANES // ranks.world_size)
        return (
            f"With {ranks.world_size} ranks and {self.lanes} lanes, {overlap} ranks fetch and "
            f"decode each block. The batches are right, but a new run is cheaper with "
            f"lanes={better}."
        )
