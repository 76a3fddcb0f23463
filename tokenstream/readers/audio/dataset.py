"""Audio clips in batches of like duration, as one stream that any number of ranks can share."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal

from tokenstream.arguments import optional_count, whole_number
from tokenstream.audio.decode import HIGHEST_RATE
from tokenstream.audio.sources import open_clips
from tokenstream.catalog.mixture import Mix
from tokenstream.catalog.skipping import DEFAULT_MAX_SKIPPED, SkipPolicy
from tokenstream.catalog.source import Location, Source
from tokenstream.errors import require
from tokenstream.readers.audio.assembly import Recipe, Transform
from tokenstream.readers.audio.batch import AudioBatch
from tokenstream.readers.audio.stream import AudioOptions, AudioStream
from tokenstream.readers.dataset import StreamDataset
from tokenstream.readers.ranks import RankFinder
from tokenstream.readers.reader import Reader
from tokenstream.runtime.counters import Counters
from tokenstream.text.tokenizer import load_encoder

_MOST_THREADS = 1024
_log = logging.getLogger("tokenstream")


class AudioDataset(StreamDataset[AudioBatch]):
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
        require("soundfile", "audio")
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of (samples, seed), not {transform!r}")
        ranks, counters = RankFinder(rank, world_size, process_group), Counters()
        has_longest = max_duration not in (None, math.inf)
        options = AudioOptions(
            batch_seconds=_seconds(batch_seconds, "batch_seconds"),
            min_duration=_seconds(min_duration, "min_duration") if min_duration else None,
            max_duration=_seconds(max_duration, "max_duration") if has_longest else None,
            epoch_clips=optional_count(epoch_clips, "epoch_clips"),
            shuffle=bool(shuffle),
            seed=whole_number(seed, "seed", -(2**63)),
            recipe=Recipe(
                sample_rate=_within(sample_rate, "sample_rate", 1, HIGHEST_RATE),
                encoder=None if tokenizer is None else load_encoder(tokenizer),
                transform=transform,
                pad_id=_within(pad_id, "pad_id", -(2**63), 2**63 - 1),
                threads=None if threads is None else _within(threads, "threads", 1, _MOST_THREADS),
            ),
            policy=SkipPolicy(on_error, max_skipped, counters, "clips"),
            counters=counters,
        )
        sources, weights = open_clips(
            source,
            {"manifest": manifest, "tars": tars, "input_cfg": input_cfg},
            text_field=text_field,
            policy=options.policy,
            storage_options=storage_options,
            counters=counters,
        )
        stream = AudioStream(options, sources, weights)
        super().__init__(
            Reader(stream, batch_size=1, drop_last=drop_last, ranks=ranks, counters=counters)
        )
        if len(sources) > 1:
            for line in self.summary():
                _log.info("%(name)s: %(share).3f of the clips, %(repeats).2f times an epoch", line)

    def summary(self) -> list[dict[str, Any]]:
        """For each source: its `name`, `clips`, `hours`, `share` of an epoch's clips, and
        `repeats`, which is how many times an epoch reads it.
        """
        return self._stream_reader.stream.summary()


def _within(value: object, name: str, least: int, most: int) -> int:
    if (number := whole_number(value, name, least)) > most:
        raise ValueError(f"{name} is {number:,}, over the limit of {most:,}")
    return number


def _seconds(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if value <= 0 or not value < 1e12:
        raise ValueError(
            f"{name} must be a finite number above 0 and under the limit of 1e12, not {value}"
        )
    return float(value)
