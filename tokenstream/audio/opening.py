"""From the arguments that name audio data to opened sources and their shares."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from tokenstream.audio.find import MISSING, Selection
from tokenstream.audio.nemo import files as nemo_files
from tokenstream.audio.nemo.config import Corpus, Group
from tokenstream.audio.sources import ClipSource, NemoSource, WebDatasetSource
from tokenstream.catalog.filters import Filter
from tokenstream.catalog.source import Location, Mix, Source, mix_spec
from tokenstream.errors import DataError
from tokenstream.runtime.counters import Counters
from tokenstream.runtime.progress import printable
from tokenstream.storage import Storage

_NOTES = {
    "clips_without_text": "clips have no text. If it is in another field, name it with text_field=",
    "files_without_line": "audio files have no line to be read in the manifest, and are left out",
    "files_after_the_first": "audio files are left out, since only a sample's first one is read",
}
_log = logging.getLogger("tokenstream")


def open_clips(
    source: Location | Source | Mix | None,
    nemo_arguments: dict[str, Any],
    *,
    text_field: str,
    skip: bool,
    storage_options: Mapping[str, Any] | None,
    counters: Counters,
) -> tuple[list[ClipSource], Group]:
    """The sources, in the order of the corpora of a tree that holds their weights."""
    if (source is None) == all(value is None for value in nemo_arguments.values()):
        raise ValueError("Give one of: a source, manifest= with tars=, or input_cfg=.")

    def open_group(group: Group, storage: Storage, where: Filter) -> list[ClipSource]:
        opened: list[ClipSource] = []
        for corpus, tags in group.corpora():
            selection = Selection(corpus.text_field or text_field, tags, where)
            if corpus.manifests:
                files = nemo_files.find_files(storage, corpus)
                opened.append(NemoSource(storage, files, selection, skip=skip))
            else:
                opened.append(WebDatasetSource(storage, corpus.tars, selection))
            check_clips(opened[-1], skip=skip)
        return opened

    if source is None:
        storage = Storage(storage_options, counters=counters)
        tree = nemo_files.describe(storage, **nemo_arguments)
        return open_group(tree, storage, Filter()), tree
    mix = mix_spec(source, storage_options)
    if mix.epoch_rows or mix.epoch_tokens:
        raise ValueError("For audio, give the length of an epoch to AudioDataset, as epoch_clips=.")
    sources, groups = [], []
    for spec, weight in zip(mix.sources, mix.weights, strict=True):
        storage = Storage(spec.storage_options, counters=counters)
        group = nemo_files.recognise(storage, spec.urls) or Group(Corpus((), spec.urls))
        opened = open_group(group, storage, spec.filter)
        if len(opened) == 1:
            opened[0].name = spec.name
        sources += opened
        groups.append(Group((group,), weight))
    return sources, Group(tuple(groups))


def check_clips(source: ClipSource, *, skip: bool) -> None:
    """Raise for lines without audio unless they may be skipped, and say what else is left out."""
    table, name = source.table, printable(source.name)
    if table.fault:
        missing = table.counts[MISSING]
        fault = f"{table.fault.rstrip('.')}. In all, {missing:,} of {missing + len(table):,} clips"
        if not len(table):
            raise DataError(f"{fault} have no audio. Check that these are the right files.")
        if not skip:
            raise DataError(
                f"{fault} have no audio. Restore it, or leave them out with on_error='skip'."
            )
        _log.warning("%s have no audio, and are left out.", printable(fault))
    if not len(table):
        _log.warning("%s gives no clips.", name)
    for counter, note in _NOTES.items():
        unexplained = table.counts.get(counter, 0)
        if counter == "files_without_line" and unexplained <= table.counts.get("clips_skipme", 0):
            continue
        if unexplained:
            _log.warning("%s: %d %s.", name, unexplained, note)
