"""One source, opened and planned as rows of tokens."""

import logging
from typing import Any

import numpy as np

from tokenstream.catalog.catalog import Catalog
from tokenstream.catalog.runs import RunReader
from tokenstream.catalog.source import SourceSpec
from tokenstream.errors import DataError
from tokenstream.formats.bf16 import arrays as bf16_arrays
from tokenstream.plan.best_fit import BestFitPass
from tokenstream.plan.concat import ConcatPass
from tokenstream.plan.windows import Pass
from tokenstream.storage import Storage
from tokenstream.tokens.counts import count_source
from tokenstream.tokens.documents import shape_of
from tokenstream.tokens.spec import PackOptions, field_summaries, resolve

WINDOW_SIZE = 13_824 << 10  # about three runs
_SMALLEST_WINDOW = 1 << 20

_log = logging.getLogger("tokenstream")


class TokenSource:
    def __init__(
        self,
        source: SourceSpec,
        storage: Storage,
        catalog: Catalog,
        options: PackOptions,
        *,
        seed: int | None,
        share: float = 1.0,
    ) -> None:
        """`seed` is None for the stored order. `share` of a mixture scales the windows."""
        self.name = source.name
        self.storage = storage
        self.catalog = catalog
        if not len(catalog.run_shard):
            raise DataError(f"{source.name} holds no samples. Check the URL, or write it again.")
        self.spec = resolve(source, catalog, options)
        self._seed, self._window_size = seed, max(_SMALLEST_WINDOW, int(WINDOW_SIZE * share))
        reader = RunReader(storage)
        members_seed = None if seed is None else (seed, "windows")
        self._runs, self._packing, self.counts = count_source(
            catalog, self.spec, reader, self._window_size, members_seed
        )
        self.tokens = int(self._runs.tokens.sum())
        self._check(reader)
        concat_rows = -(-self.tokens // options.seq_len)
        self.rows = concat_rows if self._packing is None else int(self._packing.rows.sum())
        stacked = self.counts["stacked_codebooks"]
        self.token_shape: tuple[int, ...] = (stacked,) if stacked else ()
        self.extras = {name: self._extra_type(name, reader) for name in options.extras}

    def plan(self, lanes: int, *which: int) -> Pass:
        """The pass that the numbers `which`, such as the epoch, name."""
        seed, seq_len = None if self._seed is None else (self._seed, *which), self.spec.seq_len
        if self._packing is None:
            return ConcatPass(self._runs, seq_len, lanes, self._window_size, seed)
        return BestFitPass(self._packing, seq_len, seed)

    def identity(self) -> dict[str, Any]:
        data = {"data": self.catalog.digest, "shards": len(self.catalog.shards)}
        return data | self.spec.identity()

    def left_out(self) -> dict[str, int]:
        """What the options leave out of, or cut in, each pass."""
        policy, overlong = self.spec.overlong, self.counts["overlong_documents"]
        tokens = self.counts["overlong_tokens"]
        return {
            "split_documents": overlong * (policy == "split" and self._packing is not None),
            "truncated_documents": overlong * (policy == "truncate"),
            "truncated_tokens": tokens * (policy == "truncate"),
            "dropped_documents": overlong * (policy == "drop"),
            "dropped_tokens": tokens * (policy == "drop"),
            "missing_samples": self.counts["missing_samples"],
        }

    def _check(self, reader: RunReader) -> None:
        name, spec, counts = self.name, self.spec, self.counts
        overlong = (
            f"{name}: {counts['overlong_documents']:,} of {counts['documents']:,} documents are "
            f"longer than seq_len={spec.seq_len} (the longest has {counts['longest']:,} tokens)"
        )
        if spec.overlong == "error" and counts["overlong_documents"]:
            raise DataError(
                f"{overlong}. Raise seq_len, or choose overlong='truncate', 'drop' or 'split'. "
                "Note that a split answer has lost its prompt."
            )
        if not counts["documents"] and spec.filter:
            table = reader.table(self.catalog.run(0))
            raise DataError(
                f"{name}: no sample is left by {spec.filter.identity()}. Check the names and "
                f"values against the metadata, such as {table.meta[0]!r:.300}."
            )
        if not self.tokens:
            cause = overlong if counts["overlong_tokens"] else f"{name}: every document is empty"
            raise DataError(f"{cause}, so there is nothing to pack.")
        if counts["overlong_tokens"]:
            lost = f"{counts['overlong_tokens']:,}"
            _log.warning("%s; overlong=%r leaves out %s tokens", overlong, spec.overlong, lost)

    def _extra_type(self, name: str, reader: RunReader) -> tuple[np.dtype[Any], tuple[int, ...]]:
        """An extra's dtype, and its shape for one token."""
        dtypes = {d for summary in field_summaries(self.catalog)[name] for d in summary["dtypes"]}
        if "bf16" in dtypes and len(dtypes) > 1:
            raise DataError(f"{self.name}: {name!r} is bf16 only in some samples.")
        dtype = bf16_arrays.PLAIN if "bf16" in dtypes else np.result_type(*dtypes).newbyteorder("=")
        shard = next(shard for shard in self.catalog.shards if name in shard.entry["fields"])
        table = next(table for table in reader.tables(shard) if len(table.arrays(name).sample))
        arrays = table.arrays(name)
        return dtype, shape_of(table, arrays, int(arrays.shape.prod(axis=1).argmax()))[1:]
