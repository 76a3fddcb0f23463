"""Finding the clips of a NeMo set, from its manifests and the indexes of its tars."""

from __future__ import annotations

import io
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tokenstream.audio.clips import AudioPlace, Clip, LeftOut
from tokenstream.audio.decode import measure
from tokenstream.audio.fetch import ClipReader
from tokenstream.audio.nemo import manifest as nemo
from tokenstream.audio.nemo.files import CorpusFiles, first_present, loose_candidates
from tokenstream.audio.nemo.pairing import Pairing
from tokenstream.catalog.catalog import Run
from tokenstream.catalog.filters import Filter
from tokenstream.catalog.listing import Shard
from tokenstream.catalog.runs import RunReader
from tokenstream.catalog.skipping import SKIPPABLE
from tokenstream.errors import DataError, NotFoundError
from tokenstream.formats import audio
from tokenstream.formats.index.table import RunTable
from tokenstream.storage import Storage, urls

MISSING = "clips_missing"

# Without a length from the header, an index holds the duration that the sample's JSON states.
# One that leaves less than this for a second is in another unit.
_FEWEST_BYTES_A_SECOND = 500


class Selection(NamedTuple):
    """What is taken from each line or sample."""

    text_field: str
    tags: dict[str, Any]
    filter: Filter

    def clip(
        self,
        key: str,
        fields: dict[str, Any],
        sound: AudioPlace | str,
        duration: float,
        *,
        offset: float = 0.0,
        to_end: bool,
        lists: Mapping[str, Any] | None = None,
    ) -> Clip | LeftOut:
        """`lists` are further fields, which only the filter sees."""
        tagged = fields | self.tags
        if self.filter and not self.filter.keeps(
            key, {**(lists or {}), **tagged}, "The audio source"
        ):
            return LeftOut("clips_filtered")
        try:
            channels = nemo.channels(tagged)
        except ValueError as error:
            raise DataError(f"The clip {key!r}: {error}") from None
        meta = {name: value for name, value in fields.items() if name != self.text_field}
        text = nemo.transcript(fields, self.text_field)
        return Clip(key, text, meta | self.tags, offset, duration, sound, to_end, channels)

    def clip_of_line(
        self, key: str, line: nemo.Line, sound: AudioPlace | str, duration: float
    ) -> Clip | LeftOut:
        to_end = line.duration is None
        return self.clip(key, line.fields, sound, duration, offset=line.offset, to_end=to_end)


class Sample(NamedTuple):
    """What an index says of a sample."""

    key: str
    meta: dict[str, Any]
    extensions: tuple[str, ...]
    audio: dict[str, AudioPlace]  # by extension

    @property
    def seconds(self) -> float:
        """The length of its first audio file, or 0 if the index does not tell it."""
        seconds, first = self.meta.get("duration"), next(iter(self.audio.values()))
        longest = first.size / _FEWEST_BYTES_A_SECOND
        return float(seconds) if isinstance(seconds, int | float) and 0 < seconds < longest else 0.0


def in_tars(
    storage: Storage, files: CorpusFiles, shards: Sequence[Shard | str], selection: Selection
) -> Iterator[Clip | LeftOut]:
    """`shards` has, for each tar, its index or the reason why it has none."""
    places, seconds = array("Q"), array("d")

    def names(number: int, shard: Shard | str) -> Iterator[str]:
        if isinstance(shard, str):
            return
        for run, table in enumerate(RunReader(storage).tables(shard)):
            for sample in samples_in(number, Run(shard, run), table):
                for extension, place in sample.audio.items():
                    places.extend(place)
                    seconds.append(sample.seconds if len(sample.audio) == 1 else 0.0)
                    yield f"{sample.key}.{extension}"

    pairing = Pairing(files, (names(*numbered) for numbered in enumerate(shards)))
    reader = ClipReader(storage, shards)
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
            if line.duration is None and not seconds[found]:
                try:
                    seconds[found] = measure(io.BytesIO(reader.read(place))) or 0.0
                except SKIPPABLE as error:
                    fault = f"{files.place(manifest, line)}: {line.path!r}: {error}"
                    yield LeftOut(MISSING, fault, watched=(files.tars[place.shard].url,))
                    continue
            if (duration := line.duration or seconds[found] - line.offset) > 0:
                yield selection.clip_of_line(key, line, place, duration)
            else:
                yield no_duration(f"{files.place(manifest, line)}: {line.path!r}")
    yield LeftOut("files_without_line", amount=pairing.unclaimed())


def in_loose_files(
    storage: Storage, files: CorpusFiles, selection: Selection
) -> Iterator[Clip | LeftOut]:
    for manifest, line in files.lines(storage):
        if line.skipped:
            yield LeftOut("clips_skipme")
            continue
        candidates = loose_candidates(files.manifests[manifest].url, line.path)
        url, duration = first_present(candidates), line.duration
        if url is None:
            url = candidates[0]
            yield LeftOut(MISSING, amount=0, watched=candidates)  # It may turn up in either place.
        if duration is None:
            try:
                with storage.open(url) as file:
                    duration = (measure(file) or 0.0) - line.offset
            except NotFoundError as error:
                fault = f"{files.place(manifest, line)}: {str(error).rstrip('.')}"
                yield LeftOut(MISSING, fault, watched=candidates)
                continue
        if duration > 0:
            yield selection.clip_of_line(urls.redact(line.path), line, url, duration)
        else:
            yield no_duration(f"{files.place(manifest, line)}: {urls.redact(url)}", candidates)


def samples_in(shard_number: int, run: Run, table: RunTable) -> Iterator[Sample]:
    run_start, _ = run.byte_range
    checksums = iter(table.member_checksum.tolist())
    for sample, block in enumerate(table.sample_block.tolist()):
        extensions, sounds = [], {}
        for extension, offset, size in table.sample_members(sample):
            checksum = next(checksums)
            extensions.append(extension)
            if is_audio(extension):
                sounds[extension] = AudioPlace(
                    shard=shard_number,
                    run=run.number,
                    checksum=checksum,
                    block_start=run_start + table.block_offset[block],
                    block_size=table.block_size[block],
                    block_plain_size=table.block_plain_size[block],
                    offset=offset,
                    size=size,
                )
        yield Sample(table.keys[sample], table.meta[sample], tuple(extensions), sounds)


def is_audio(extension: str) -> bool:
    return extension.rpartition(".")[2].lower() in audio.AUDIO_EXTENSIONS


def no_duration(what: str, watched: tuple[str, ...] = ()) -> LeftOut:
    fault = f"{what} is empty, or is not audio that soundfile can decode"
    return LeftOut(MISSING, fault, watched=watched)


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
