"""Documents packed into rows of one length, as one stream that any number of ranks can share."""

import logging
import math
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from fractions import Fraction
from itertools import chain
from typing import Any, Literal

from tokenstream.arguments import one_of, whole_number
from tokenstream.catalog import snapshots
from tokenstream.catalog.catalog import Catalog, open_catalog
from tokenstream.catalog.skipping import DEFAULT_MAX_SKIPPED, SkipPolicy
from tokenstream.catalog.source import (
    Location,
    Mix,
    Source,
    SpecialId,
    mix_spec,
    special_id,
)
from tokenstream.errors import DataError
from tokenstream.formats.index.manifest import digest
from tokenstream.plan.lanes import Steps
from tokenstream.plan.mixing import Picker
from tokenstream.plan.position import Identity
from tokenstream.readers.packed.assembly import Assembler
from tokenstream.readers.packed.batch import PackedBatch
from tokenstream.readers.packed.feed import Epoch, Feed
from tokenstream.readers.ranks import agree, can_agree
from tokenstream.readers.stream import PlannedDataset
from tokenstream.storage import Storage
from tokenstream.tokens.source import TokenSource
from tokenstream.tokens.spec import OVERLONG_POLICIES, PACKINGS, PackOptions

_log = logging.getLogger("tokenstream")


