"""A fetched run of a pretokenized file, one document at a time, for the tools."""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenstream.catalog.containers import FetchedRun
from tokenstream.errors import DataError
from tokenstream.formats.tokens.table import NULL, DocumentTable


class StoredDocument(NamedTuple):
    sample: int  # its number in the run
    ids: NDArray[Any]
    mask: NDArray[np.bool_] | None


def documents_of(
    run: FetchedRun, samples: Container[int], *, skips_nulls: bool
) -> Iterator[StoredDocument]:
    table = run.table
    assert isinstance(table, DocumentTable)
    starts, lengths = table.placement.starts.tolist(), table.placement.lengths.tolist()
    for block, count in enumerate(table.placement.block_tokens):
        data = run.block(block)
        ids = np.frombuffer(data, table.kinds[0].numpy_dtype, count)
        mask = np.frombuffer(data[ids.nbytes :], bool) if len(table.kinds) > 1 else None
        has_negatives = ids.min(initial=0) < 0  # They may be in padding.
        for sample in filter(samples.__contains__, table.block_range(block)):
            own = slice(starts[sample], starts[sample] + lengths[sample])
            if lengths[sample] == NULL:
                if skips_nulls:
                    continue
                raise DataError(
                    f"{run.label}: the sample {table.keys[sample]!r} is null. To pass over such "
                    "samples, use Source(..., skip_missing=True)."
                )
            if has_negatives and (lowest := ids[own].min(initial=0)) < 0:
                raise DataError(
                    f"{run.label}: the sample {table.keys[sample]!r} has the id {lowest}, which "
                    "is below 0. If these are labels, give the ids instead; else check the dtype."
                )
            yield StoredDocument(sample, ids[own], None if mask is None else mask[own])
