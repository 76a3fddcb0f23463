"""Finding the clips of a NeMo set or of WebDataset shards, from manifests and shard indexes."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tokenstream.audio.clips import AudioPlace, Clip, LeftOut
from tokenstream.audio.nemo import manifest as nemo
from tokenstream.audio.nemo.files import CorpusFiles, loose_url
from tokenstream.audio.nemo.pairing import Pairing
from tokenstream.catalog.catalog import Run
from tokenstream.catalog.filters import Filter
from tokenstream.catalog.listing import Shard
from tokenstream.catalog.runs import RunReader
from tokenstream.errors import NotFoundError
from tokenstream.formats import audio
from tokenstream.storage import Storage, urls

MISSING = "clips_missing"


class Selection(NamedTuple):
    """What is taken from each line or sample."""

    text_field: str
    tags: dict[str, Any]
    filter: Filter

    def clip(
        self,
        key: str,
        fields: dict[str, Any],
        offset: float,
        duration: float,
        sound: AudioPlace | str,
    ) -> Clip | LeftOut:
        if self.filter and not self.filter.keeps(key, fields | self.tags, "The audio source"):
            return LeftOut("clips_filtered")
        meta = {name: value for name, value in fields.items() if name != self.text_field}
        text = nemo.transcript(fields, self.text_field)
        return Clip(key, text, meta | self.tags, offset, duration, sound)


class _Sample(NamedTuple):
    key: str
    meta: dict[str, Any]
    audio: list[tuple[str, AudioPlace]]  # by extension


def in_tars(
    storage: Storage, files: CorpusFiles, shards: Sequence[Shard | str], selection: Selection
) -> Iterator[Clip | LeftOut]:
    """`shards` has, for each tar, its index or the reason why it has none."""
    places, seconds = array("Q"), array("d")

    def names(number: int, shard: Shard | str) -> Iterator[str]:
        for sample in () if isinstance(shard, str) else _samples(storage, number, shard):
            for extension, place in sample.audio:
                places.extend(place)
                seconds.append(_header_seconds(sample) if len(sample.audio) == 1 else 0.0)
                yield f"{sample.key}.{extension}"

    pairing = Pairing(files, (names(*numbered) for numbered in enumerate(shards)))
    width = len(AudioPlace._fields)
    for manifest, line in files.lines(storage):
        if line.skipped:
            yield LeftOut("clips_skipme")
        elif (found := pairing.find(manifest, line)) is None:
            cause = _absence(files, shards, pairing.expected_tar(manifest, line), line)
            yield LeftOut(MISSING, f"{files.place(manifest, line)}: {line.path!r} {cause}")
        else:
            place = AudioPlace(*places[found * width : (found + 1) * width])
            key = line.path
            if pairing.names_repeat:
                key = f"{urls.name(files.tars[place.shard].url).partition('.')[0]}/{key}"
            if (duration := line.duration or seconds[found] - line.offset) > 0:
                yield selection.clip(key, line.fields, line.offset, duration, place)
            else:
                yield _no_duration(f"{files.place(manifest, line)}: {line.path!r}")
    yield LeftOut("files_without_line", amount=pairing.unclaimed())


def in_loose_files(
    storage: Storage, files: CorpusFiles, selection: Selection
) -> Iterator[Clip | LeftOut]:
    for manifest, line in files.lines(storage):
        if line.skipped:
            yield LeftOut("clips_skipme")
            continue
        url, duration = loose_url(files.manifests[manifest].url, line.path), line.duration
        if duration is None:
            try:
                with storage.open(url) as file:
                    duration = (audio.header_duration(file) or 0.0) - line.offset
            except NotFoundError as error:
                yield LeftOut(MISSING, f"{files.place(manifest, line)}: {str(error).rstrip('.')}")
                continue
        if duration > 0:
            yield selection.clip(urls.redact(line.path), line.fields, line.offset, duration, url)
        else:
            yield _no_duration(f"{files.place(manifest, line)}: {urls.redact(url)}")


def in_webdataset(
    storage: Storage, shards: Sequence[Shard], selection: Selection
) -> Iterator[Clip | LeftOut]:
    for number, shard in enumerate(shards):
        for sample in _samples(storage, number, shard):
            what = f"{urls.redact(shard.url)}: the sample {sample.key!r}"
            if not sample.audio:
                yield LeftOut(MISSING, f"{what} has no audio file")
            elif not (seconds := _header_seconds(sample)):
                yield _no_duration(what)
            else:
                if isinstance(text := sample.meta.get("text"), str):
                    sample.meta["text"] = text.rstrip("\r\n")
                yield selection.clip(sample.key, sample.meta, 0.0, seconds, sample.audio[0][1])
                if others := len(sample.audio) - 1:
                    yield LeftOut("files_after_the_first", amount=others)


def _samples(storage: Storage, number: int, shard: Shard) -> Iterator[_Sample]:
    for run, table in enumerate(RunReader(storage).tables(shard)):
        run_start, _ = Run(shard, run).byte_range
        checksums = iter(table.member_checksum.tolist())
        for sample, block in enumerate(table.sample_block.tolist()):
            sounds = []
            for extension, offset, size in table.sample_members(sample):
                checksum = next(checksums)
                if _is_audio(extension):
                    place = AudioPlace(
                        shard=number,
                        run=run,
                        checksum=checksum,
                        block_start=run_start + table.block_offset[block],
                        block_size=table.block_size[block],
                        block_plain_size=table.block_plain_size[block],
                        offset=offset,
                        size=size,
                    )
                    sounds.append((extension, place))
            yield _Sample(table.keys[sample], table.meta[sample], sounds)


def _is_audio(extension: str) -> bool:
    return extension.rpartition(".")[2].lower() in audio.AUDIO_EXTENSIONS


def _header_seconds(sample: _Sample) -> float:
    seconds = sample.meta.get("duration")
    return float(seconds) if isinstance(seconds, int | float) and 0 < seconds < math.inf else 0.0


def _no_duration(what: str) -> LeftOut:
    return LeftOut(MISSING, f"{what} is empty, or is not audio that soundfile can decode")


def _absence(
    files: CorpusFiles, shards: Sequence[Shard | str], tar: int | None, line: nemo.Line
) -> str:
    if tar is not None:
        cause = f"is not in {urls.redact(files.tars[tar].url)}"
        return f"{cause} ({shards[tar]})" if isinstance(shards[tar], str) else cause
    cause = f"is in none of the {len(shards)} tars, such as {urls.redact(files.tars[0].url)}"
    if line.shard_id is not None:
        return f"{cause}, and none of them has the line's shard_id, {line.shard_id}"
    return next((f"{cause} ({shard})" for shard in shards if isinstance(shard, str)), cause)
