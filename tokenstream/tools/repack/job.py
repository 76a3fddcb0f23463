"""Repack NeMo manifests and their audio as a tarred set that both of NeMo's loaders read."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from tokenstream.arguments import whole_number
from tokenstream.audio.nemo import manifest as nemo
from tokenstream.audio.nemo.files import CorpusFiles, describe, find_files
from tokenstream.errors import DataError, require
from tokenstream.formats.index.manifest import checksum, digest
from tokenstream.runtime.processes import FanOut
from tokenstream.runtime.progress import progress_bar
from tokenstream.storage import Storage, urls
from tokenstream.tools.repack.output import SNIPPET_NAME, RepackOutput
from tokenstream.tools.repack.plan import RepackPlan, Shard
from tokenstream.tools.repack.sources import Listing, list_audio, tar_chunks, tar_size

T = TypeVar("T")
R = TypeVar("R")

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


class _CopyTask(NamedTuple):
    storage: Storage
    url: str
    number: int
    shard: Shard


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
    output = RepackOutput(storage, urls.normalize(out), overwrite=overwrite)
    inputs = [file for files, _, _ in corpora for file in (*files.manifests, *files.tars)]
    output.check_free(file.url for file in inputs)

    def run(label: str, function: Callable[[T], R], tasks: Iterator[T], work: list[int]) -> list[R]:
        found = {}
        results = fan_out.map(function, tasks)
        with progress_bar(label, sum(work), show=progress) as advance, closing(results):
            for number, result in results:
                found[number] = result
                advance(work[number])
        return [found[number] for number in range(len(work))]

    def lister(sources: Sequence[str | Sequence[str]]) -> list[Listing]:
        return run("listing", list_audio, ((storage, s) for s in sources), [1] * len(sources))

    with tempfile.TemporaryFile() as spool:
        plan = RepackPlan(storage, lister, spool)
        _gather(plan, corpora, None if num_shards else max_shards)
        if plan.faults and not (allow_missing and len(plan)):
            raise _missing_audio(plan, output.report(plan.faults))
        if not len(plan):
            raise DataError(f"{urls.redact(inputs[0].url)} has no lines to repack.")
        count, shard_at = plan.shards(num_shards)
        count = min(count, max_shards or count)

        versions = {file.url: file.version for file in inputs}
        digests, sizes, clips, seconds = [], [], 0, 0.0
        for shard in map(shard_at, range(count)):
            pieces = [(urls.redact(p.url), versions.get(p.url), *p[1:]) for p in shard.pieces]
            digests.append(digest([pieces, checksum(shard.manifest)]))
            sizes.append(tar_size(shard.pieces))
            clips, seconds = clips + shard.clips, seconds + shard.seconds
        done = output.begin(digests, sizes)
        report = output.report(plan.faults)
        left = [number for number in range(count) if number not in done]
        tasks = (_CopyTask(storage, output.url, number, shard_at(number)) for number in left)
        run("copying", _copy, tasks, [sizes[number] for number in left])
        output.finish((shard_at(number).manifest for number in range(count)), count)
    return RepackResult(
        shards=count,
        shards_reused=len(done),
        clips=clips,
        seconds=seconds,
        bytes=sum(sizes),
        skipped=plan.skipped,
        unlisted=plan.unlisted,
        missing=len(plan.faults),
        report=report,
        config=urls.redact(output.path(SNIPPET_NAME)),
    )


def _gather(
    plan: RepackPlan, corpora: list[tuple[CorpusFiles, dict[str, Any], str]], most: int | None
) -> None:
    for files, tags, text_field in corpora:
        if most is not None and plan.homes >= most:
            break
        if files.tars:
            plan.add_tarred(files, tags, text_field, most and most - plan.homes)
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
    where = f" in {first['source']}" if first["source"] else ""
    remedy = "Mend them, or leave them out with allow_missing=True (--allow-missing)."
    return DataError(
        f"The audio of {len(plan.faults):,} of {len(plan.faults) + len(plan):,} lines is missing, "
        f"short or unreadable, so nothing was copied. The first is {first['audio_filepath']!r} "
        f"({first['manifest']}){where}: {first['cause']}. {report} lists them all. "
        + (remedy if len(plan) else "Check that the audio is there, and give tars if it is tarred.")
    )


def _copy(task: _CopyTask) -> None:
    storage, url, number, shard = task
    storage.write(urls.join(url, nemo.manifest_name(number)), shard.manifest)
    with storage.create(urls.join(url, nemo.tar_name(number))) as file:
        for chunk in tar_chunks(storage, shard.pieces):
            file.write(chunk)
