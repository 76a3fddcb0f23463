"""What the index records of one sample: its members, its arrays and its scalar metadata."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenstream.errors import DamagedError
from tokenstream.formats import audio, npy
from tokenstream.formats.bf16 import arrays as bf16_arrays
from tokenstream.formats.bf16.container import Profile
from tokenstream.formats.samples.decode import (
    META_ARRAYS,
    Data,
    array_meta,
    load_array,
    load_json,
    load_text,
    member_type,
)

LONGEST_META_TEXT = 1024
SAMPLE_PAYLOAD = 32  # what a sample costs in memory beyond its values


class ArrayKind(NamedTuple):
    field: str
    dtype: str  # NumPy's spelling, such as "<u2"; or "bf16"
    ndim: int
    # "raw": C order, at the array's offset. "binary" or "json": the member must be decoded.
    storage: str

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return bf16_arrays.PLAIN if self.dtype == "bf16" else np.dtype(self.dtype)


class ArrayInfo(NamedTuple):
    kind: ArrayKind
    offset: int  # in the member
    shape: tuple[int, ...]


class MemberInfo(NamedTuple):
    extension: str
    offset: int  # from any origin that the sample's members share
    size: int
    arrays: tuple[ArrayInfo, ...] = ()
    checksum: int = 0  # only for audio, which is fetched one member at a time


class SampleInfo(NamedTuple):
    key: str
    members: tuple[MemberInfo, ...]
    meta: dict[str, Any] | None
    payload: int  # about how many bytes it takes once read


def describe(key: str, parts: Iterable[tuple[str, int, bytes]], label: str) -> SampleInfo:
    """Describe a sample from its members' (extension, offset, data), checking those it decodes."""
    infos, payload = [], SAMPLE_PAYLOAD
    meta: dict[str, Any] = {}
    clip = text = None
    for extension, offset, data in parts:
        what, kind = f"{label}: {key + '.' + extension!r}", member_type(extension, data)
        arrays: list[ArrayInfo | None] = []
        checksum = 0
        if kind == "json":
            value = load_json(data, what)
            meta.update(value if isinstance(value, dict) else {})
            arrays += [
                ArrayInfo(ArrayKind(field, array.dtype.str, array.ndim, "json"), 0, array.shape)
                for field, array in _json_arrays(extension, value)
            ]
        elif kind in ("npz", "npy"):
            stored = _stored_arrays(extension, data, what)
            meta.update(array_meta(stored, what))
            arrays += [_array_info(field, array, what) for field, array in stored.items()]
        elif kind == "txt":
            text = data, what
        elif kind in audio.AUDIO_EXTENSIONS:
            clip, checksum = clip or data, xxhash.xxh3_64_intdigest(data)
        found = tuple(array for array in arrays if array is not None)
        infos.append(MemberInfo(extension, offset, len(data), found, checksum))
        size = sum(array_payload(array) for array in found)
        payload += size if found and kind != "json" else max(size, len(data))
    scalars = scalar_meta(meta, every_text=clip is not None)
    if clip is not None:
        if text is not None:
            scalars.setdefault("text", load_text(*text))
        if (duration := audio.header_duration(clip)) is not None:
            scalars["duration"] = duration  # A stated one may be rounded, or in other units.
    return SampleInfo(key, tuple(infos), scalars or None, payload)


def array_payload(array: ArrayInfo) -> int:
    dtype = array.kind.dtype
    return math.prod(array.shape) * (2 if dtype == "bf16" else int(dtype[2:]))


def scalar_meta(meta: dict[str, Any], *, every_text: bool = False) -> dict[str, Any]:
    """The part of a sample's metadata that `where` and `split` can use."""
    return {
        name: value
        for name, value in meta.items()
        if isinstance(value, (int, float))
        or (isinstance(value, str) and (every_text or len(value) <= LONGEST_META_TEXT))
    }


def load_field(
    field: str, extension: str, data: Data, what: str, profile: Profile | None
) -> NDArray[Any]:
    """The array that `describe` called `field`, from a member that has to be decoded."""
    if member_type(extension, data) == "json":
        return dict(_json_arrays(extension, load_json(data, what)))[field]
    return load_array(_stored_arrays(extension, data, what)[field], what, profile)


def load_fields(
    extension: str, data: Data, what: str, profile: Profile | None
) -> dict[str, NDArray[Any]]:
    """Every array that `describe` finds in a member."""
    kind = member_type(extension, data)
    if kind == "json":
        return dict(_json_arrays(extension, load_json(data, what)))
    stored = _stored_arrays(extension, data, what) if kind in ("npz", "npy") else {}
    return {
        field: load_array(array, what, profile)
        for field, array in stored.items()
        if _array_info(field, array, what)
    }


def _field_name(extension: str, name: str | None = None) -> str:
    """ "tokens" for that array of `x.npz`, "codes" for `x.codes.npy`, "a.b" for b in `x.a.npz`."""
    stem = extension.lower().rpartition(".")[0]
    if name is None:
        return stem or extension.lower()
    return f"{stem}.{name}" if stem and name not in META_ARRAYS else name


def _stored_arrays(extension: str, data: Data, what: str) -> dict[str, npy.StoredArray]:
    if member_type(extension, data) == "npy":
        return {_field_name(extension): npy.read_npy(data, what)}
    return {_field_name(extension, name): a for name, a in npy.read_npz(data, what).items()}


def _array_info(field: str, array: npy.StoredArray, what: str) -> ArrayInfo | None:
    if array.dtype == bf16_arrays.CODED:
        shape = bf16_arrays.coded_shape(array.data, what)
        if math.prod(shape) >= 1 << 48:
            raise DamagedError(f"{what} has an impossible shape. Write the sample again.")
        return (
            ArrayInfo(ArrayKind(field, "bf16", len(shape), "binary"), 0, shape) if shape else None
        )
    is_bf16 = array.dtype == bf16_arrays.PLAIN
    if field in META_ARRAYS or not array.shape:
        return None
    if not is_bf16 and array.dtype.kind not in "biufc":
        return None
    offset = None if array.fortran else array.offset
    dtype, storage = "bf16" if is_bf16 else array.dtype.str, "binary" if offset is None else "raw"
    return ArrayInfo(ArrayKind(field, dtype, len(array.shape), storage), offset or 0, array.shape)


def _json_arrays(extension: str, value: Any) -> Iterator[tuple[str, NDArray[Any]]]:
    """The rectangular lists of numbers at the top of a JSON member."""
    for name, item in value.items() if isinstance(value, dict) else [(None, value)]:
        if not isinstance(item, list) or (item and isinstance(item[0], str | dict)):
            continue
        try:
            array = np.array(item)
        except (ValueError, OverflowError):
            continue
        if array.size == 0 or (array.dtype.kind == "i" and np.abs(array).max() < 1 << 31):
            yield _field_name(extension, name), array.astype("<i4")
        elif array.dtype.kind in "bif":
            yield _field_name(extension, name), array
