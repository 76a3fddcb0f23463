"""Loading a configuration as plain values, of a bounded number."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tokenstream.errors import DataError, require
from tokenstream.formats.text import read_text

MOST_VALUES = 100_000
DEEPEST = 64
_MOST_CHARACTERS = 10_000_000


class Budget:
    """Counts the values of a configuration, those of an alias or an included file at each use."""

    def __init__(self) -> None:
        self._left = MOST_VALUES

    def plain(self, value: Any, label: str, depth: int = 0) -> Any:
        """A copy of `value`, with OmegaConf's containers as dicts and lists."""
        self._left -= 1
        if self._left < 0:
            raise _too_many(label)
        if depth > DEEPEST:
            raise too_deep(label)
        if isinstance(value, str | bytes | int | float):
            return value
        if isinstance(value, Mapping):
            return {str(key): self.plain(item, label, depth + 1) for key, item in value.items()}
        if isinstance(value, Sequence):
            return [self.plain(item, label, depth + 1) for item in value]
        return value


def load_yaml(chunks: Iterable[bytes], label: str) -> Any:
    yaml = require("yaml", "audio")

    class Loader(yaml.SafeLoader):  # type: ignore[name-defined,misc]
        merged = 0

        def construct_yaml_bool(self, node: Any) -> Any:
            """Only true and false: the tag `lang: no` is Norwegian."""
            return {"true": True, "false": False}.get(node.value.lower(), node.value)

        def flatten_mapping(self, node: Any) -> None:
            """Unlike other aliases, those after `<<` are copied while loading."""
            super().flatten_mapping(node)
            self.merged += len(node.value)
            if self.merged > 2 * MOST_VALUES:  # Each is counted where it is, and where it is used.
                raise _too_many(label)

    Loader.add_constructor("tag:yaml.org,2002:bool", Loader.construct_yaml_bool)
    text = _text(chunks, label)
    try:
        documents = [found for found in yaml.load_all(text, Loader) if found is not None]
    except RecursionError:
        raise too_deep(label) from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # as for a bad date
        try:
            return json.loads(text)  # YAML is JSON's superset, but for indenting with tabs.
        except (ValueError, RecursionError):
            mark = getattr(error, "problem_mark", None)
            place = f", line {mark.line + 1}" if mark else ""
            cause = getattr(error, "problem", None) or error
            raise DataError(f"{label}{place}: not valid YAML ({cause}). Mend the file.") from None
    if len(documents) > 1:
        raise DataError(f"{label} holds {len(documents)} YAML documents. Make them one list.")
    return documents[0] if documents else None


def too_deep(label: str) -> DataError:
    return DataError(
        f"{label:.300} is nested deeper than the limit of {DEEPEST} levels. Check for an alias "
        "that holds itself."
    )


def _too_many(label: str) -> DataError:
    return DataError(
        f"{label:.300}: with its aliases and included files written out, the configuration is over "
        f"the limit of {MOST_VALUES:,} values. Check for ones that multiply."
    )


def _text(chunks: Iterable[bytes], label: str) -> str:
    text = ""
    for piece in read_text(chunks, label):
        text += piece
        if len(text) > _MOST_CHARACTERS:
            raise DataError(
                f"{label} is over the limit of {_MOST_CHARACTERS:,} characters for an input_cfg. "
                "If it is a manifest, give it as manifest=."
            )
    return text.rstrip("\x1a")
