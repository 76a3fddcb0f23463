"""Rewriting shards: from one frame to blocks, and from one layout to another."""

import logging
import math
import os
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

from tokenstream.arguments import one_of, whole_number
from tokenstream.catalog.catalog import Catalog, open_catalog, suited_to
from tokenstream.catalog.listing import Shard, list_source, shared_info, stored_size, unlisted_files
from tokenstream.catalog.source import Location, Source, SourceSpec, source_spec
from tokenstream.errors import DataError
from tokenstream.formats import layouts
from tokenstream.formats.bf16.container import Profile
from tokenstream.formats.index.manifest import ShardEntry, content_digest, digest
from tokenstream.formats.samples.documents import TOKENS
from tokenstream.runtime.processes import FanOut
from tokenstream.runtime.progress import progress_bar
from tokenstream.storage import FileInfo, Storage, urls
from tokenstream.tokens.spec import RowOptions, field_summaries, resolve
from tokenstream.tools.convert.inputs import DocumentReader, Items
from tokenstream.tools.convert.tasks import Converter
from tokenstream.writers.jobs import Job, Result, Task
from tokenstream.writers.packed_json import ROWS_PER_SHARD
from tokenstream.writers.series import FORMATS

LAYOUTS = ("samples", "tokens", "codec", "packed_json")

_TASK_SIZE = 256_000_000
_TASK_FILES = 10_000

_log = logging.getLogger("tokenstream")


@dataclass(frozen=True, kw_only=True)
class ConvertReport:
    url: str
    shards: int
    size: int  # bytes in all shards
    samples_read: int
    samples_written: int


