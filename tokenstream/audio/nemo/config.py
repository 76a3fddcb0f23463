"""NeMo's `input_cfg`: a tree of manifests and tars, with weights and tags."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenstream.errors import DataError, require
from tokenstream.formats.text import read_text

_WRAPPERS = ("model", "data", "train_ds")
_TYPES = ("nemo_tarred", "nemo", "group")
_INTERPOLATION = re.compile(r"\$\{([^{}]*)\}")
_LIST_COMMA = re.compile(r"(?:(?<=\.json)|(?<=\.jsonl)|(?<=\.tar)|(?<=\.gz))\s*,\s*(?![^{]*\})")


@dataclass(frozen=True)
class Corpus:
    """Manifests and their tars, as paths or patterns. With no tars, the lines name loose files.

    With no manifests, the tars are WebDataset shards.
    """

    manifests: tuple[str, ...]
    tars: tuple[str, ...] = ()
    text_field: str | None = None


@dataclass(frozen=True)
class Group:
    """One item of an `input_cfg`: a corpus, or more items."""

    members: Corpus | tuple[Group, ...]
    weight: float | None = None
    tags: dict[str, Any] = field(default_factory=dict)

    def corpora(self) -> list[tuple[Corpus, dict[str, Any]]]:
        """Each corpus with its tags. As in NeMo, a group's tags override its members'."""
        if isinstance(self.members, Corpus):
            return [(self.members, self.tags)]
        return [
            (corpus, tags | self.tags) for item in self.members for corpus, tags in item.corpora()
        ]

    def is_weighted(self) -> bool:
        """Whether any weights have to be met. A weight with no other beside it says nothing."""
        items = () if isinstance(self.members, Corpus) else self.members
        return any(
            (len(items) > 1 and item.weight is not None) or item.is_weighted() for item in items
        )

    def shares(self, sizes: Sequence[int]) -> list[float]:
        """Each corpus's share of the clips, given their sizes. Items with no weight go by size."""
        if isinstance(self.members, Corpus):
            return [1.0]
        shares, start = [], 0
        for item in self.members:
            its_sizes = sizes[start : start + len(item.corpora())]
            start += len(its_sizes)
            weight = sum(its_sizes) if item.weight is None else item.weight
            shares += [weight * share for share in item.shares(its_sizes)]
        whole = math.fsum(shares)
        return [share / whole if whole else 1 / len(shares) for share in shares]


# Given a path as written and the file that it is written in: its URL.
Locate = Callable[[str, str | None], str]
# Given a URL: its bytes, and its label for errors.
Fetch = Callable[[str], tuple[Iterable[bytes], str]]


def parse_input_cfg(config: object, *, locate: Locate, fetch: Fetch) -> Group:
    """The tree of a YAML file's path, a list of items, or a mapping that holds them."""
    return _Parser(locate, fetch).group(config, "input_cfg", ())


def paired(
    manifests: tuple[str, ...], tars: tuple[str, ...], text_field: str | None = None
) -> Corpus | tuple[Group, ...]:
    """One corpus; or, for lists that name several folders' sets side by side, one for each."""
    folders = {tar.rpartition("/")[0] for tar in tars}
    if len(folders) > 1 and len(manifests) == len(tars) == len(folders):
        pairs = zip(manifests, tars, strict=True)
        return tuple(Group(Corpus((manifest,), (tar,), text_field)) for manifest, tar in pairs)
    return Corpus(manifests, tars, text_field)


def path_list(paths: object, label: str) -> tuple[str, ...]:
    """The paths of one, of several joined by commas, or of lists of them."""
    if isinstance(paths, str | os.PathLike):
        parts = _LIST_COMMA.split(os.fspath(paths).strip())
        if all(parts):
            return tuple(parts)
    elif isinstance(paths, Sequence) and paths and not isinstance(paths, bytes):
        return tuple(path for item in paths for path in path_list(item, label))
    raise ValueError(f"{label} must be a path, a pattern or a list of them, not {paths!r:.80}")


def config_snippet(tars: str, combined_manifest: str, sharded_manifests: str) -> str:
    def quoted(path: str) -> str:
        return json.dumps(path, ensure_ascii=False)

    return (
        "# Put these lines under model.train_ds. They suit NeMo's classic and Lhotse loaders.\n"
        "is_tarred: true\n"
        f"tarred_audio_filepaths: {quoted(tars)}\n"
        f"manifest_filepath: {quoted(combined_manifest)}\n"
        "# With use_lhotse: true, the sharded manifests take less memory:\n"
        f"# manifest_filepath: {quoted(sharded_manifests)}\n"
    )


