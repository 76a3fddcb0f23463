"""What one task of `convert` writes, in each layout."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from tokenstream.catalog.filters import Filter
from tokenstream.catalog.scanning import scan
from tokenstream.errors import DataError
from tokenstream.formats import layouts
from tokenstream.formats.index.manifest import ShardEntry, index_name
from tokenstream.formats.samples.encode import (
    Sample,
    dump_json,
    encode_members,
    encode_tokens,
)
from tokenstream.storage import FileInfo, urls
from tokenstream.tools.convert.inputs import Document, DocumentReader, Items, Samples
from tokenstream.writers.jobs import Result
from tokenstream.writers.packed_json import ROWS_PER_SHARD, Row, pack_sequences, row_key
from tokenstream.writers.place import Place
from tokenstream.writers.series import ShardSeries, StoredShard
from tokenstream.writers.speech.video_shards import CodecLayout


class NeighbourKeys:
    """A key may recur in a tar, but not twice in a row, as a, b, a would be once b is left out."""

    def __init__(self) -> None:
        self.renamed = 0
        self._last: str | None = None

    def apart(self, key: str) -> str:
        if key == self._last:
            key += "-2"
            self.renamed += 1
        self._last = key
        return key


@dataclass(frozen=True)
class Converter:
    place: Place
    layout: str
    format: str
    one_frame: bool
    keeps: Filter
    reader: DocumentReader | None  # None copies the samples as they are
    seq_len: int
    eos_id: int | None
    bos_id: int | None

    def write_shard(self, number: int, items: Items) -> Result:
        """One shard for the task's inputs, which are one tar or many loose files."""
        samples = Samples(self.place.storage, items, self.keeps)
        shard_id = f"shard-{number:05d}"
        videos: list[dict[str, Any]] = []
        stored: list[StoredShard] = []
        keys = NeighbourKeys()
        series = ShardSeries(
            self.place.storage,
            self.place.url,
            lambda _: f"{shard_id}.{self.format}",
            format=self.format,
            guard=self.place.owner.check,
            one_frame=self.one_frame,
            on_shard=stored.append,
        )
        try:
            with series:
                for sample in self._encoded(samples, keys, videos):
                    series.add(sample)
                if videos:
                    series.next_shard(CodecLayout().manifest(shard_id, videos))
                elif self.layout == "samples":
                    series.next_shard(samples.metadata)
        except (ValueError, TypeError) as error:
            raise _unfit(items, self.layout, error) from None
        shards = [self._index(shard) for shard in stored] if self.one_frame else series.entries
        return {"shards": shards, "read": samples.count, "renamed": keys.renamed}

    def count_rows(self, number: int, items: Items) -> Result:
        """A packed shard's number is in its keys, so rows are counted before any is written."""
        samples = Samples(self.place.storage, items, self.keeps)
        return {"rows": sum(1 for _ in self._rows(samples, items))}

    def write_rows(self, number: int, work: tuple[Items, int]) -> Result:
        items, first = work
        samples = Samples(self.place.storage, items, self.keeps)
        series = ShardSeries(
            self.place.storage,
            self.place.url,
            lambda shard: f"shard-{first + shard:05d}.{self.format}",
            format=self.format,
            guard=self.place.owner.check,
        )
        with series:
            for count, row in enumerate(self._rows(samples, items)):
                shard, place = divmod(count, ROWS_PER_SHARD)
                if not place:
                    series.next_shard()
                key = row_key(first + shard, place)
                series.add(encode_members(key, {"json": dump_json(row, key)}))
        return {"shards": series.entries, "read": samples.count}

    def _index(self, shard: StoredShard) -> ShardEntry:
        entry, index = scan(
            self.place.storage, FileInfo(shard.url, shard.size, ""), check_order=False
        )
        self.place.write(index_name(entry), [index])
        return entry

    def _documents(self, samples: Samples) -> Iterator[Document]:
        assert self.reader is not None
        for sample in samples:
            for document in self.reader.documents(sample):
                if document.mask is not None and self.layout != "tokens":
                    raise DataError(
                        f"{document.label}: {document.key!r} has a loss mask, which the layout "
                        f"{self.layout!r} cannot hold. Use the layout 'tokens', or drop the masks "
                        "with Source(..., mask_field=None)."
                    )
                yield document

    def _encoded(
        self, samples: Samples, keys: NeighbourKeys, videos: list[dict[str, Any]]
    ) -> Iterator[Sample]:
        if self.layout == "samples":
            for sample in samples:
                yield encode_members(keys.apart(sample.key), sample.members)
        elif self.layout == "tokens":
            for key, tokens, mask, meta, _ in self._documents(samples):
                yield encode_tokens(keys.apart(key), tokens, loss_mask=mask, meta=meta or None)
        else:
            seen = set()
            for video_id, group in groupby(self._documents(samples), _video_id):
                if video_id in seen:
                    raise ValueError(f"the segments of the video {video_id!r} are not neighbours")
                seen.add(video_id)
                segments = [
                    {**document.meta, layouts.CODEC_FIELD: document.tokens} for document in group
                ]
                language = segments[0].get("language") or segments[0].get("lang") or "und"
                video = CodecLayout().video(video_id, segments, str(language))
                videos.append(video.entry)
                yield from video.samples

    def _rows(self, samples: Samples, items: Items) -> Iterator[Row]:
        # Documents from packed rows still have their EOS.
        repacked = self.reader is not None and self.reader.prepacked
        eos_id = self.eos_id or 0
        start = [] if self.bos_id is None or repacked else [self.bos_id]
        documents = (
            np.concatenate([np.array(start, np.int64), _one_row(document)], dtype=np.int64)
            for document in self._documents(samples)
        )
        try:
            yield from pack_sequences(
                documents, self.seq_len, eos_id=None if repacked else eos_id, pad_id=eos_id
            )
        except (ValueError, TypeError) as error:
            raise _unfit(items, self.layout, error) from None


def _video_id(document: Document) -> str:
    return str(document.meta.get(layouts.VIDEO_ID, document.key.replace("/", "_")))


def _one_row(document: Document) -> Any:
    if document.tokens.size != document.tokens.shape[-1]:
        raise DataError(
            f"{document.label}: {document.key!r} has the shape {document.tokens.shape}, and a "
            "packed row has one axis. Use the layout 'tokens', and pack with PackedDataset."
        )
    return document.tokens.reshape(-1)


def _unfit(items: Items, layout: str, error: Exception) -> DataError:
    more = f" and {len(items) - 1} more" if len(items) > 1 else ""
    return DataError(f"{urls.redact(items[0].url)}{more} cannot be written as {layout!r}: {error}")
