"""Videos that were written twice, as when a writer that had stored them is started again."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain

from tokenstream.formats import layouts
from tokenstream.formats.index.table import RunTable

# A video's id, and the key of its first sample. A video that goes on in the next shard has
# another key there, and one that was written again has the same.
VideoStart = tuple[str, str]


def video_starts(tables: Iterable[RunTable]) -> list[VideoStart]:
    """Where each video starts, from the tables of one shard."""
    starts: list[VideoStart] = []
    for table in tables:
        if not starts and not any(layouts.VIDEO_ID in meta for meta in table.meta):
            break
        for key, meta in zip(table.keys, table.meta, strict=True):
            video = meta.get(layouts.VIDEO_ID)
            if video is not None and (not starts or starts[-1][0] != str(video)):
                starts.append((str(video), key))
    return starts


def decode_starts(text: str | bytes) -> list[VideoStart] | None:
    """From their JSON; or None, if that is damaged."""
    with suppress(ValueError, TypeError):
        return [(video, key) for video, key in json.loads(text)]
    return None


def repeated_videos(starts_by_shard: Iterable[Sequence[VideoStart]]) -> list[str]:
    counts = Counter(chain.from_iterable(starts_by_shard))
    return sorted({video for (video, _), count in counts.items() if count > 1})


def describe_repeats(videos: Sequence[str]) -> str:
    return (
        f"Videos that were written more than once, and so are read more than once: "
        f"{len(videos):,}, such as {videos[0]!r}. `tokenstream inspect --json` lists them."
    )
