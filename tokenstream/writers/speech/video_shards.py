"""Codec shards: `segments/<video_id>/<segment_idx>.npz` members, and then `manifest.json`.

Each npz holds the codes, with time on the last axis, and `_meta`, which is JSON as a uint8 array.
"""

import json
import math
import os
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np

from tokenstream.arguments import whole_number
from tokenstream.catalog.listing import read_manifest
from tokenstream.errors import ExistsError
from tokenstream.formats import layouts, npy
from tokenstream.formats.samples.decode import META_ARRAYS
from tokenstream.formats.samples.encode import EncodedSample, check_key, dump_json, encode_members
from tokenstream.storage import Storage, urls
from tokenstream.writers.series import ShardSeries, State, StoredShard
from tokenstream.writers.speech.token_files import narrow_codes


class CodecShardWriter:
    """Writes videos' audio tokens to `<url>/shard_<unix seconds>_<8 hex digits>.tar.zst`.

    Writers share nothing, so any number may add to one prefix. A shard holds whole videos, gets its
    name only when it is whole, and can be read from then on. If the `with` block raises an
    Exception, the videos added so far are still stored.

    Args:
        videos_per_shard: After how many videos a shard is stored.
        field: The name of the codes in each npz.
        codecs: Names to record in each shard's manifest.json, like `sample_rate`.
        frame_rate: Codes in a second, for segments that state no end.
        one_frame: One zstd frame for each shard, for readers that decompress in one shot. The
            default is a frame for each block, which needs a streaming reader.
        level: The zstd level.
        on_shard: Gets each shard's `url`, `size` and `keys` once it is safely stored. It is called
            in order, on the caller's thread, from within a later call to this writer.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        videos_per_shard: int = 100,
        field: str = layouts.CODEC_FIELD,
        codecs: Sequence[str] = ("xcodec2_fast",),
        sample_rate: int = 16_000,
        frame_rate: float = 50.0,
        one_frame: bool = False,
        level: int = 3,
        on_shard: Callable[[StoredShard], object] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        storage = Storage(storage_options)
        url = urls.normalize(url)
        self._videos_per_shard = whole_number(videos_per_shard, "videos_per_shard", 1)
        if not isinstance(field, str) or not field.isidentifier() or field in META_ARRAYS:
            raise ValueError(f"field must be a plain name such as 'xcodec2', not {field!r}")
        if not 0 < frame_rate < math.inf:
            raise ValueError(f"frame_rate must be above 0, not {frame_rate}")
        self._series = ShardSeries(
            storage,
            url,
            lambda _: f"{self._current_shard_id()}.tar.zst",
            level=level,
            indexed=False,
            one_frame=one_frame,
            on_shard=on_shard,
        )
        self._layout = CodecLayout(
            field,
            (codecs,) if isinstance(codecs, str) else tuple(map(str, codecs)),
            whole_number(sample_rate, "sample_rate", 1),
            float(frame_rate),
        )
        if (manifest := read_manifest(storage, url)) and not manifest.info.get("scanned"):
            raise ExistsError(
                f"{urls.redact(url)} holds a finished data set, whose readers would not see "
                "new shards. Choose another folder."
            )
        self._shard_id: str | None = None
        self._videos: dict[str, dict[str, Any]] = {}

    def add_video(
        self,
        video_id: str,
        segments: Iterable[Any],
        *,
        language: str = "und",
        duration_s: float | None = None,
        usable_audio_s: float | None = None,
    ) -> None:
        """Add all of a video's segments, or none: a video that is refused leaves no trace.

        Args:
            segments: Each is an integer array or tensor with time on the last axis; or a dict with
                that as "tokens" and any of "start_s", "end_s", "segment_idx", "num_chunks" and
                metadata of your own. By default a segment starts where the last one ended.
            duration_s: The whole video's. By default, the last segment's end.
            usable_audio_s: By default, the sum of the segments' durations.
        """
        self._series.require_open()
        video = self._layout.video(video_id, segments, language, duration_s, usable_audio_s)
        if video_id in self._videos:
            raise ValueError(f"The video {video_id!r} is already in this shard. Add it only once.")
        with self._series.stopping_on_error():
            for sample in video.samples:
                self._series.add(sample)
            self._videos[video_id] = video.entry
            if len(self._videos) >= self._videos_per_shard:
                self._end_shard()

    def flush(self) -> None:
        """End the current shard here, and wait until every video added so far is stored."""
        with self._series.stopping_on_error():
            self._end_shard()
            self._series.flush()

    def close(self) -> None:
        if self._series.state is not State.CLOSED:
            self.flush()
            self._series.close()

    def __enter__(self) -> "CodecShardWriter":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        is_open = self._series.state is State.OPEN
        if kind is None or (is_open and issubclass(kind, Exception)):
            self.close()
        else:
            self._series.stop(State.INTERRUPTED)

    def _current_shard_id(self) -> str:
        # `secrets`, since machines that share a seed or a parent process must still differ.
        self._shard_id = self._shard_id or f"shard_{int(time.time())}_{secrets.token_hex(4)}"
        return self._shard_id

    def _end_shard(self) -> None:
        if videos := list(self._videos.values()):
            self._series.next_shard(self._layout.manifest(self._current_shard_id(), videos))
            self._shard_id = None
            self._videos = {}


class Video(NamedTuple):
    samples: list[EncodedSample]
    entry: dict[str, Any]  # in the shard's manifest


@dataclass(frozen=True)
class CodecLayout:
    field: str = layouts.CODEC_FIELD
    codecs: tuple[str, ...] = ("xcodec2_fast",)
    sample_rate: int = 16_000
    frame_rate: float = 50.0

    def video(
        self,
        video_id: str,
        segments: Iterable[Any],
        language: str,
        duration_s: float | None = None,
        usable_audio_s: float | None = None,
    ) -> Video:
        for name, value in (("video_id", video_id), ("language", language)):
            if not isinstance(value, str):
                raise TypeError(f"{name} must be a string, not {value!r:.60}")
        if "/" in video_id:
            raise ValueError(f"video_id names one folder, so it may hold no '/': {video_id!r}")
        check_key(f"segments/{video_id}/0")
        if isinstance(segments, Mapping) or getattr(segments, "ndim", 2) < 2:
            raise TypeError(f"Video {video_id!r}: segments must be a list, even of one segment")
        samples: dict[str, EncodedSample] = {}
        metas: list[dict[str, Any]] = []
        for segment in segments:
            previous = metas[-1] if metas else None
            sample, meta = self._segment(segment, video_id, language, previous)
            if sample.info.key in samples:
                raise ValueError(f"Video {video_id!r} has two segments {meta['segment_idx']}")
            samples[sample.info.key] = sample
            metas.append(meta)
        if duration_s is None:
            duration_s = max((meta["end_s"] for meta in metas), default=0.0)
        if usable_audio_s is None:
            usable_audio_s = _rounded(sum(meta["duration_s"] for meta in metas))
        entry = {
            "video_id": video_id,
            "language": language,
            "duration_s": _seconds(duration_s, f"Video {video_id!r}: duration_s"),
            "usable_audio_s": _seconds(usable_audio_s, f"Video {video_id!r}: usable_audio_s"),
            "num_segments": len(samples),
        }
        return Video(list(samples.values()), entry)

    def manifest(self, shard_id: str, videos: Sequence[dict[str, Any]]) -> bytes:
        body = {
            "shard_id": shard_id,
            "codecs": list(self.codecs),
            "sample_rate": self.sample_rate,
            "video_count": len(videos),
            "total_segments": sum(video["num_segments"] for video in videos),
            "total_audio_s": sum(video["usable_audio_s"] for video in videos),
            "videos": list(videos),
        }
        return json.dumps(body, indent=2).encode()

    def _segment(
        self, segment: Any, video_id: str, language: str, previous: dict[str, Any] | None
    ) -> tuple[EncodedSample, dict[str, Any]]:
        given = dict(segment) if isinstance(segment, Mapping) else {self.field: segment}
        following = previous["segment_idx"] + 1 if previous else 0
        number = whole_number(given.pop("segment_idx", following), "segment_idx")
        key = f"segments/{video_id}/{number:06d}"
        name = self.field if self.field in given else "tokens"
        if name not in given:
            raise ValueError(f"{key}: a segment needs its codes as 'tokens', not {list(given)}")
        codes = narrow_codes(given.pop(name), f"{key}: the codes")
        start = given.pop("start_s", previous["end_s"] if previous else 0.0)
        start = _seconds(start, f"{key}: start_s")
        length = given.get("duration_s", codes.shape[-1] / self.frame_rate)
        end = _rounded(start + _seconds(length, f"{key}: duration_s"))
        end = _seconds(given.pop("end_s", end), f"{key}: end_s")
        if end < start:
            raise ValueError(f"{key}: end_s is {end}, before its start_s of {start}")
        meta = {
            "segment_idx": number,
            "start_s": start,
            "end_s": end,
            "duration_s": float(given.pop("duration_s", _rounded(end - start))),
            "num_chunks": 1,
            f"{self.field}_token_count": codes.shape[-1],
            "video_id": video_id,
            "language": language,
        }
        fixed = {name: meta[name] for name in ("video_id", f"{self.field}_token_count")}
        meta |= given | fixed
        text = np.frombuffer(dump_json(meta, key), np.uint8)
        data = npy.write_npz([(self.field, codes), ("_meta", text)])
        return encode_members(key, {"npz": data}), meta


def _seconds(value: Any, label: str) -> float:
    plain = value.item() if hasattr(value, "item") else value
    if not isinstance(plain, Real) or not 0 <= float(plain) < math.inf:
        raise ValueError(f"{label} must be a number of seconds from 0 up, not {value!r:.60}")
    return float(plain)


def _rounded(seconds: float) -> float:
    """Without the noise of float arithmetic, which would put 30 s outside a range up to 30."""
    return round(seconds, 9)
