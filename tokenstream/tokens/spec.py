"""How one source is read as tokens, once every "auto" has been resolved against its catalog."""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tokenstream.catalog.catalog import Catalog
from tokenstream.catalog.filters import Filter
from tokenstream.catalog.source import SourceSpec, SpecialId
from tokenstream.errors import DataError
from tokenstream.formats import layouts
from tokenstream.formats.index.manifest import FieldSummary
from tokenstream.formats.tokens.columns import MASK

PACKINGS = ("auto", "concat", "best_fit", "prepacked")
OVERLONG_POLICIES = ("auto", "split", "truncate", "drop", "error")

_ABOUT_LOSS = re.compile(r"mask|label|target|loss", re.IGNORECASE)
_log = logging.getLogger("tokenstream")


@dataclass(frozen=True)
class RowOptions:
    """The data set's options, which all its sources share."""

    seq_len: int
    packing: str = "auto"
    overlong: str = "auto"
    eos_id: SpecialId = "auto"
    bos_id: SpecialId = "auto"
    extras: tuple[str, ...] = ()


@dataclass(frozen=True)
class TokenSpec:
    seq_len: int
    packing: str
    overlong: str
    field: str
    mask_field: str | None
    extras: tuple[str, ...]
    filter: Filter
    skip_missing: bool
    bos_id: int | None
    eos_id: int | None
    boundary_id: int | None  # what ends a document inside a prepacked row
    token_offset: int
    codebooks: str | None
    codebook_offsets: int | tuple[int, ...]
    batch_axis: bool | None

    @property
    def added_tokens(self) -> int:
        return (self.bos_id is not None) + (self.eos_id is not None)

    @property
    def needs_lengths(self) -> bool:
        """Whether the number of its rows depends on each document."""
        is_plain = (self.packing, self.overlong) == ("concat", "split")
        return not is_plain or bool(self.filter or self.codebooks)

    def identity(self) -> dict[str, Any]:
        """The options that change the stream, as plain data."""
        return {
            "packing": self.packing,
            "overlong": self.overlong if self.overlong in ("truncate", "drop") else None,
            "field": self.field,
            "mask_field": self.mask_field,
            "bos_id": self.bos_id,
            "eos_id": self.eos_id if self.boundary_id is None else self.boundary_id,
            "token_offset": self.token_offset or None,
            "codebooks": self.codebooks,
            "codebook_offsets": self.codebook_offsets or None,
            "batch_axis": self.batch_axis,
            **self.filter.identity(),
        }


def resolve(source: SourceSpec, catalog: Catalog, options: RowOptions) -> TokenSpec:
    fields = field_summaries(catalog)
    mask_field = source.mask_field
    if mask_field and catalog.pretokenized_files:  # It chose the columns that became their mask.
        if mask_field != MASK and len(catalog.pretokenized_files) < len(catalog.shards):
            raise DataError(
                f"{source.name} holds shards and pretokenized files, which cannot share "
                f"mask_field={mask_field!r}. Give them as separate sources of a Mix."
            )
        mask_field = MASK
    if mask_field == MASK and mask_field not in fields:
        mask_field = None
    field = source.field or find_token_field(source.name, catalog, [mask_field, *options.extras])
    for name in filter(None, (field, mask_field, *options.extras)):
        if name not in fields:
            raise DataError(
                f"{source.name} has no array named {name!r}. It has: {_names(fields) or 'none'}."
            )
    if not _holds_integers(fields[field]):
        raise DataError(f"{source.name}: {field!r} holds {_dtypes(fields[field])}, not token ids.")

    packing, overlong = options.packing, options.overlong
    if packing == "auto":
        packing = "best_fit" if mask_field else "concat"
        packing = "prepacked" if holds_packed_rows(catalog) else packing
    if overlong == "auto":
        overlong = "error" if mask_field and packing == "best_fit" else "split"
    bos_id = _special_id("bos_id", source.bos_id, options.bos_id, source, catalog)
    eos_id = _special_id("eos_id", source.eos_id, options.eos_id, source, catalog)
    return TokenSpec(
        seq_len=options.seq_len,
        packing=packing,
        overlong=overlong,
        field=field,
        mask_field=mask_field,
        extras=options.extras,
        filter=source.filter,
        skip_missing=source.skip_missing,
        bos_id=None if packing == "prepacked" else bos_id,
        eos_id=None if packing == "prepacked" else eos_id,
        boundary_id=eos_id if packing == "prepacked" else None,
        token_offset=source.token_offset,
        codebooks=source.codebooks,
        codebook_offsets=source.codebook_offsets,
        batch_axis=source.batch_axis,
    )


