"""Audio clips in batches of like duration, as one stream that any number of ranks can share."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from numbers import Real
from typing import Any, Literal

import numpy as np
import xxhash

from tokenstream.arguments import whole_number
from tokenstream.audio.opening import check_clips, open_clips
from tokenstream.audio.sources import ClipSource, WebDatasetSource
from tokenstream.catalog import snapshots
from tokenstream.catalog.catalog import Catalog
from tokenstream.catalog.skipping import DEFAULT_MAX_SKIPPED, SkipPolicy
from tokenstream.catalog.source import Location, Mix, Source
from tokenstream.errors import DataError, require
from tokenstream.formats.index.manifest import digest
from tokenstream.plan.buckets import BucketPlan, draws_for
from tokenstream.plan.lanes import Ranks, Steps
from tokenstream.plan.position import Identity
from tokenstream.readers.audio.assembly import AudioAssembler, Pick, Recipe, Transform, encoder
from tokenstream.readers.audio.batch import AudioBatch
from tokenstream.readers.ranks import agree, can_agree
from tokenstream.readers.stream import PlannedDataset

_MICROSECONDS = 1_000_000  # The plan counts in integers, which every machine rounds alike.
_log = logging.getLogger("tokenstream")


class AudioDataset(PlannedDataset[AudioBatch]):
    """Batches of mono clips with their text. One row of its stream is one batch.

    The manifests are read, and the tars indexed if need be, when the data set is made.

    Args:
        source: The folder of a NeMo tarred set, an `input_cfg` file, or WebDataset shards; a
            `Source`; or a `Mix`, whose weights are shares of the clips.
        manifest: In place of `source`: NeMo manifests, as a path, a pattern or a list.
        tars: The manifests' tars. Without them, the lines name loose files.
        input_cfg: In place of `source`: NeMo's `input_cfg`, as a file or a list.
        batch_seconds: The most that a batch's clips, times the longest one's duration, may be.
        sample_rate: Other rates are resampled to this one.
        min_duration: Shorter clips are left out, and counted. Likewise `max_duration`.
        text_field: The field that holds the transcript.
        tokenizer: "bytes", a Hugging Face name, a loaded tokenizer, or a function of the text.
        pad_id: Pads `tokens`.
        transform: `transform(samples, seed)` gives new samples. It is called on several threads,
            with a NumPy array and a 32-bit seed that is fixed by the clip, the epoch and `seed`.
        epoch_clips: The clips in an epoch. By default, as many as the sources have together.
        drop_last: Drop an incomplete last step, instead of giving some ranks a batch of filler.
        rank: With `world_size`, the data-parallel rank. By default, torch.distributed's.
        process_group: The data-parallel group, in place of `rank` and `world_size`.
        on_error: "skip" leaves out lines without audio, and up to `max_skipped` clips that are
            damaged or do not decode.
        threads: Batches decoded at once. By default one for each core, up to 8.
    """

    def __init__(
        self,
        source: Location | Source | Mix | None = None,
        *,
        manifest: Any = None,
        tars: Any = None,
        input_cfg: Any = None,
        batch_seconds: float = 300,
        sample_rate: int = 16_000,
        min_duration: float | None = None,
        max_duration: float | None = None,
        text_field: str = "text",
        tokenizer: Any = None,
        pad_id: int = 0,
        transform: Transform | None = None,
        epoch_clips: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        on_error: Literal["raise", "skip"] = "raise",
        max_skipped: int = DEFAULT_MAX_SKIPPED,
        threads: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(
            batch_size=1,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            lanes=1,  # Clips are fetched one by one, so no order is cheaper than another.
            rank=rank,
            world_size=world_size,
            process_group=process_group,
        )
        require("soundfile", "audio")
        self._batch_seconds = _seconds(batch_seconds, "batch_seconds")
        self._shortest = _seconds(min_duration, "min_duration") if min_duration else None
        self._longest = None
        if max_duration not in (None, math.inf):
            self._longest = _seconds(max_duration, "max_duration")
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of (samples, seed), not {transform!r}")
        self._epoch_clips = epoch_clips
        if epoch_clips is not None:
            self._epoch_clips = whole_number(epoch_clips, "epoch_clips", 1)
        self._recipe = Recipe(
            sample_rate=whole_number(sample_rate, "sample_rate", 1),
            encode=None if tokenizer is None else encoder(tokenizer),
            transform=transform,
            pad_id=whole_number(pad_id, "pad_id", -(2**63)),
            threads=None if threads is None else whole_number(threads, "threads", 1),
        )
        self._policy = SkipPolicy(on_error, max_skipped, self._counters, "clips")
        sources, self._tree = open_clips(
            source,
            {"manifest": manifest, "tars": tars, "input_cfg": input_cfg},
            text_field=text_field,
            skip=self._policy.skips,
            storage_options=storage_options,
            counters=self._counters,
        )
        self._agreed = False
        self._use(sources)
        if len(sources) > 1:
            for line in self.summary():
                _log.info("%(name)s: %(share).3f of the clips, %(repeats).2f times an epoch", line)

    def summary(self) -> list[dict[str, Any]]:
        """For each source: its `name`, `clips`, `hours`, `share` of an epoch's clips, and
        `repeats`, which is how many times an epoch reads it.
        """
        return [
            {
                "name": source.name,
                "clips": len(kept),
                "hours": float(source.table.durations[kept].sum()) / 3600,
                "share": draws / sum(self._draws),
                "repeats": draws / (len(kept) or 1),
            }
            for source, kept, draws in zip(self._sources, self._kept, self._draws, strict=True)
        ]

    def _use(self, sources: list[ClipSource]) -> None:
        kept = [self._within_limits(source) for source in sources]
        sizes = draws = [len(clips) for clips in kept]
        weighted = self._tree.is_weighted()
        shares = self._tree.shares(sizes)
        for source, size, share in zip(sources, sizes, shares, strict=True):
            if not size and ((weighted and share) or not any(sizes)):
                raise DataError(self._why_empty(source))
        if weighted or self._epoch_clips:
            draws = draws_for(shares, self._epoch_clips or sum(sizes))
        lengths = [
            np.maximum(1, np.round(source.table.durations[clips] * _MICROSECONDS)).astype(np.int64)
            for source, clips in zip(sources, kept, strict=True)
        ]
        self._plan = BucketPlan(lengths, max(1, round(self._batch_seconds * _MICROSECONDS)), draws)
        self._sources, self._kept, self._draws = sources, kept, draws
        self._revision += 1

    def _within_limits(self, source: ClipSource) -> Any:
        """The numbers of the source's clips that pass the duration filter."""
        durations = source.table.durations
        passes = (durations >= (self._shortest or 0)) & (durations <= (self._longest or math.inf))
        if len(overlong := np.flatnonzero(passes & (durations > self._batch_seconds))):
            longest = source.table.clip(int(overlong[durations[overlong].argmax()]))
            raise DataError(
                f"{len(overlong):,} clips of {source.name} are longer than batch_seconds="
                f"{self._batch_seconds:g}; {longest.key!r} has {longest.duration:g} s. Raise "
                "batch_seconds, or leave them out with max_duration."
            )
        return np.flatnonzero(passes).astype(np.min_scalar_type(len(durations)))

    def _why_empty(self, source: ClipSource) -> str:
        if not len(durations := source.table.durations):
            causes = [f"{count:,} {name}" for name, count in source.table.counts.items() if count]
            return f"{source.name} has no clips to read ({', '.join(causes) or 'it is empty'})."
        return (
            f"No clip of {source.name} is within min_duration={self._shortest} and max_duration="
            f"{self._longest}: they last from {durations.min():g} to {durations.max():g} s."
        )

    def _epoch_rows(self) -> int:
        return len(self._plan)

    def _identity(self) -> Identity:
        options = {
            "batch_seconds": self._batch_seconds,
            "min_duration": self._shortest,
            "max_duration": self._longest,
        }
        sources = zip(self._sources, self._draws, strict=True)
        return Identity(options, [s.identity() | {"epoch_clips": n} for s, n in sources])

    def _batches(self, epoch: int, steps: Steps) -> Generator[AudioBatch, None, None]:
        assembler = AudioAssembler(self._sources, self._recipe, self._policy, self._counters)
        yield from assembler.batches(self._picks(epoch, steps))

    def _picks(self, epoch: int, steps: Steps) -> Iterator[list[Pick]]:
        rows, kept = len(self._plan), self._kept
        planned = self._plan.epoch(epoch, self._seed if self._shuffle else None)
        firsts = np.cumsum([0, *map(len, kept)])
        for (row,) in steps:
            clips, repeats = planned.batch(row) if row < rows else ([], [])
            sources = (np.searchsorted(firsts, clips, side="right") - 1).tolist()
            picks = []
            for clip, source, repeat in zip(clips, sources, repeats, strict=True):
                number = int(kept[source][clip - firsts[source]])
                seed = f"{self._seed}/{epoch}/{source}/{number}/{repeat}".encode()
                picks.append(Pick(source, number, xxhash.xxh32_intdigest(seed)))
            yield picks

    def _stats(self) -> dict[str, float]:
        names = ("clips", "audio_seconds", "padding_seconds", "filler_batches", "skipped_clips")
        stats = dict.fromkeys(names, 0.0) | super()._stats()
        left_out = Counter({"clips_missing": 0, "clips_skipme": 0})
        for source, kept in zip(self._sources, self._kept, strict=True):
            left_out.update(source.table.counts)
            left_out["clips_filtered"] += len(source.table) - len(kept)
        padded = stats["audio_seconds"] + stats["padding_seconds"]
        return {**stats, "padding": stats["padding_seconds"] / (padded or 1), **left_out}

    def _warn_of_overlap(self, ranks: Ranks) -> None:
        """No two ranks fetch the same clip."""

    # A folder of WebDataset shards may grow. A NeMo set is fixed by its manifests.

    def _refresh(self) -> None:
        self._change_catalogs(lambda number, source: source.relisted())
        self._agreed = False

    def _return_to(self, saved: Identity) -> None:
        def earlier(number: int, source: WebDatasetSource) -> Catalog:
            state = saved.sources[number] if number < len(saved.sources) else {}
            name, shards = str(state.get("snapshot")), state.get("shards")
            if name == source.catalog.digest or not isinstance(shards, int):
                return source.catalog
            if found := snapshots.restore(source.catalog, source.storage, name, shards):
                _log.warning(
                    "%s has grown. Resuming on the %d shards of the state; call loader.refresh() "
                    "between epochs to take in the rest.",
                    *(source.name, shards),
                )
            return found or source.catalog

        self._change_catalogs(earlier)
        self._agreed = True  # Every rank loads the same state.

    def _agree_with_ranks(self) -> None:
        def agreed(number: int, source: WebDatasetSource) -> Catalog:
            if not source.catalog.growing:
                return source.catalog
            snapshot = agree(digest(source.locations), snapshots.encode(source.catalog))
            found = snapshots.select(source.catalog, snapshot)
            if not (found := found or snapshots.select(source.relisted(), snapshot)):
                raise DataError(
                    f"The ranks see different shards at {source.name}. Give them all the same "
                    "files; if these are being replaced, start again once that has ended."
                )
            return found

        if not self._agreed and can_agree():
            self._change_catalogs(agreed)
            self._agreed = True

    def _change_catalogs(self, choose: Callable[[int, WebDatasetSource], Catalog]) -> None:
        sources = list(self._sources)
        for number, source in enumerate(self._sources):
            if isinstance(source, WebDatasetSource):
                sources[number] = source.with_catalog(choose(number, source))
                if sources[number] is not source:
                    check_clips(sources[number], skip=self._policy.skips)
        if sources != self._sources:
            self._use(sources)


def _seconds(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not 0 < float(value) < 1e12:
        raise ValueError(f"{name} must be a finite number above 0, not {value}")
    return float(value)
