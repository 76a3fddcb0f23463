"""What goes wrong as a folder grows: shards that its manifest lacks, and repeated videos."""

import json
import logging
from collections.abc import Sequence
from functools import partial

from tokenstream.catalog import videos
from tokenstream.catalog.catalog import Catalog
from tokenstream.catalog.listing import Shard, unlisted_files
from tokenstream.catalog.runs import RunReader
from tokenstream.catalog.skipping import SKIPPABLE
from tokenstream.runtime.threads import prefetch_map
from tokenstream.storage import Storage, urls
from tokenstream.storage.cache import derived

_log = logging.getLogger("tokenstream")


def warn_of_unlisted_and_repeated(
    name: str, locations: Sequence[str], storage: Storage, catalog: Catalog
) -> None:
    """Say what a reader of `catalog`, just opened from `locations`, misses or gets twice."""
    if unlisted := unlisted_files(locations, storage, catalog.shards):
        _log.warning(
            "%s: %d shards, such as %s, are not in the manifest, and so are left out. "
            "Run `tokenstream index` to add them.",
            *(name, len(unlisted), urls.redact(unlisted[0].url)),
        )
    if not catalog.growing:
        return
    shards = {shard.url: shard for shard in catalog.shards if not shard.pretokenized}.values()
    starts = prefetch_map(partial(_video_starts, RunReader(storage)), shards, threads=8)
    if repeated := videos.repeated_videos(starts):
        _log.warning("%s: %s", name, videos.describe_repeats(repeated))


def _video_starts(reader: RunReader, shard: Shard) -> list[videos.VideoStart]:
    """Kept in the cache, so that each look reads the indexes of the new shards alone."""
    name = f"videos/{shard.entry['index']}.json"
    starts = derived.find(name, videos.decode_starts)
    if starts is None:
        try:
            starts = videos.video_starts(reader.tables(shard))
        except SKIPPABLE:  # The reader raises or counts this when it gets there.
            return []
        derived.keep(name, json.dumps(starts).encode())
    return starts
