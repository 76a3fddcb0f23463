"""Repack NeMo manifests and their audio as a tarred set that both of NeMo's loaders read."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenstream.arguments import whole_number
from tokenstream.audio.nemo.files import CorpusFiles, describe, find_files
from tokenstream.audio.nemo.manifest import manifest_name, tar_name
from tokenstream.errors import DataError, require
from tokenstream.formats.index.manifest import MARKER_NAME, checksum, digest
from tokenstream.runtime.processes import FanOut
from tokenstream.runtime.progress import progress_bar
from tokenstream.storage import Storage, urls
from tokenstream.tools.repack import layout, record
from tokenstream.tools.repack.plan import PlannedShard, RepackPlan
from tokenstream.tools.repack.sources import Contents, list_audio, read_samples, tar_size
from tokenstream.writers.jobs import Job, Result, Task
from tokenstream.writers.place import Place
from tokenstream.writers.series import ShardSeries

_STAGE = "copy"

_log = logging.getLogger("tokenstream")


@dataclass(frozen=True, kw_only=True)
class RepackResult:
    shards: int
    shards_reused: int  # finished by an earlier run
    clips: int  # manifest lines written
    seconds: float
    bytes: int
    skipped: int  # lines marked _skipme
    unlisted: int  # files in the tars that no line to be kept names
    missing: int  # lines whose audio is missing, short or unreadable
    report: str | None  # the file that lists those
    config: str  # the NeMo config snippet


@dataclass
class _Shards:
    """The shards to write. Each is made again when it is needed, as all can outgrow memory."""

    at: Callable[[int], PlannedShard]
    digests: list[str]
    tar_sizes: list[int]
    clips: int = 0
    seconds: float = 0.0

    def __len__(self) -> int:
        return len(self.digests)

    def begin_with(self, digests: list[str]) -> bool:
        return self.digests[: len(digests)] == digests


def repack(
    out: str | os.PathLike[str],
    *,
    input_cfg: Any = None,
    manifest: Any = None,
    tars: Any = None,
    num_shards: int | None = None,
    max_shards: int | None = None,
    allow_missing: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    cluster: str | None = None,
    progress: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> RepackResult:
    """Copy the audio of `input_cfg`, or of `manifest` with `tars` or loose files, to `out`.

    Each source tar becomes one shard, unless `num_shards` asks for that many with equal clip
    counts. `max_shards` stops after the first few. Running again continues an interrupted job.

    Lines whose audio is missing or short go in a report, and raise DataError before anything is
    copied, unless `allow_missing` is set.
    """
    fan_out = FanOut(workers=workers, executor=executor, cluster=cluster)
    for name, value in (("num_shards", num_shards), ("max_shards", max_shards)):
        if value is not None:
            whole_number(value, name, minimum=1)
    require("soundfile", "audio")
    storage = Storage(storage_options)
    group = describe(storage, manifest=manifest, tars=tars, input_cfg=input_cfg)
    if group.is_weighted():
        _log.warning("Weights are not applied: the repacked set holds each clip once.")
    corpora = [
        (find_files(storage, c), tags, c.text_field or "text") for c, tags in group.corpora()
    ]
    inputs = [file for files, _, _ in corpora for file in (*files.manifests, *files.tars)]
    job = Job(storage, urls.normalize(out), fan_out, layout.NEMO_SET)

    with job.exclusive(), tempfile.TemporaryFile() as spool:
        # Planning reads every source, so whatever can be refused without a plan is refused first.
        recorded = record.read_record(job.folder)
        found = job.folder.root.sizes()
        layout.check_suitable(job.folder, found, (file.url for file in inputs))
        if (ours := _own_files(found)) and recorded is None and not overwrite:
            raise job.folder.refusal(f"already holds {ours[0]}")

        plan = RepackPlan(storage, partial(_list_sources, storage, job.fan_out, progress), spool)
        _gather(plan, corpora, None if num_shards else max_shards)
        if plan.faults and not (allow_missing and len(plan)):
            raise _missing_audio(plan, layout.write_report(job.folder, plan.faults))
        if not len(plan):
            raise DataError(f"{urls.redact(inputs[0].url)} has no lines to repack.")
        versions = {file.url: file.version for file in inputs}
        shards = _cut(plan, num_shards, max_shards, versions, numbered=False)
        may_continue = MARKER_NAME in found or not overwrite
        if recorded and may_continue and not shards.begin_with(recorded):
            # A set that release 0.1 began is continued with its names.
            numbered = _cut(plan, num_shards, max_shards, versions, numbered=True)
            shards = numbered if numbered.begin_with(recorded) else shards
        reused = _write(job, shards, recorded, overwrite=overwrite, progress=progress)
        report = layout.write_report(job.folder, plan.faults)
    return RepackResult(
        shards=len(shards),
        shards_reused=reused,
        clips=shards.clips,
        seconds=shards.seconds,
        bytes=sum(shards.tar_sizes),
        skipped=plan.skipped,
        unlisted=plan.unlisted,
        missing=len(plan.faults),
        report=report,
        config=urls.redact(job.folder.root.url_of(layout.SNIPPET_NAME)),
    )


def _own_files(found: Mapping[str, int]) -> list[str]:
    return [name for name in found if layout.NEMO_SET.own.fullmatch(name)]


def _list_sources(
    storage: Storage, fan_out: FanOut, progress: bool, sources: Sequence[str | Sequence[str]]
) -> list[Contents]:
    found = {}
    results = fan_out.map(partial(list_audio, storage), sources)
    with progress_bar("listing", len(sources), show=progress) as advance, closing(results):
        for number, contents in results:
            found[number] = contents
            advance(1)
    return [found[number] for number in range(len(sources))]


def _gather(
    plan: RepackPlan, corpora: list[tuple[CorpusFiles, dict[str, Any], str]], max_shards: int | None
) -> None:
    for files, tags, text_field in corpora:
        if max_shards is not None and plan.homes >= max_shards:
            break
        if files.tars:
            most_tars = None if max_shards is None else max_shards - plan.homes
            plan.add_tarred(files, tags, text_field, most_tars)
        else:
            plan.add_loose(files, tags, text_field)
    if plan.without_text:
        _log.warning(
            "%d lines have no 'text', and get an empty one. If it is in another field, name that "
            "with text_field in input_cfg.",
            plan.without_text,
        )


def _missing_audio(plan: RepackPlan, report: str | None) -> DataError:
    first = plan.faults[0]
    in_source = f" in {first['source']}" if first["source"] else ""
    if len(plan):
        remedy = "Mend them, or leave them out with allow_missing=True (--allow-missing)."
    else:
        remedy = "Check that the audio is there, and give tars if it is tarred."
    return DataError(
        f"The audio of {len(plan.faults):,} of {len(plan.faults) + len(plan):,} lines is missing, "
        f"short or unreadable, so nothing was copied. The first is {first['audio_filepath']!r} "
        f"({first['manifest']}){in_source}: {first['cause']}. {report} lists them all. " + remedy
    )


def _cut(
    plan: RepackPlan,
    num_shards: int | None,
    max_shards: int | None,
    versions: Mapping[str, object],
    *,
    numbered: bool,
) -> _Shards:
    count, shard_at = plan.shards(num_shards, numbered=numbered)
    shards = _Shards(shard_at, digests=[], tar_sizes=[])
    for number in range(min(count, max_shards or count)):
        shard = shard_at(number)
        sources = [
            (urls.redact(url), versions.get(url), compressed, offset, size, name)
            for url, compressed, offset, size, name in shard.copies
        ]
        shards.digests.append(digest([sources, checksum(shard.manifest)]))
        shards.tar_sizes.append(tar_size(shard.copies))
        shards.clips += shard.clips
        shards.seconds += shard.seconds
    return shards


def _write(
    job: Job, shards: _Shards, recorded: list[str] | None, *, overwrite: bool, progress: bool
) -> int:
    """Returns how many shards an earlier run had finished."""
    folder = job.folder
    found = folder.root.sizes()
    if not _own_files(found) and record.was_interrupted_without_receipts(folder):
        recorded = []  # That run wrote nothing, perhaps not even its record.
    # A run may extend one that `max_shards` stopped.
    continues = recorded is not None and shards.begin_with(recorded)
    if _own_files(found) and not continues and not overwrite:
        raise folder.refusal("holds a repack of other inputs, or with other options")
    # With overwrite, a finished set is made anew, but an interrupted one is still continued.
    extend = continues and (MARKER_NAME in found or not overwrite)
    done = []
    if extend and recorded:
        done = record.done_without_receipts(folder, found, recorded, shards.tar_sizes)

    manifests = (shards.at(number).manifest for number in range(len(shards)))
    last_files = layout.last_files(folder, manifests, len(shards))
    if len(done) == len(shards):
        # An index of the set stays. The snippet is rewritten, as the set may move.
        folder.refresh(last_files)
        return len(done)

    job.adopt(_STAGE, done)
    identity = digest(["repack", shards.digests])
    with job.claiming(identity, overwrite=overwrite, extend=extend) as place:
        record.write_record(place, shards.digests)
        tasks = (
            Task(shards.at(number), shards.digests[number], shards.tar_sizes[number])
            for number in range(len(shards))
        )
        with progress_bar("copying", sum(shards.tar_sizes), show=progress) as advance:
            results = job.run(_STAGE, partial(_copy, place), tasks, advance)
        files = {name: size for result in results for name, size in result["files"].items()}
        job.finish_with(files, last_files)
    return job.tasks_reused


def _copy(place: Place, number: int, shard: PlannedShard) -> Result:
    tar, manifest = tar_name(number), manifest_name(number)
    place.write(manifest, [shard.manifest])
    series = ShardSeries(
        place.storage,
        place.url,
        lambda _: tar,
        format="tar",
        indexed=False,
        guard=place.owner.check,
    )
    with series:
        for sample in read_samples(place.storage, shard.copies):
            series.add(sample)
    return {"files": {tar: tar_size(shard.copies), manifest: len(shard.manifest)}}