class _Parser:
    """`label` names a place for errors, and `files` are the YAML files that led to it."""

    def __init__(self, locate: Locate, fetch: Fetch) -> None:
        self._locate, self._fetch = locate, fetch

    def group(self, config: object, label: str, files: tuple[str, ...]) -> Group:
        if isinstance(config, str | os.PathLike):
            url = self._path(os.fspath(config), label, files)
            if url in files:
                raise DataError(f"{label} includes a file that includes it. Remove the loop.")
            chunks, file_label = self._fetch(url)
            loaded = _load_yaml(chunks, file_label)
            if loaded is None:
                raise DataError(
                    f"{file_label} is empty. It must hold a list of manifests and tars."
                )
            if not isinstance(loaded, str):
                return self.group(loaded, file_label, (*files, url))
            config, label = loaded, file_label
        elif isinstance(config, Mapping):
            if "input_cfg" not in config and "manifest_filepath" not in config:
                for wrapper in _WRAPPERS:
                    if isinstance(config.get(wrapper), Mapping):
                        return self.group(config[wrapper], label, files)
            return Group((self._item(config, label, files),))
        elif isinstance(config, Sequence) and config:
            return Group(self._items(config, label, files))
        raise DataError(
            f"{label} must hold a list of items with 'manifest_filepath' and "
            f"'tarred_audio_filepaths', not {config!r:.80}."
        )

    def _items(
        self, config: Sequence[object], label: str, files: tuple[str, ...]
    ) -> tuple[Group, ...]:
        items = tuple(
            self._item(item, f"{label}, item {number}", files)
            for number, item in enumerate(config, start=1)
        )
        weighted = [item.weight is not None for item in items]
        if any(weighted) and not all(weighted):
            raise DataError(
                f"{label}, item {weighted.index(False) + 1} has no weight, and item "
                f"{weighted.index(True) + 1} has one. Give every item of a list a weight, or none."
            )
        if all(item.weight == 0 for item in items):
            raise DataError(f"{label}: every weight is 0. Give one of them a positive weight.")
        return items

    def _item(self, item: object, label: str, files: tuple[str, ...]) -> Group:
        if not isinstance(item, Mapping):
            raise DataError(f"{label} must have keys like 'manifest_filepath', not {item!r:.80}.")
        kind = item.get("type")
        if kind is not None and kind not in _TYPES:
            raise DataError(f"{label} has the type {kind!r}. The types read are {_TYPES}.")
        tags = item.get("tags") or {}
        if not isinstance(tags, Mapping):
            raise DataError(f"{label}: 'tags' must be keys with values, not {tags!r:.80}.")
        members: Corpus | tuple[Group, ...]
        if kind == "group" or (kind is None and item.get("input_cfg") is not None):
            members = (self.group(item.get("input_cfg"), f"{label}, input_cfg", files),)
        else:
            tarred = kind == "nemo_tarred" or item.get("tarred_audio_filepaths")
            members = paired(
                self._paths(item, "manifest_filepath", label, files),
                self._paths(item, "tarred_audio_filepaths", label, files) if tarred else (),
                item.get("text_field"),
            )
        return Group(members, _weight(item.get("weight"), label), _plain(tags))

    def _paths(
        self, item: Mapping[Any, Any], key: str, label: str, files: tuple[str, ...]
    ) -> tuple[str, ...]:
        if key not in item:
            raise DataError(f"{label} has no {key!r}. Its keys are {list(item)}.")
        try:
            paths = path_list(item[key], repr(key))
        except ValueError as error:
            raise DataError(f"{label}: {error}.") from None
        return tuple(self._path(path, label, files) for path in paths)

    def _path(self, path: str, label: str, files: tuple[str, ...]) -> str:
        if match := _INTERPOLATION.search(path):
            raise DataError(
                f"{label}: {match[0]} is an OmegaConf interpolation. Write the path out, or pass "
                "the list that OmegaConf has loaded as input_cfg."
            )
        return self._locate(path, files[-1] if files else None)


def _plain(value: Any) -> Any:
    """With OmegaConf's containers as dicts and lists."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(item) for item in value]
    return value


def _weight(value: Any, label: str) -> float | None:
    if value is None:
        return None
    try:
        weight = math.nan if isinstance(value, bool) else float(value)  # YAML 1.1: 1e-3 is text.
    except (TypeError, ValueError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise DataError(f"{label}: 'weight' must be a number of 0 or more, not {value!r:.80}.")
    return weight


def _load_yaml(chunks: Iterable[bytes], label: str) -> Any:
    yaml = require("yaml", "audio")

    class Loader(yaml.SafeLoader):  # type: ignore[name-defined,misc]
        def construct_yaml_bool(self, node: Any) -> Any:
            """Only true and false: the tag `lang: no` is Norwegian."""
            return {"true": True, "false": False}.get(node.value.lower(), node.value)

    Loader.add_constructor("tag:yaml.org,2002:bool", Loader.construct_yaml_bool)
    text = "".join(read_text(chunks, label)).rstrip("\x1a")
    try:
        documents = [found for found in yaml.load_all(text, Loader) if found is not None]
    except yaml.YAMLError as error:
        try:
            return json.loads(text)  # YAML is JSON's superset, but for indenting with tabs.
        except ValueError:
            mark = getattr(error, "problem_mark", None)
            place = f", line {mark.line + 1}" if mark else ""
            cause = getattr(error, "problem", None) or error
            raise DataError(f"{label}{place}: not valid YAML ({cause}). Mend the file.") from None
    if len(documents) > 1:
        raise DataError(f"{label} holds {len(documents)} YAML documents. Make them one list.")
    return documents[0] if documents else None
