"""Token files: one compressed npz for a batch of a codec's output.

The arrays are `tokens`, `tokens_<key>` for a dict or `tokens_level_<i>` for a list, each with the
batch on its first axis. `_meta_json` is UTF-8 JSON as a uint8 array.
"""

import io
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenstream.errors import DataError
from tokenstream.formats import limits, npy
from tokenstream.formats.samples import decode as members
from tokenstream.formats.samples.encode import dump_json, to_numpy

Codes = NDArray[np.int64]
Tokens = Codes | dict[str, Codes] | list[Codes]

_LEVEL = re.compile(r"level_(0|[1-9]\d*)")


def narrow_codes(codes: Any, what: str) -> NDArray[Any]:
    """`codes` as uint16 where they fit, else int32, else int64. No value ever wraps."""
    try:
        array = to_numpy(codes)
    except ValueError:
        raise ValueError(f"{what} has rows of different lengths. Pad or split them.") from None
    if not array.ndim or (array.size and array.dtype.kind not in "iu"):
        found = f"{array.dtype} values" if array.ndim else f"{codes!r:.60}"
        raise TypeError(f"{what} must be an array of integers of at most 64 bits, not {found}")
    lowest, highest = (int(array.min()), int(array.max())) if array.size else (0, 0)
    for dtype in ("<u2", "<i4", "<i8"):
        if np.iinfo(dtype).min <= lowest and highest <= np.iinfo(dtype).max:
            return np.ascontiguousarray(array, dtype)
    raise ValueError(f"{what} holds {highest:,}, which is beyond int64")


def encode_token_file(
    tokens: Any, codec_name: str, sample_rate: int, aux: Mapping[str, Any] | None, name: str
) -> bytes:
    arrays = {
        label: np.atleast_2d(narrow_codes(codes, f"{name}: {label!r}"))
        for label, codes in _labelled(tokens).items()
    }
    summary = ", ".join(f"{label}={array.shape}" for label, array in arrays.items())
    if len(batch_sizes := {len(array) for array in arrays.values()}) > 1:
        raise ValueError(f"{name}: the first axis is the batch, but it differs: {summary}")
    limits.MEMBER.check(sum(array.nbytes for array in arrays.values()), name)
    meta: dict[str, Any] = {
        "codec_name": codec_name,
        "sample_rate": sample_rate,
        "batch_size": batch_sizes.pop(),
        "shapes_summary": summary,
    }
    if aux is not None:
        meta["aux"] = dict(aux)
    stored: dict[str, Any] = arrays | {"_meta_json": np.frombuffer(dump_json(meta, name), np.uint8)}
    np.savez_compressed(buffer := io.BytesIO(), **stored)
    return buffer.getvalue()


def decode_token_file(data: bytes, where: str) -> tuple[Tokens, dict[str, Any]]:
    stored = npy.read_npz(data, where)
    meta = members.array_meta(stored, where)
    arrays = {
        label: _widened(array.load(where), f"{where}: {label!r}")
        for label, array in stored.items()
        if label not in members.META_ARRAYS
    }
    if list(arrays) == ["tokens"]:
        return arrays["tokens"], meta
    if not arrays or not all(label.startswith("tokens_") for label in arrays):
        raise DataError(
            f"{where} is not a token file: its arrays are {list(arrays)}, where 'tokens' or "
            "'tokens_<key>' were expected. Read it with SampleDataset or numpy.load."
        )
    named = {label.removeprefix("tokens_"): array for label, array in arrays.items()}
    levels = [f"level_{number}" for number in range(len(named))]
    return [named[level] for level in levels] if set(levels) == set(named) else named, meta


def _labelled(tokens: Any) -> dict[str, Any]:
    if isinstance(tokens, Mapping):
        if not tokens:
            raise ValueError("tokens is an empty dict, so there is nothing to save")
        for key in tokens:
            if not isinstance(key, str) or not key.isprintable() or _LEVEL.fullmatch(key):
                raise ValueError(
                    f"The key {key!r} of tokens would not read back. Use printable strings, and "
                    "pass levels as a list."
                )
        return {f"tokens_{key}": codes for key, codes in tokens.items()}
    # Nested plain lists are one array; arrays or tensors in a list are levels.
    if isinstance(tokens, list | tuple) and any(getattr(item, "ndim", 0) for item in tokens):
        return {f"tokens_level_{number}": codes for number, codes in enumerate(tokens)}
    return {"tokens": tokens}


def _widened(array: NDArray[Any], what: str) -> Codes:
    if array.dtype.kind not in "iu" or (array.size and int(array.max()) >> 63 > 0):
        raise DataError(f"{what} holds {array.dtype} values that are not token ids.")
    return array.astype(np.int64, order="C")