def convert(
    source: Location | Source,
    out: str | os.PathLike[str],
    *,
    layout: Literal["samples", "tokens", "codec", "packed_json"] = "samples",
    format: Literal["tar.zst", "tar"] | None = None,
    one_frame: bool = False,
    seq_len: int | None = None,
    eos_id: int | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    cluster: str | None = None,
    progress: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> ConvertReport:
    """Write `source` anew as an indexed data set at `out`. An interrupted call is continued.

    Each tar becomes one shard, and loose npz and npy files are gathered.

    Args:
        source: With a `Source`, its `where` and split apply; and in every layout but "samples",
            its `field`, `mask_field`, `skip_missing` and `batch_axis`.
        layout: "samples" copies every member as it is. "tokens" keeps each document's tokens, mask
            and metadata, as `ShardWriter.write_tokens` does. "codec" makes codec shards, and
            "packed_json" packed rows of `seq_len`, 1,024 to a shard.
        format: By default "tar.zst"; or "tar" for packed rows.
        one_frame: One zstd frame for each shard, for readers that decompress in one shot.
        eos_id: Where the source is packed rows without lengths, the id that ends a document in
            them. Otherwise the id to follow each document: by default the source's, and for packed
            rows 0 if it names none.
    """
    packs = one_of(layout, "layout", LAYOUTS) == "packed_json"
    stored_as = one_of(format or ("tar" if packs else "tar.zst"), "format", FORMATS)
    if packs != (seq_len is not None):
        raise ValueError("Give seq_len (--seq-len) with the layout 'packed_json', and only then.")
    if one_frame and (packs or stored_as == "tar"):
        raise ValueError("one_frame needs the format 'tar.zst', and does not suit packed rows.")
    row_length = 0 if seq_len is None else whole_number(seq_len, "seq_len", 1)
    eos_id = None if eos_id is None else whole_number(eos_id, "eos_id")
    fan_out = FanOut(workers=workers, executor=executor, cluster=cluster)
    spec = source_spec(source, storage_options)
    out = urls.normalize(out)
    if spec.token_offset or spec.codebooks or (spec.eos_id, spec.bos_id) != ("auto", "auto"):
        raise ValueError(
            "convert stores ids as they are. Give a Source's token_offset, codebooks, eos_id and "
            "bos_id when you read the result."
        )
    if spec.storage_options != dict(storage_options or spec.storage_options):
        raise ValueError("convert uses one set of storage_options for the source and the output.")
    if layout == "samples":
        _warn_of_unused(spec)
    storage = Storage(spec.storage_options)
    _check_apart(spec.urls, out)
    items = list_source(spec.urls, storage).items
    _check_apart([item.url for item in items], out)
    if unlisted := unlisted_files(spec.urls, storage, items):
        _log.warning(
            "Leaving out %d shards that the manifest of %s does not list. "
            "`tokenstream index` adds them.",
            len(unlisted),
            spec.name,
        )
    job = Job(storage, out, suited_to(items, fan_out))

    info = shared_info(items, spec.name) | ({} if eos_id is None else {"eos_id": eos_id})
    reader = None if layout == "samples" else _reader(spec, storage, items, info, progress)
    reading = reader and [reader.field, reader.mask_field, reader.skip_missing, reader.batch_axis]
    options = [layout, stored_as, one_frame, row_length, info, spec.filter.identity(), reading]
    identity = digest(["convert", [urls.redact(url) for url in spec.urls], *options])
    tasks = _tasks(items, gather_tars=packs)
    inputs = digest([task.digest for task in tasks])
    with job.exclusive():
        if report := _already_done(job, identity, inputs):
            return report
        with job.claiming(identity, overwrite=overwrite) as place:
            converter = Converter(
                place=place,
                layout=layout,
                format=stored_as,
                one_frame=bool(one_frame),
                keeps=spec.filter,
                reader=reader,
                seq_len=row_length,
                eos_id=info.get("eos_id"),
                bos_id=info.get("bos_id"),
            )
            results = _run(job, converter, tasks, progress)
            shards = [shard for result in results for shard in result["shards"]]
            report = _report(out, shards, sum(result["read"] for result in results))
            if not report.samples_written:
                job.folder.discard()
                raise DataError(f"{spec.name} gives no samples, so nothing was written.")
            if renamed := sum(result.get("renamed", 0) for result in results):
                _log.warning(
                    "%d samples came right after one with the same key, which readers would take "
                    "for one sample, so their keys got a suffix such as -2.",
                    renamed,
                )
            note = {"inputs": inputs, "read": report.samples_read}
            job.finish(shards, _output_info(info, layout, reader), note)
            return report


def _already_done(job: Job, identity: str, inputs: str) -> ConvertReport | None:
    """The report of a run of this job that was stopped when it had only tidying left."""
    note = job.folder.note_of(identity)
    manifest = job.folder.manifest() if note and note["inputs"] == inputs else None
    if manifest is None or job.missing_from(manifest):
        return None
    return _report(job.url, manifest.shards, note["read"])


def _report(url: str, shards: list[ShardEntry], samples_read: int) -> ConvertReport:
    return ConvertReport(
        url=urls.redact(url),
        shards=len(shards),
        size=sum(shard["size"] for shard in shards),
        samples_read=samples_read,
        samples_written=sum(sum(shard["runs"]["samples"]) for shard in shards),
    )


def _warn_of_unused(spec: SourceSpec) -> None:
    """The layout "samples" copies members without looking into them."""
    given = {
        "field": spec.field is not None,
        "mask_field": spec.mask_field != "loss_mask",
        "skip_missing": spec.skip_missing,
        "batch_axis": spec.batch_axis is not None,
    }
    if unused := [name for name, is_given in given.items() if is_given]:
        _log.warning(
            "The layout 'samples' copies every member as it is, and does not use %s. "
            "To keep only the tokens, choose the layout 'tokens'.",
            " or ".join(unused),
        )


def _check_apart(sources: list[str] | tuple[str, ...], out: str) -> None:
    def resolved(url: str) -> str:
        path = os.path.realpath(url) if urls.is_local(url) else urls.redact(url)
        return path.rstrip("/") + "/"

    target = resolved(out)
    for source in map(resolved, sources):
        if source.startswith(target) or target.startswith(source):
            raise ValueError(
                f"The output {urls.redact(out)} overlaps the source {source.rstrip('/')}. "
                "Choose a folder that is neither inside it nor around it."
            )


def _reader(
    spec: SourceSpec, storage: Storage, items: Items, info: dict[str, Any], progress: bool
) -> DocumentReader:
    """Settled from the first shard that has samples, so that the others are read only once."""
    catalog = Catalog([], growing=False)
    for item in items:
        if isinstance(item, Shard):
            catalog = Catalog([item], growing=False)
        else:
            catalog = open_catalog([item.url], storage, progress=progress)
        if len(catalog.run_shard) and spec.field in (None, *field_summaries(catalog)):
            break
    reading = resolve(spec, catalog, RowOptions(1, eos_id=None, bos_id=None))
    prepacked = reading.packing == "prepacked"
    kept = (reading.field, spec.mask_field, layouts.PACKED_LENGTHS if prepacked else None)
    fields = field_summaries(catalog)
    if others := [name for name in fields if name not in kept and not fields[name][0]["json"]]:
        _log.warning("Converting %r, and leaving out the arrays %s.", reading.field, others)
    profile = info.get("bf16_profile")
    return DocumentReader(
        field=reading.field,
        mask_field=spec.mask_field,
        skip_missing=spec.skip_missing,
        batch_axis=spec.batch_axis,
        prepacked=prepacked,
        boundary_id=info.get("eos_id"),
        profile=profile and Profile.from_json(profile.encode(), "the manifest"),
    )


def _tasks(items: Items, *, gather_tars: bool) -> list[Task]:
    """They depend on the inputs alone, so the output does not depend on the workers."""
    groups: list[list[Shard | FileInfo]] = []
    room = 0
    for item in items:
        alone = not gather_tars and not urls.name(item.url).lower().endswith((".npz", ".npy"))
        if alone or room <= 0 or len(groups[-1]) >= _TASK_FILES:
            groups.append([])
            room = 0 if alone else _TASK_SIZE
        groups[-1].append(item)
        room -= stored_size(item)
    return [
        Task(group, digest([_identity(item) for item in group]), sum(map(stored_size, group)))
        for group in groups
    ]


def _identity(item: Shard | FileInfo) -> list[object]:
    if isinstance(item, Shard):
        return [urls.redact(item.url), content_digest([item.entry])]
    return [urls.redact(item.url), item.size, item.version]


def _run(job: Job, converter: Converter, tasks: list[Task], progress: bool) -> list[Result]:
    total = sum(task.weight for task in tasks)
    function: Any = converter.write_shard
    if converter.layout == "packed_json":
        with progress_bar("Counting rows", total, show=progress and len(tasks) > 1) as advance:
            counted = job.run("count", converter.count_rows, tasks[:-1], advance)
        shard_counts = (math.ceil(result["rows"] / ROWS_PER_SHARD) for result in counted)
        firsts = accumulate(shard_counts, initial=0)
        function = converter.write_rows
        tasks = [
            Task((task.work, first), digest([task.digest, first]), task.weight)
            for task, first in zip(tasks, firsts, strict=False)
        ]
    with progress_bar("Converting", total, show=progress) as advance:
        return job.run("convert", function, tasks, advance)


def _output_info(
    info: dict[str, Any], layout: str, reader: DocumentReader | None
) -> dict[str, Any]:
    if reader is None:
        return info
    # Packed rows, and documents taken from them, already hold their BOS and EOS.
    special = () if reader.prepacked or layout == "packed_json" else ("eos_id", "bos_id")
    field = TOKENS if layout == "tokens" else None
    return {name: info.get(name) for name in ("tokenizer", *special)} | {"field": field}
