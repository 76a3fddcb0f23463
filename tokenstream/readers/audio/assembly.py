"""From planned clips to batches: fetching ahead, decoding on threads, and padding."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from tokenstream.audio.clips import Clip
from tokenstream.audio.decode import Samples, decode
from tokenstream.audio.fetch import ClipReader
from tokenstream.audio.memory_file import MemoryFile
from tokenstream.audio.sources import ClipSource
from tokenstream.catalog.skipping import SkipPolicy
from tokenstream.errors import DataError, NotFoundError
from tokenstream.readers.audio.batch import AudioBatch
from tokenstream.readers.base import worker_slot
from tokenstream.runtime import memory
from tokenstream.runtime.counters import Counters
from tokenstream.runtime.threads import ThreadPool, prefetch_map, usable_cores
from tokenstream.storage import urls
from tokenstream.text.tokenizer import Encoder

Transform = Callable[[Samples, int], Any]

_MOST_DECODING_THREADS = 8
_FETCHING_THREADS = 32
_TIE_SECONDS = 0.005  # Manifests round durations, so the longest file may be any of a few.


class Pick(NamedTuple):
    source: int
    clip: int
    seed: int  # for the transform


@dataclass(frozen=True, kw_only=True)
class Recipe:
    sample_rate: int
    encoder: Encoder | None
    transform: Transform | None
    pad_id: int
    threads: int | None


class _Wanted(NamedTuple):
    pick: Pick
    clip: Clip
    fetched: Future[bytes | None] | None


class AudioAssembler:
    """Makes one pass's batches. Each decoding thread makes a whole batch at a time."""

    def __init__(
        self, sources: Sequence[ClipSource], recipe: Recipe, policy: SkipPolicy, counters: Counters
    ) -> None:
        self._sources, self._recipe = sources, recipe
        self._policy, self._counters = policy, counters
        self._readers = [ClipReader(source.storage, source.shards) for source in sources]
        self._memory = memory.Pool()

    def batches(self, planned: Iterable[list[Pick]]) -> Generator[AudioBatch, None, None]:
        threads = self._recipe.threads or _default_threads()
        with closing(ThreadPool(_FETCHING_THREADS, "fetch")) as fetchers:
            wanted = ([self._want(pick, fetchers) for pick in picks] for picks in planned)
            made = prefetch_map(self._make, wanted, threads=threads, ahead=threads + 2)
            with closing(made):
                for batch, padding in made:
                    self._count(batch, padding)
                    yield self._with_tokens(batch)

    def _want(self, pick: Pick, fetchers: ThreadPool) -> _Wanted:
        clip = self._sources[pick.source].table.clip(pick.clip)
        reader = self._readers[pick.source]
        remote = not urls.is_local(reader.url(clip))
        return _Wanted(pick, clip, fetchers.submit(reader.fetch, clip) if remote else None)

    def _make(self, wanted: list[_Wanted]) -> tuple[AudioBatch, int]:
        """A batch, and how many of its samples are padding."""
        with closing(MemoryFile()) as through:
            audio, loaded = self._load_into_rows(wanted, through)
        clips = [one.clip for one, sound in zip(wanted, loaded, strict=True) if sound is not None]
        sounds = [sound for sound in loaded if sound is not None]
        if not sounds:  # Filler is a second of silence, since models divide by lengths.
            sounds = [np.zeros(self._recipe.sample_rate, np.float32)]
        lengths = [len(sound) for sound in sounds]
        if len(clips) < len(wanted) or audio.shape != (len(sounds), max(lengths)):
            audio = self._memory.empty((len(sounds), max(lengths)), np.float32)
        for row, sound in zip(audio, sounds, strict=True):
            row[: len(sound)] = sound  # This costs nothing when it is there already.
            row[len(sound) :] = 0
        batch = AudioBatch(
            audio=torch.from_numpy(audio),
            audio_lengths=torch.from_numpy(np.array(lengths, np.int64)),
            weights=torch.from_numpy(np.full(len(lengths), bool(clips), np.float32)),
            text=[clip.text or "" for clip in clips] or [""],
            sample_keys=[clip.key for clip in clips] or [""],
            meta=[clip.meta for clip in clips] or [{}],
        )
        return batch, audio.size - sum(lengths)

    def _load_into_rows(
        self, wanted: list[_Wanted], through: MemoryFile
    ) -> tuple[Samples, list[Samples | None]]:
        """The longest clips tell the batch's likely width, and the rest are decoded in place."""
        longest = max((one.clip.duration for one in wanted), default=0.0)
        first = {
            row: self._load(one, None, through)
            for row, one in enumerate(wanted)
            if one.clip.duration >= longest - _TIE_SECONDS or self._recipe.transform
        }
        width = max((len(sound) for sound in first.values() if sound is not None), default=0)
        audio = self._memory.empty((len(wanted), width), np.float32)
        loaded = [
            first[row] if row in first else self._load(one, audio[row], through)
            for row, one in enumerate(wanted)
        ]
        return audio, loaded

    def _load(self, wanted: _Wanted, room: Samples | None, through: MemoryFile) -> Samples | None:
        pick, clip, fetched = wanted
        reader, rate = self._readers[pick.source], self._recipe.sample_rate
        duration = None if clip.to_end else clip.duration
        try:
            if fetched and (data := fetched.result()) is not None:
                samples = decode(data, rate, clip.offset, duration, room, clip.channels, through)
            else:
                with reader.open(clip) as file:
                    samples = decode(
                        file, rate, clip.offset, duration, room, clip.channels, through
                    )
        except (DataError, NotFoundError) as error:
            self._policy.handle(self._explained(error, clip, reader), (pick.source, pick.clip))
            return None
        if self._recipe.transform is None:
            return samples
        changed = self._recipe.transform(samples, pick.seed)
        changed = changed.numpy(force=True) if torch.is_tensor(changed) else np.asarray(changed)
        if changed.ndim != 1 or changed.dtype.kind != "f":
            raise TypeError(
                "transform must return samples as floats on one axis. For "
                f"{clip.key!r} it gave {changed.dtype} of the shape {changed.shape}."
            )
        return changed.astype(np.float32, copy=False)

    def _explained(self, error: Exception, clip: Clip, reader: ClipReader) -> Exception:
        label = urls.redact(reader.url(clip))
        message = f"The clip {clip.key!r} in {label}: {str(error).rstrip('.')}."
        if isinstance(clip.audio, str) and isinstance(error, NotFoundError):
            message = f"{label} does not exist. If the manifest's audio is tarred, give its tars."
        if not self._policy.skips:
            message += " To pass over such clips, use on_error='skip'."
        return type(error)(message)

    def _with_tokens(self, batch: AudioBatch) -> AudioBatch:
        """Not on the decoding threads, since few tokenizers promise to be thread-safe."""
        encoder = self._recipe.encoder
        if encoder is None:
            return batch
        ids = [np.empty(0, np.int64)] if _is_filler(batch) else encoder.encode(batch.text)
        lengths = np.array([len(row) for row in ids], np.int64)
        tokens = np.full((len(ids), max(1, lengths.max())), self._recipe.pad_id, np.int64)
        for row, its_ids in zip(tokens, ids, strict=True):
            row[: len(its_ids)] = its_ids
        batch.tokens = torch.from_numpy(tokens)
        batch.token_lengths = torch.from_numpy(lengths)
        return batch

    def _count(self, batch: AudioBatch, padding: int) -> None:
        if _is_filler(batch):
            self._counters.add("filler_batches")
            return
        rate = self._recipe.sample_rate
        self._counters.add("clips", len(batch.text))
        self._counters.add("audio_seconds", (batch.audio.numel() - padding) / rate)
        self._counters.add("padding_seconds", padding / rate)


def _is_filler(batch: AudioBatch) -> bool:
    return not batch.weights[0]


def _default_threads() -> int:
    """The cores, shared among this machine's ranks and their workers."""
    processes = worker_slot()[1] * int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return max(1, min(_MOST_DECODING_THREADS, usable_cores() // processes))
