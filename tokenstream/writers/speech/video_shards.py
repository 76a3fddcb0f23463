"""The writer of codec shards, for many machines that add to one growing prefix."""

import math
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import TracebackType
from typing import Any

from tokenstream.arguments import whole_number
from tokenstream.catalog.listing import read_manifest
from tokenstream.errors import ExistsError
from tokenstream.formats.codec import CodecLayout
from tokenstream.formats.samples.decode import META_ARRAYS
from tokenstream.storage import Storage, urls
from tokenstream.writers.one_frame import OneFrameSeries
from tokenstream.writers.series import ShardSeries, StoredShard, check_options

UNLIMITED = 1 << 62  # a shard size at which a series never ends a shard by itself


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
        field: str = "xcodec2",
        codecs: Sequence[str] = ("xcodec2_fast",),
        sample_rate: int = 16_000,
        frame_rate: float = 50.0,
        one_frame: bool = False,
        level: int = 3,
        on_shard: Callable[[StoredShard], object] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        storage, self._url = Storage(storage_options), urls.normalize(url)
        self._videos_per_shard = whole_number(videos_per_shard, "videos_per_shard", 1)
        if not isinstance(field, str) or not field.isidentifier() or field in META_ARRAYS:
            raise ValueError(f"field must be a plain name such as 'xcodec2', not {field!r}")
        if not 0 < frame_rate < math.inf:
            raise ValueError(f"frame_rate must be above 0, not {frame_rate}")
        check_options("tar.zst", UNLIMITED, level)
        self._layout = CodecLayout(
            field,
            (codecs,) if isinstance(codecs, str) else tuple(map(str, codecs)),
            whole_number(sample_rate, "sample_rate", 1),
            float(frame_rate),
        )
        if (manifest := read_manifest(storage, self._url)) and not manifest.info.get("scanned"):
            raise ExistsError(
                f"{urls.redact(self._url)} holds a finished data set, whose readers would not see "
                "new shards. Choose another folder."
            )
        shared: dict[str, Any] = {"level": level, "on_shard": on_shard}
        self._one_frame = OneFrameSeries(storage, self._url, self._name, **shared)
        self._series = (
            self._one_frame
            if one_frame
            else ShardSeries(
                storage, self._url, self._name, shard_size=UNLIMITED, indexed=False, **shared
            )
        )
        self._shard_id: str | None = None
        self._videos: dict[str, dict[str, Any]] = {}
        self._state = "open"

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
        self._require_open()
        video = self._layout.video(video_id, segments, language, duration_s, usable_audio_s)
        if video_id in self._videos:
            raise ValueError(f"The video {video_id!r} is already in this shard. Add it only once.")
        with self._storing():
            for sample in video.samples:
                self._series.add(sample)
            self._videos[video_id] = video.entry
            if len(self._videos) >= self._videos_per_shard:
                self._end_shard()

    def flush(self) -> None:
        """End the current shard here, and wait until every video added so far is stored."""
        self._require_open()
        with self._storing():
            self._end_shard()
            self._series.flush()

    def close(self) -> None:
        if self._state != "closed":
            self.flush()
            self._stop("closed")

    def __enter__(self) -> "CodecShardWriter":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None or (self._state == "open" and issubclass(kind, Exception)):
            self.close()
        elif self._state == "open":
            self._stop("been interrupted")

    def _name(self, number: int = 0) -> str:
        # `secrets`, since machines that share a seed or a parent process must still differ.
        self._shard_id = self._shard_id or f"shard_{int(time.time())}_{secrets.token_hex(4)}"
        return self._shard_id

    def _end_shard(self) -> None:
        if videos := list(self._videos.values()):
            metadata = self._layout.manifest(self._name(), videos)
            if any(video["num_segments"] for video in videos):
                self._series.next_shard(metadata)
            else:  # A series of blocks stores no shard without a sample.
                self._series.flush()
                self._one_frame.next_shard(metadata)
            self._shard_id, self._videos = None, {}

    @contextmanager
    def _storing(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._stop("failed; only the shards that on_shard was told of are surely stored")
            raise

    def _stop(self, state: str) -> None:
        self._state = state
        self._series.abort()
        self._one_frame.abort()

    def _require_open(self) -> None:
        if self._state != "open":
            raise ValueError(f"The writer of {urls.redact(self._url)} has {self._state}.")