def warn_of_unused(source: SourceSpec, catalog: Catalog, options: RowOptions) -> None:
    """Name the arrays and options that look as if they shaped the loss or the rows, but do not."""
    spec = resolve(source, catalog, options)
    used = (spec.field, spec.mask_field, *spec.extras)
    unused = [n for n in field_summaries(catalog) if n not in used and _ABOUT_LOSS.search(n)]
    if unused and source.mask_field is not None:
        _log.warning(
            "%s has the arrays %s, which are not used. Name a loss mask with Source(..., "
            "mask_field=...), deliver other arrays with extras=, or pass mask_field=None.",
            *(source.name, _names(unused)),
        )
    bos_id = options.bos_id if source.bos_id == "auto" else source.bos_id
    if spec.packing == "prepacked" and isinstance(bos_id, int):
        _log.warning("%s: bos_id is not used, since nothing is added to packed rows.", source.name)


def field_summaries(catalog: Catalog) -> dict[str, list[FieldSummary]]:
    """Each array's summaries, from the shards that have it."""
    fields: dict[str, list[FieldSummary]] = {}
    for shard in catalog.shards:
        for name, summary in shard.entry["fields"].items():
            fields.setdefault(name, []).append(summary)
    return fields


def holds_packed_rows(catalog: Catalog) -> bool:
    return all(shard.entry["layout"] == layouts.PACKED_JSON for shard in catalog.shards)


def find_token_field(name: str, catalog: Catalog, taken: Collection[str | None] = ()) -> str:
    fields = field_summaries(catalog)
    if len(named := catalog.info_values("field")) == 1 and named[0] in fields:
        return str(named[0])
    if layouts.PACKED_IDS in fields and holds_packed_rows(catalog):
        return layouts.PACKED_IDS
    candidates = [
        field
        for field, summaries in fields.items()
        if field not in taken
        and not field.endswith("mask")
        and _holds_integers(summaries)
        and any(sum(summary["values"]) for summary in summaries)
    ]
    # Beside real arrays, a JSON list is metadata.
    candidates = [field for field in candidates if not fields[field][0]["json"]] or candidates
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise DataError(
            f"{name} has several arrays that could be the tokens: {_names(candidates)}. "
            f"Choose one with Source(..., field={candidates[0]!r})."
        )
    raise DataError(
        f"{name} holds no tokens: no sample has integers in an npz, npy or JSON member. "
        "Tokenize text with `tokenstream write`, or read other samples with SampleDataset."
    )


def _special_id(
    name: str, own: SpecialId, shared: SpecialId, source: SourceSpec, catalog: Catalog
) -> int | None:
    for choice in (own, shared):
        if choice != "auto":
            return None if _is_stored(choice, source, catalog) else choice
    if len(named := catalog.info_values(name)) > 1:
        raise DataError(
            f"The shards of {source.name} disagree on their {name}: {_names(named)}. "
            f"Pass {name}=, or give them as separate sources of a Mix."
        )
    if named[0] is None:
        return None
    if not 0 <= named[0] < (1 << 63) - source.token_offset:
        raise DataError(
            f"The manifest of {source.name} gives the {name} {named[0]!r:.40}, which is no token "
            f"id. Pass {name}= with the right one, or None."
        )
    return int(named[0]) + source.token_offset


def _is_stored(special: int | None, source: SourceSpec, catalog: Catalog) -> bool:
    """Whether it is the delimiter that lies between the documents already."""
    stored = (shard.pretokenized and shard.pretokenized.delimiter for shard in catalog.shards)
    return all(found and found.id + source.token_offset == special for found in stored)


def _holds_integers(summaries: list[FieldSummary]) -> bool:
    return all(dtype[1] in "iu" for summary in summaries for dtype in summary["dtypes"])


def _dtypes(summaries: list[FieldSummary]) -> str:
    return _names({dtype: None for summary in summaries for dtype in summary["dtypes"]})


def _names(names: Collection[object]) -> str:
    return ", ".join(map(repr, list(names)[:20]))
