"""Sources and mixtures: descriptions of what to read. They do no I/O."""

import copy
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Literal

from tokenstream.arguments import whole_number
from tokenstream.catalog.filters import Share, parse_where
from tokenstream.storage import urls

Url = str | os.PathLike[str]
Location = Url | Iterable[Url]
SpecialId = int | Literal["auto"] | None


def location_urls(location: Location) -> tuple[str, ...]:
    items = [location] if isinstance(location, str | os.PathLike) else location
    if not isinstance(items, Iterable) or isinstance(items, bytes):
        raise TypeError(f"A source must be a URL, a list of URLs or a Source, not {location!r:.60}")
    # A set has no order that other processes would share.
    normalized = [urls.normalize(item) for item in items]
    if not normalized:
        raise ValueError("The list of URLs is empty.")
    return tuple(sorted(normalized) if isinstance(items, set | frozenset) else normalized)


def special_id(value: object, name: str) -> SpecialId:
    if value is None:
        return None
    return "auto" if value == "auto" else whole_number(value, name)


class Source:
    """Where some samples are, with the options that belong to them alone.

    Args:
        url: A folder or prefix, a file, a glob, a brace pattern, or a list of them.
        name: What `batch.sources` and summaries call it. By default, its URL.
        field: The array that holds the tokens. Needed only where there is more than one.
        mask_field: The array that holds the loss mask, where samples have it. None ignores masks.
        where: Conditions on metadata: a value, a list of values, or a `(low, high)` range.
        skip_missing: Pass over, and count, samples that lack `field`. By default they raise.
        token_offset: Added to every stored id.
        eos_id: Replaces the data set's `eos_id` for this source. `token_offset` is not added to it.
        bos_id: Likewise.
        codebooks: How to read `(K, T)` arrays: "interleave" into K * T tokens, frame by frame, or
            "stack", which gives `input_ids` the shape `[batch_size, K, seq_len]`.
        codebook_offsets: Added to each codebook's ids. One integer n means 0, n, 2n and so on.
        batch_axis: Whether the first axis counts documents. By default it does in token files.
    """

    def __init__(
        self,
        url: Location,
        *,
        name: str | None = None,
        field: str | None = None,
        mask_field: str | None = "loss_mask",
        where: Mapping[str, Any] | None = None,
        skip_missing: bool = False,
        token_offset: int = 0,
        eos_id: SpecialId = "auto",
        bos_id: SpecialId = "auto",
        codebooks: Literal["interleave", "stack"] | None = None,
        codebook_offsets: int | Sequence[int] = 0,
        batch_axis: bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._urls = location_urls(url)
        more = f" and {len(self._urls) - 1} more" if len(self._urls) > 1 else ""
        self._label = urls.redact(self._urls[0]) + more
        self.name = name or self._label
        if codebooks not in (None, "interleave", "stack"):
            raise ValueError(f"codebooks must be 'interleave' or 'stack', not {codebooks!r}")
        self._codebook_offsets: int | tuple[int, ...] = (
            whole_number(codebook_offsets, "codebook_offsets")
            if isinstance(codebook_offsets, Integral | int)
            else tuple(whole_number(offset, "codebook_offsets") for offset in codebook_offsets)
        )
        if self._codebook_offsets and codebooks is None:
            raise ValueError("codebook_offsets needs codebooks='interleave' or codebooks='stack'")
        self._field, self._mask_field, self._skip_missing = field, mask_field, skip_missing
        self._filter = parse_where(where)
        self._token_offset = whole_number(token_offset, "token_offset")
        self._eos_id, self._bos_id = special_id(eos_id, "eos_id"), special_id(bos_id, "bos_id")
        self._codebooks, self._batch_axis = codebooks, batch_axis
        self._storage_options = dict(storage_options or {})

    def split(
        self, fraction: float, *, by: str | None = None, seed: int = 0
    ) -> tuple["Source", "Source"]:
        """Two sources: the rest, and about `fraction` of the samples, held out by a stable hash.

        Samples with the same value of the metadata field `by` stay together. By default that is
        `video_id` where a sample has one, and else its key.
        """
        if not isinstance(fraction, Real) or not 0 < float(fraction) < 1:
            raise ValueError(f"fraction must be between 0 and 1, not {fraction!r}")
        rest, held_out = copy.copy(self), copy.copy(self)
        for side in (rest, held_out):
            share = Share(float(fraction), by, whole_number(seed, "seed"), side is held_out)
            side._filter = replace(self._filter, shares=(*self._filter.shares, share))
        return rest, held_out

    def __repr__(self) -> str:
        return f"Source({self._label!r}, name={self.name!r})"


def as_source(source: Source | Location, storage_options: Mapping[str, Any] | None) -> Source:
    """`source` as a Source, whose own storage options win over the ones given here."""
    if not isinstance(source, Source):
        return Source(source, storage_options=storage_options)
    merged = copy.copy(source)
    merged._storage_options = source._storage_options or dict(storage_options or {})
    return merged


class Mix:
    """Sources and their weights, which are shares of the tokens. Each row is from one source.

    By default an epoch lasts until every source has been read through, and smaller ones repeat,
    reshuffled each time. With `epoch_rows` or `epoch_tokens`, an epoch has that length, and the
    next one takes up each source where the last one stopped.
    """

    def __init__(
        self,
        sources: Iterable[tuple[Source | Location, float]],
        *,
        epoch_rows: int | None = None,
        epoch_tokens: int | None = None,
    ) -> None:
        self._sources: list[Source] = []
        self._weights: list[float] = []
        for pair in sources.items() if isinstance(sources, Mapping) else sources:
            if (
                not isinstance(pair, tuple | list)
                or len(pair) != 2
                or not isinstance(pair[1], Real)
            ):
                raise TypeError("Mix takes a list of (source, weight) pairs")
            source, weight = as_source(pair[0], None), float(pair[1])
            if not 0 < weight < math.inf:
                raise ValueError(f"The weight of {source.name} must be above 0, not {weight}")
            self._sources.append(source)
            self._weights.append(weight)
        if not self._sources:
            raise ValueError("Mix needs at least one source")
        if epoch_rows is not None and epoch_tokens is not None:
            raise ValueError("Give epoch_rows or epoch_tokens, not both")
        self._epoch_rows = None if epoch_rows is None else whole_number(epoch_rows, "epoch_rows", 1)
        self._epoch_tokens = (
            None if epoch_tokens is None else whole_number(epoch_tokens, "epoch_tokens", 1)
        )

    def __repr__(self) -> str:
        return f"Mix({list(zip(self._sources, self._weights, strict=True))})"
