"""Text and conversations to a data set of token shards."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

from tokenstream.arguments import whole_number
from tokenstream.errors import DataError, check_version
from tokenstream.formats.index.manifest import Manifest, digest
from tokenstream.formats.samples.documents import TOKENS
from tokenstream.runtime.processes import FanOut
from tokenstream.storage import Storage, urls
from tokenstream.text.examples import DOCUMENT, ExampleCounts, ExampleMaker
from tokenstream.text.files import read_options
from tokenstream.text.notices import CAUSES
from tokenstream.text.template import check_template_arguments, choose_template
from tokenstream.text.tokenizer import load_tokenizer
from tokenstream.tools.tokenize.stages import Destination, write_shards
from tokenstream.tools.tokenize.tasks import FileInput, RecordInput, open_input
from tokenstream.writers.jobs import Job
from tokenstream.writers.series import check_options

log = logging.getLogger("tokenstream")

_VERSION = 1  # Of the manifest's note on how the data set was made.
_COUNTS = ("samples", "tokens", "target_tokens", "longest", "empty_records", "bad_records")


@dataclass(frozen=True, kw_only=True)
class TokenizeSummary:
    url: str
    shards: int
    size: int  # Bytes in all shards.
    samples: int
    tokens: int
    target_tokens: int  # Those that carry a loss.
    longest: int  # Tokens in the longest sample.
    empty_records: int  # Left out, since they have nothing to learn from.
    bad_records: int  # Left out under on_error="skip".
    up_to_date: bool  # Whether the data set was already there.
    # How many records were stored other than as they were meant, by cause.
    notices: Mapping[str, int] = field(default_factory=dict, hash=False)


def tokenize(
    inputs: str | os.PathLike[str] | Iterable[Any],
    out: str | os.PathLike[str],
    *,
    tokenizer: Any,
    columns: Mapping[str, str] | None = None,
    meta: str | Sequence[str] = (),
    key_column: str | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    learn: str = "all",
    split: str = "file",
    separator: str | None = None,
    input_format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    quoting: str | None = None,
    on_error: str = "raise",
    shuffle: bool = False,
    seed: int = 0,
    format: str = "tar.zst",
    shard_size: int | str = "256MB",
    overwrite: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    cluster: str | None = None,
    progress: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> TokenizeSummary:
    """Tokenize documents or conversations into the data set `out`.

    Nothing is done when `out` is up to date, and an interrupted call is continued. Every rank of
    a training run may call this: one does the work while the others wait.

    Args:
        inputs: A file, folder, pattern or URL, or a list of them; or any iterable of records.
        tokenizer: "bytes", a Hugging Face name or folder, or a transformers tokenizer.
        columns: The column for each part of a record where the usual names do not fit, such as
            {"text": "body"} or {"prompt": "q", "completion": "a"}.
        meta: Columns to keep as each sample's metadata.
        key_column: The column that holds each sample's key, which decides its side of a split.
        chat_template: In place of the tokenizer's: Jinja text, a file of it, "plain" or "none".
        chat_template_kwargs: The template's arguments, such as {"enable_thinking": False}. A
            record's own column of that name comes first.
        learn: Which of the assistant's turns carry a loss: "all", or only the "last".
        split: What makes one document in a text file: the "file", a "paragraph" or a "line".
        separator: Or the text between documents, such as "<|endoftext|>".
        input_format: "text", "json", "csv" or "parquet", where a file's name misleads.
        encoding: For files that are neither UTF-8 nor UTF-16.
        delimiter: The character between a table's columns, where it cannot be told.
        quoting: "csv" if quotation marks enclose a table's cells, "none" if they are only text.
        on_error: "skip" leaves out and counts records that have the wrong shape.
        shuffle: Store the samples in a random order, fixed by `seed`.
        overwrite: Replace a data set that was made from other inputs or options.
    """
    storage = Storage(storage_options)
    fan_out = FanOut(workers=workers, executor=executor, cluster=cluster)
    job = Job(storage, urls.normalize(out), fan_out)
    shard_bytes = check_options(format, shard_size)
    reading = read_options(
        columns=columns,
        meta=meta,
        key_column=key_column,
        input_format=input_format,
        encoding=encoding,
        delimiter=delimiter,
        quoting=quoting,
        split=split,
        separator=separator,
    )
    if on_error not in ("raise", "skip"):
        raise ValueError(f"on_error must be 'raise' or 'skip', not {on_error!r}")
    if learn not in ("all", "last"):
        raise ValueError(f"learn must be 'all' or 'last', not {learn!r}")
    template_arguments = check_template_arguments(chat_template_kwargs)
    order = whole_number(seed, "seed") if shuffle else None
    source = open_input(inputs, storage, reading, job.url)
    loaded = load_tokenizer(tokenizer)
    template = choose_template(chat_template, loaded, template_arguments)
    options = {
        **reading.identity(),
        "tokenizer": loaded.digest,
        "chat_template": template and digest(template.sources),
        "on_error": on_error,
        "shuffle": shuffle and {"seed": order},
        "format": format,
        "shard_size": shard_bytes,
    }
    # Named only when given, so that a data set whose note lacks them is still up to date.
    if learn != "all":
        options["learn"] = learn
    if template_arguments:
        options["chat_template_kwargs"] = template_arguments

    if job.is_idle() and (manifest := _up_to_date(job, source, options, overwrite)):
        return _summary(job.url, manifest, up_to_date=True)
    with job.exclusive():
        if manifest := _up_to_date(job, source, options, overwrite):
            return _summary(job.url, manifest, up_to_date=True)
        with job.claiming(digest(options), overwrite=overwrite) as place:
            destination = Destination(place, format, shard_bytes)
            maker = ExampleMaker(
                loaded, template, reading, skip_bad=on_error == "skip", learn_last=learn == "last"
            )
            shards, tally = write_shards(
                job, source, maker, destination, seed=order, progress=progress
            )
            _report(tally, options)
            if not tally.samples:
                job.folder.discard()
                raise DataError("The inputs hold nothing to learn from, so nothing was written.")
            counts = {name: getattr(tally, name) for name in _COUNTS}
            note = {"version": _VERSION, "inputs": source.digest(), "options": options}
            if tally.notices:
                note["notices"] = dict(sorted(tally.notices.items()))
            info: dict[str, Any] = {
                "tokenizer": loaded.name,
                "field": TOKENS,
                "tokenize": note | {"counts": counts},
            }
            if DOCUMENT in tally.first:
                info |= {"eos_id": loaded.eos_id, "bos_id": loaded.bos_id}
            if shuffle:
                info["shuffled"] = True
            return _summary(job.url, job.finish(shards, info), up_to_date=False)


def _up_to_date(
    job: Job, source: FileInput | RecordInput, options: dict[str, Any], overwrite: bool
) -> Manifest | None:
    """The manifest if there is nothing to do. Raises if what is there may not be replaced."""
    manifest = job.folder.manifest()
    # Comparing would use up an iterator that is still needed if it differs.
    if manifest is None or "tokenize" not in manifest.info or (overwrite and not source.can_repeat):
        return None
    note = manifest.info["tokenize"]
    check_version(f"The tokenize note in {urls.redact(job.url)}", note.get("version"), _VERSION)
    stored = note["options"]
    if changed := [name for name in options | stored if stored.get(name) != options.get(name)]:
        cause = f"was written with another {' and '.join(changed)}"
    elif missing := job.missing_from(manifest):
        cause = f"has lost or altered {missing[0]}"
    elif note["inputs"] == source.digest():
        return manifest
    elif overwrite or "order" in manifest.info or note["inputs"] != source.first_release_digest():
        cause = "was made from other inputs, or they have changed since"
    else:
        log.warning(
            "%s is kept as release 0.1 wrote it, with no regard to the records' label or "
            "chat_template_kwargs. To write it again, pass overwrite=True (--overwrite).",
            urls.redact(job.url),
        )
        return manifest
    if overwrite:
        return None
    raise job.folder.refusal(f"already holds a data set, which {cause}")


def _report(tally: ExampleCounts, options: dict[str, Any]) -> None:
    for layout, records in tally.layouts.items():
        log.info("Records read as %s: %s.", layout, f"{records:,}")
    if DOCUMENT in tally.first and (unused := options.keys() & {"learn", "chat_template_kwargs"}):
        log.warning(
            "The inputs are plain documents, so %s had no effect.", " and ".join(sorted(unused))
        )
    for name, records in tally.notices.items():
        summary, remedy = CAUSES[name]
        first = tally.first[name]
        log.warning(
            "Records with %s: %s. The first: %s. %s", summary, f"{records:,}", first, remedy
        )
    if tally.empty_records:
        log.warning(
            "Records left out with nothing to learn from: %s. The first: %s.",
            f"{tally.empty_records:,}",
            tally.first["empty"],
        )
    if tally.bad_records:
        count = f"{tally.bad_records:,}"
        log.warning("Bad records left out: %s. The first: %s", count, tally.first["bad"])


def _summary(url: str, manifest: Manifest, *, up_to_date: bool) -> TokenizeSummary:
    return TokenizeSummary(
        url=url,
        shards=len(manifest.shards),
        size=sum(shard["size"] for shard in manifest.shards),
        up_to_date=up_to_date,
        notices=manifest.info["tokenize"].get("notices", {}),
        **manifest.info["tokenize"]["counts"],
    )
