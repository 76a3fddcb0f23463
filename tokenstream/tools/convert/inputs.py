"""What `convert` reads: a task's shards as samples, or as documents of tokens."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tokenstream.catalog.filters import Filter
from tokenstream.catalog.listing import Shard
from tokenstream.catalog.scanning import SampleStream
from tokenstream.errors import DataError
from tokenstream.formats import layouts
from tokenstream.formats.bf16.container import Profile
from tokenstream.formats.index.manifest import checksum
from tokenstream.formats.samples import decode as members
from tokenstream.formats.samples.describe import describe, load_fields
from tokenstream.formats.samples.keys import FileKeys
from tokenstream.storage import FileInfo, Storage, urls
from tokenstream.tokens.prepacked import check_lengths, document_ends

Items = Sequence[Shard | FileInfo]


class Sample(NamedTuple):
    key: str
    members: dict[str, bytes]
    label: str


class Document(NamedTuple):
    key: str
    tokens: NDArray[Any]
    mask: NDArray[Any] | None
    meta: dict[str, Any]
    label: str


class Samples:
    """The samples that `keeps` selects, checked against the shards' indexes where they have any."""

    def __init__(self, storage: Storage, items: Items, keeps: Filter) -> None:
        self._storage, self._items, self._keeps = storage, items, keeps
        self.count = 0
        self.metadata: bytes | None = None  # a lone shard's manifest.json, while it stays true

    def __iter__(self) -> Iterator[Sample]:
        file_keys, keeps = FileKeys(), self._keeps
        file_names: set[str] = set()
        for item in self._items:
            label, entry = urls.redact(item.url), item.entry if isinstance(item, Shard) else None
            stream = SampleStream(self._storage, item.url, entry)
            for key, found in stream:
                parts = [(extension, 0, member.data) for extension, member in found.items()]
                if not keeps or keeps.keeps(key, describe(key, parts, label).meta or {}, label):
                    if stream.is_lone_file:
                        name = urls.name(item.url)
                        if name in file_names:
                            # Not a count, which other files would change. A split goes by the key.
                            name = f"{key}-{checksum(parts[0][2])}.{parts[0][0]}"
                        file_names.add(name)
                        key = file_keys.key_for(name)
                    self.count += 1
                    yield Sample(key, {extension: data for extension, _, data in parts}, label)
            self.metadata = stream.metadata if len(self._items) == 1 and not keeps else None


@dataclass(frozen=True)
class DocumentReader:
    field: str
    mask_field: str | None
    skip_missing: bool
    batch_axis: bool | None
    prepacked: bool
    boundary_id: int | None  # what ends a document in a packed row that states no lengths
    profile: Profile | None

    def documents(self, sample: Sample) -> Iterator[Document]:
        """A packed row holds several documents, and so does a token file's batch."""
        key, label = sample.key, sample.label
        arrays: dict[str, NDArray[Any]] = {}
        for extension, data in sample.members.items():
            what = f"{label}: {key + '.' + extension!r}"
            arrays = load_fields(extension, data, what, self.profile) | arrays
        tokens, mask = arrays.get(self.field), arrays.get(self.mask_field or "")
        if tokens is None and self.skip_missing:
            return
        if tokens is None:
            raise DataError(
                f"{label}: the sample {key!r} has no array {self.field!r} of numbers. "
                "To pass over such samples, use Source(..., skip_missing=True)."
            )
        meta = self._meta(sample, arrays)
        if self.prepacked:
            if (lengths := arrays.get(layouts.PACKED_LENGTHS)) is not None:
                check_lengths(lengths, tokens.shape[-1], key, label)
            ends = document_ends(tokens.T, lengths, self.boundary_id)
            for number, (start, end) in enumerate(pairwise([0, *ends])):
                part = None if mask is None else mask[..., start:end]
                yield Document(f"{key}-{number}", tokens[..., start:end], part, meta, label)
        elif layouts.has_batch_axis(tokens.shape, meta, self.batch_axis):
            meta = layouts.item_meta(meta)
            for number, item in enumerate(tokens):
                part = mask[number] if mask is not None and mask.shape == tokens.shape else mask
                yield Document(f"{key}-{number}", item, part, meta, label)
        else:
            yield Document(key, tokens, mask, meta, label)

    def _meta(self, sample: Sample, arrays: dict[str, NDArray[Any]]) -> dict[str, Any]:
        carriers = {e: data for e, data in sample.members.items() if re.search("(?i)npz|json", e)}
        meta = members.decode_sample(sample.key, carriers, sample.label, self.profile)["meta"]
        taken = (self.field, self.mask_field, layouts.PACKED_LENGTHS if self.prepacked else None)
        return {n: value for n, value in meta.items() if n not in taken or n not in arrays}
