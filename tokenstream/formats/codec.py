"""Codec shards: `segments/<video_id>/<segment_idx>.npz` members, and then `manifest.json`.

Each npz holds the codes, with time on the last axis, and `_meta`, which is JSON as a uint8 array.
"""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from tokenstream.arguments import whole_number
from tokenstream.formats import npy
from tokenstream.formats.samples.encode import EncodedSample, check_key, dump_json, encode_members
from tokenstream.formats.token_files import narrow_codes


class Video(NamedTuple):
    samples: list[EncodedSample]
    entry: dict[str, Any]  # in the shard's manifest


@dataclass(frozen=True)
class CodecLayout:
    field: str = "xcodec2"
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
            sample, meta = self._segment(segment, video_id, language, metas[-1] if metas else None)
            if samples.setdefault(sample.info.key, sample) is not sample:
                raise ValueError(f"Video {video_id!r} has two segments {meta['segment_idx']}")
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
        if (name := self.field if self.field in given else "tokens") not in given:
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
        meta |= given | {name: meta[name] for name in ("video_id", f"{self.field}_token_count")}
        text = np.frombuffer(dump_json(meta, key), np.uint8)
        data = npy.write_npz([(self.field, codes), ("_meta", text)])
        return encode_members(key, {"npz": data}), meta


def _seconds(value: Any, what: str) -> float:
    plain = value.item() if hasattr(value, "item") else value
    if not isinstance(plain, Real) or not 0 <= float(plain) < math.inf:
        raise ValueError(f"{what} must be a number of seconds from 0 up, not {value!r:.60}")
    return float(plain)


def _rounded(seconds: float) -> float:
    """Without the noise of float arithmetic, which would put 30 s outside a range up to 30."""
    return round(seconds, 9)
