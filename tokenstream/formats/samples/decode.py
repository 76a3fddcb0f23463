"""A sample's members as Python values: arrays, JSON, text and metadata."""

import json
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from tokenstream.errors import DamagedError
from tokenstream.formats import npy
from tokenstream.formats.bf16 import arrays as bf16_arrays
from tokenstream.formats.bf16.container import Profile
from tokenstream.formats.text import encoding_of

META_ARRAYS = ("_meta", "_meta_json")

Data = bytes | memoryview


def member_type(extension: str, data: Data) -> str:
    """The last part of an extension, which says how to decode: "npy" for "codes.NPY"."""
    last = extension.rpartition(".")[2].lower()
    return "npy" if last == "bf16" and data[:6] == npy.MAGIC else last


def load_json(data: Data, what: str) -> Any:
    try:
        return json.loads(bytes(data))
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{what} is not valid JSON ({error}). Write the sample again.") from None


def load_array(stored: npy.StoredArray, what: str, profile: Profile | None) -> NDArray[Any]:
    if stored.dtype == bf16_arrays.CODED:
        return bf16_arrays.decode(stored.data, profile, what)
    return stored.load(what)


def array_meta(arrays: Mapping[str, npy.StoredArray], what: str) -> dict[str, Any]:
    """The metadata that an npz holds as JSON in `_meta` or `_meta_json`."""
    meta: dict[str, Any] = {}
    for name in META_ARRAYS:
        if (stored := arrays.get(name)) is not None and not stored.dtype.hasobject:
            text: bytes | memoryview = stored.data
            if stored.dtype.kind == "U":
                text = "".join(stored.load(what).flat).encode(errors="backslashreplace")
            if isinstance(value := load_json(text, f"{what}, array {name!r},"), dict):
                meta.update(value)
    return meta


def decode_sample(
    key: str, members: Mapping[str, Data], label: str, profile: Profile | None
) -> dict[str, Any]:
    """npz, npy, json and txt members decoded, the rest as bytes, and their metadata as "meta"."""
    sample: dict[str, Any] = {"__key__": key}
    meta: dict[str, Any] = {}
    for extension, data in members.items():
        what, kind = f"{label}: {key + '.' + extension!r}", member_type(extension, data)
        value: Any
        if kind == "npz":
            arrays = npy.read_npz(data, what)
            value = {name: _owned(load_array(a, what, profile)) for name, a in arrays.items()}
            meta.update(array_meta(arrays, what))
        elif kind == "npy":
            value = _owned(load_array(npy.read_npy(data, what), what, profile))
        elif kind == "json":
            value = load_json(data, what)
            meta.update(value if isinstance(value, dict) else {})
        elif kind == "txt":
            value = load_text(data, what)
        else:
            value = bytes(data)
        sample[extension.lower()] = value
    sample.setdefault("meta", meta)
    return sample


def load_text(data: Data, what: str) -> str:
    try:
        return str(data, encoding_of(bytes(data[:4]), "utf-8"))
    except UnicodeDecodeError as error:
        raise DamagedError(
            f"{what} is not UTF-8 text (at byte {error.start}). "
            "Save it as UTF-8, or read the bytes with SampleDataset(decode=False)."
        ) from None


def _owned(array: NDArray[Any]) -> NDArray[Any]:
    """A writable copy in native byte order, as `torch.from_numpy` needs."""
    return array.astype(array.dtype.newbyteorder("="))
