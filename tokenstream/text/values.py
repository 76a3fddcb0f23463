"""The values in a record's cells, as text, lists and objects."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from tokenstream.text.records import BadRecord, folded, shown


def as_text(value: Any, column: str) -> str:
    if isinstance(value, str):
        return whole_characters(value)
    if isinstance(value, bytes):  # Older Parquet writers do not mark text as text.
        with suppress(UnicodeDecodeError):
            return value.decode()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | float | np.number):
        return str(value)
    raise BadRecord(f"{column!r} must hold text, not {shown(value)}. Mend it or name another.")


def whole_characters(text: str) -> str:
    """JSON can hold half of a surrogate pair, which no tokenizer takes. It becomes U+FFFD."""
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def as_list(value: Any, column: str) -> list[Any]:
    value = from_json(value)
    if isinstance(value, list | tuple | np.ndarray):
        return list(value)
    if isinstance(value, Mapping):
        return [value]
    if as_text(value, column).strip():
        raise BadRecord(f"{column!r} must hold a list, or JSON for one, not {shown(value)}.")
    return []


def from_json(value: Any) -> Any:
    """Tables keep nested values as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def is_false(value: Any) -> bool:
    """False, or a table's text for it."""
    return isinstance(value, bool | str) and folded(value) == "false"


def without_nulls(value: Any) -> Any:
    """Without the fields of objects, at any depth, that are null."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value
