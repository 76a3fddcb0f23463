"""Documents packed into rows of one length, as one stream that any number of ranks can share."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from tokenstream.arguments import one_of, optional_count, seed_if, whole_number
from tokenstream.catalog.skipping import DEFAULT_MAX_SKIPPED, SkipPolicy
from tokenstream.catalog.snapshots import Snapshot
from tokenstream.catalog.source import Location, Mix, Source, SpecialId, mix_spec, special_id
from tokenstream.readers.dataset import StreamDataset
from tokenstream.readers.packed.batch import PackedBatch
from tokenstream.readers.packed.stream import PackedOptions, PackedStream
from tokenstream.readers.ranks import RankFinder
from tokenstream.readers.reader import Reader
from tokenstream.runtime.counters import Counters
from tokenstream.storage import Storage
from tokenstream.tokens.spec import OVERLONG_POLICIES, PACKINGS, PackOptions

_log = logging.getLogger("tokenstream")


class PackedDataset(StreamDataset[PackedBatch]):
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
        ranks, counters = RankFinder(rank, world_size, process_group), Counters()
        options = PackedOptions(
            mix=mix_spec(source, storage_options),
            packing=PackOptions(
                seq_len=whole_number(seq_len, "seq_len", 1),
                packing=one_of(packing, "packing", PACKINGS),
                overlong=one_of(overlong, "overlong", OVERLONG_POLICIES),
                eos_id=special_id(eos_id, "eos_id"),
                bos_id=special_id(bos_id, "bos_id"),
                extras=(extras,) if isinstance(extras, str) else tuple(extras),
            ),
            pad_id=whole_number(pad_id, "pad_id"),
            seed=seed_if(shuffle, seed),
            lanes=optional_count(lanes, "lanes"),
            threads=optional_count(threads, "threads"),
            policy=SkipPolicy(on_error, max_skipped, counters),
            counters=counters,
        )
        if whole_number(batch_size, "batch_size", 1) * options.packing.seq_len >= 2**31:
            raise ValueError("batch_size x seq_len must be below 2**31, since cu_seq_lens is int32")
        snapshots = [
            Snapshot.take(
                spec.urls,
                Storage(spec.storage_options, counters=counters),
                name=spec.name,
                policy=options.policy,
            )
            for spec in options.mix.sources
        ]
        stream = PackedStream.open(options, snapshots)
        super().__init__(
            Reader(
                stream, batch_size=batch_size, drop_last=drop_last, ranks=ranks, counters=counters
            )
        )
        if len(snapshots) > 1:
            for line in self.summary():
                _log.info("%(name)s: %(share).3f of the tokens, %(repeats).2f times an epoch", line)

    def summary(self) -> list[dict[str, Any]]:
        """For each source: its `name`, `share`, `documents`, `tokens` and `rows`, and `repeats`,
        which is how many times an epoch reads it.
        """
        return self._reader.stream.summary()
