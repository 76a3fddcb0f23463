"""Arguments as people write them: sizes, counts and choices."""

import math
import re
from collections.abc import Sequence
from numbers import Integral

MOST_THREADS = 1024

_SIZE = re.compile(r"\s*(\d+(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: int | str, name: str = "size") -> int:
    """Bytes in `size`: a number, or text such as "256MB" (decimal) or "4GiB" (binary)."""
    match = _SIZE.fullmatch(str(size).replace("_", ""))
    if not match:
        raise ValueError(f"{name} must be a number of bytes or text like '256MB', not {size!r}")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return round(float(number) * (1024.0 if binary else 1000.0) ** power)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def whole_number(value: object, name: str, minimum: int = 0, *, limit: int | None = None) -> int:
    """`value` as an int, or the error that a wrong argument called `name` deserves."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    if limit is not None and int(value) > limit:
        raise ValueError(f"{name} is {int(value):,}, over the limit of {limit:,}")
    return int(value)


def optional_count(value: object, name: str, *, limit: int | None = None) -> int | None:
    return None if value is None else whole_number(value, name, 1, limit=limit)


def amount(value: object, name: str) -> int:
    """A count that may be written as 1e9, or worked out as 0.07 * 1e10."""
    if isinstance(value, float) and math.isfinite(value) and (value > 1000 or value.is_integer()):
        value = round(value)
    return whole_number(value, name, 1, limit=1 << 60)


def token_id(value: object, name: str) -> int:
    """Two of them still add up within int64."""
    return whole_number(value, name, limit=(1 << 62) - 1)


def seed_if(shuffle: bool, seed: object) -> int | None:
    """The seed of a shuffle, or None for the stored order."""
    checked = whole_number(seed, "seed", -(2**63))
    return checked if shuffle else None


def one_of(value: object, name: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return str(value)