class PackedDataset(PlannedDataset[PackedBatch]):
    """Batches of `[batch_size, seq_len]` tokens, packed on the fly.

    The source is listed, and indexed if need be, when the data set is made.

    Args:
        source: A URL, glob, brace pattern or list of them; a `Source`; or a `Mix`.
        seq_len: Tokens in a row.
        batch_size: Rows in a batch, on each rank.
        packing: "concat" cuts documents wherever a row ends. "best_fit" keeps them whole and pads.
            "prepacked" passes stored rows through. "auto" is "prepacked" for packed JSON shards,
            "best_fit" where there are loss masks, and else "concat".
        eos_id: Follows each document. "auto" is the manifest's, if it names one. In prepacked
            rows nothing is added: it marks where their documents end.
        bos_id: Goes before each document. "auto" is the manifest's, if it names one.
        pad_id: Fills what is left of a row. Padding never carries loss.
        overlong: What becomes of a document longer than a row: "split", "truncate", "drop" or
            "error". "auto" splits, except that best fit with loss masks raises.
        extras: Names of arrays with one entry for each token, to deliver in `batch.extras`.
        drop_last: Drop an incomplete last step, instead of filling it with rows without loss.
        lanes: How many stretches of the epoch are read side by side. By default a loaded state's
            own; else 16, or 1 without shuffling.
        rank: With `world_size`, the data-parallel rank. By default, torch.distributed's.
        process_group: The data-parallel group, in place of `rank` and `world_size`.
        on_error: "skip" turns a damaged block into padding, up to `max_skipped` blocks.
        threads: Windows decoded at once. By default up to 4, or 6 over a network.
    """

    def __init__(
        self,
        source: Location | Source | Mix,
        *,
        seq_len: int,
        batch_size: int = 1,
        packing: Literal["auto", "concat", "best_fit", "prepacked"] = "auto",
        eos_id: SpecialId = "auto",
        bos_id: SpecialId = "auto",
        pad_id: int = 0,
        overlong: Literal["auto", "split", "truncate", "drop", "error"] = "auto",
        extras: Sequence[str] = (),
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        lanes: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        on_error: Literal["raise", "skip"] = "raise",
        max_skipped: int = DEFAULT_MAX_SKIPPED,
        threads: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            lanes=lanes,
            rank=rank,
            world_size=world_size,
            process_group=process_group,
        )
        self._options = PackOptions(
            seq_len=whole_number(seq_len, "seq_len", 1),
            packing=one_of(packing, "packing", PACKINGS),
            overlong=one_of(overlong, "overlong", OVERLONG_POLICIES),
            eos_id=special_id(eos_id, "eos_id"),
            bos_id=special_id(bos_id, "bos_id"),
            extras=(extras,) if isinstance(extras, str) else tuple(extras),
        )
        if self._batch_size * self._options.seq_len >= 2**31:
            raise ValueError("batch_size x seq_len must be below 2**31, since cu_seq_lens is int32")
        self._pad_id = whole_number(pad_id, "pad_id")
        self._threads = None if threads is None else whole_number(threads, "threads", 1)
        self._policy = SkipPolicy(on_error, max_skipped, self._counters)
        mix = mix_spec(source, storage_options)
        # Not sum(), whose rounding differs between Python releases.
        self._shares = [weight / math.fsum(mix.weights) for weight in mix.weights]
        self._given_rows = mix.epoch_rows or (
            mix.epoch_tokens and -(-mix.epoch_tokens // self._options.seq_len)
        )
        self._specs = mix.sources
        self._storages = [Storage(s.storage_options, counters=self._counters) for s in self._specs]
        self._sources: list[TokenSource] = []
        self._refresh()
        if len(self._sources) > 1:
            for line in self.summary():
                _log.info("%(name)s: %(share).3f of the tokens, %(repeats).2f times an epoch", line)

    def summary(self) -> list[dict[str, Any]]:
        """For each source: its `name`, `share`, `documents`, `tokens` and `rows`, and `repeats`,
        which is how many times an epoch reads it.
        """
        picker, rows = self._mixing()
        return [
            {
                "name": source.source.name,
                "share": share,
                "documents": source.counts["documents"],
                "tokens": source.tokens,
                "rows": source.rows,
                "repeats": sum(picker.count(number, rows, lane) for lane in range(self._lanes))
                / source.rows,
            }
            for number, (source, share) in enumerate(zip(self._sources, self._shares, strict=True))
        ]

    def _epoch_rows(self) -> int:
        return self._mixing()[1]

    def _mixing(self) -> tuple[Picker, int]:
        """Who deals the sources' rows, and the rows in an epoch. A state may change the lanes."""
        if self._lanes not in self._by_lanes:
            # Padding differs between sources, and weights are shares of tokens, not of rows.
            shares = zip(self._shares, self._sources, strict=True)
            picker = Picker(
                [Fraction(share) * s.rows / s.tokens for share, s in shares], self._lanes
            )
            rows = self._given_rows or picker.rows_to_cover([s.rows for s in self._sources])
            self._by_lanes[self._lanes] = picker, rows
        return self._by_lanes[self._lanes]

    def _identity(self) -> Identity:
        options = {
            "seq_len": self._options.seq_len,
            "pad_id": self._pad_id,
            "epoch_rows": self._given_rows,
        }
        sources = [
            source.identity() | {"share": share if len(self._shares) > 1 else None}
            for source, share in zip(self._sources, self._shares, strict=True)
        ]
        return Identity(options, sources)

    def _batches(self, epoch: int, steps: Steps) -> Generator[PackedBatch, None, None]:
        picker, rows = self._mixing()
        place = Epoch(rows, epoch * rows, 0) if self._given_rows else Epoch(rows, 0, epoch)
        assembler = Assembler(self._batch_size, self._options.seq_len, self._pad_id, self._counters)
        feed = Feed(self._sources, picker, place, self._policy, self._threads)
        with closing(feed):
            feed.begin(chain.from_iterable(steps))
            for step in steps:
                yield assembler.batch([feed.row(row) for row in step])

    def _stats(self) -> dict[str, float]:
        totals = {"tokens": 0, "padding_tokens": 0, "skipped_blocks": 0, "skipped_tokens": 0}
        stats = totals | super()._stats()
        left_out: Counter[str] = Counter()
        for source in self._sources:
            left_out.update(source.left_out())
        places = stats["tokens"] + stats["padding_tokens"]
        return {**stats, "padding": stats["padding_tokens"] / (places or 1), **left_out}

    def _refresh(self) -> None:
        self._use([self._open(number) for number in range(len(self._specs))])
        self._agreed = False

    def _return_to(self, saved: Identity) -> None:
        catalogs = [source.catalog for source in self._sources]
        for number, source in enumerate(saved.sources[: len(catalogs)]):
            data, shards = str(source.get("data")), source.get("shards")
            if data != catalogs[number].digest and isinstance(shards, int):
                earlier = snapshots.restore(catalogs[number], self._storages[number], data, shards)
                if earlier is not None:
                    _log.warning(
                        "%s has grown. Resuming on the %d shards of the state; call "
                        "loader.refresh() between epochs to take in the rest.",
                        *(self._specs[number].name, shards),
                    )
                    catalogs[number] = earlier
        self._use(catalogs)
        self._agreed = True  # Every rank loads the same state.

    def _agree_with_ranks(self) -> None:
        if self._agreed or not can_agree():
            return
        catalogs = [source.catalog for source in self._sources]
        for number, (spec, catalog) in enumerate(zip(self._specs, catalogs, strict=True)):
            if catalog.growing:
                snapshot = agree(digest(spec.urls), snapshots.encode(catalog))
                agreed = snapshots.select(catalog, snapshot)
                if not (agreed := agreed or snapshots.select(self._open(number), snapshot)):
                    raise DataError(
                        f"The ranks see different shards at {spec.name}. Give them all the same "
                        "files; if these are being replaced, start again once that has ended."
                    )
                catalogs[number] = agreed
        self._use(catalogs)
        self._agreed = True

    def _open(self, number: int) -> Catalog:
        return open_catalog(self._specs[number].urls, self._storages[number], policy=self._policy)

    def _use(self, catalogs: list[Catalog]) -> None:
        if [c.digest for c in catalogs] == [source.catalog.digest for source in self._sources]:
            return
        seed = self._seed if self._shuffle else None
        sources = [
            TokenSource(spec, storage, catalog, self._options, seed=seed, share=share)
            for spec, storage, catalog, share in zip(
                self._specs, self._storages, catalogs, self._shares, strict=True
            )
        ]
        for source in sources:
            if (source.token_shape, source.extras) != (sources[0].token_shape, sources[0].extras):
                raise DataError(
                    f"{sources[0].source.name} and {source.source.name} cannot share a batch: "
                    "their stacked codebooks, or the dtypes or shapes of their extras, differ."
                )
            snapshots.remember(source.catalog)
        self._by_lanes: dict[int, tuple[Picker, int]] = {}
        self._sources = sources
        self._revision += 1
