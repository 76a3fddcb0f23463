"""What the plan needs to know of a whole source. The manifest tells it for plain concatenation.

Anything else reads every index, once for each machine.
"""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tokenstream.catalog.catalog import Catalog
from tokenstream.catalog.listing import Shard
from tokenstream.catalog.runs import RunReader
from tokenstream.errors import DataError
from tokenstream.formats import npy
from tokenstream.formats.index.manifest import digest
from tokenstream.formats.index.table import Integers
from tokenstream.plan import position
from tokenstream.plan.best_fit import Packing, plan_wide_windows, plan_windows
from tokenstream.plan.strata import window_blocks
from tokenstream.plan.windows import Runs, Seed
from tokenstream.runtime.progress import progress_bar
from tokenstream.runtime.threads import prefetch_map
from tokenstream.storage import urls
from tokenstream.storage.cache import derived
from tokenstream.tokens.documents import find_documents, first_documents
from tokenstream.tokens.spec import TokenSpec

_CACHE_VERSION = 2
_WORTH_A_PROGRESS_BAR = 1_000_000  # samples


class SourceCounts(NamedTuple):
    runs: Runs
    packing: Packing | None
    # documents, overlong_documents, overlong_tokens, longest, missing_samples, stacked_codebooks
    counts: Counter[str]


class Planning(NamedTuple):
    """What best fit needs to choose its windows."""

    window_size: int
    seed: Seed
    is_wide: bool


class _RunCounts(NamedTuple):
    lengths: Integers
    counts: Counter[str]
    longest: int
    codebooks: set[int]
    block_starts: Integers  # the first document of each block, and then their number


def count_source(
    catalog: Catalog, spec: TokenSpec, reader: RunReader, planning: Planning
) -> SourceCounts:
    if _manifest_suffices(catalog, spec):
        documents = catalog.run_column("samples")
        tokens = _field_values(catalog, spec.field) + documents * spec.added_tokens
        counts = Counter(documents=int(documents.sum()))
        return SourceCounts(_runs(catalog, spec, tokens, documents), None, counts)
    options = [spec.identity(), spec.seq_len, spec.skip_missing, keys_digest(catalog, spec)]
    options += planning if spec.packing == "best_fit" else []
    key = digest([_CACHE_VERSION, position.VERSION, catalog.digest, *options])
    with derived.lock(key):
        if (found := _decode(derived.load(f"plans/{key}.npz"))) is None:
            found = _from_indexes(catalog, spec, reader, planning)
            derived.store(f"plans/{key}.npz", _encode(found))
    return found


def keys_digest(catalog: Catalog, spec: TokenSpec) -> str | None:
    """A lone file's key is its name, which the data's digest leaves out, and a filter may read."""
    names = [urls.name(s.url) for s in catalog.shards if s.entry["container"] == "file"]
    return digest(names) if names and spec.filter.reads_keys else None


def _manifest_suffices(catalog: Catalog, spec: TokenSpec) -> bool:
    def every_sample_is_one_document(shard: Shard) -> bool:
        summary, samples = shard.entry["fields"].get(spec.field), shard.entry["runs"]["samples"]
        return not samples or bool(
            summary and summary["flat"] and summary["samples"] == sum(samples)
        )

    return (
        (spec.packing, spec.overlong) == ("concat", "split")
        and not (spec.filter or spec.codebooks)
        and all(map(every_sample_is_one_document, catalog.shards))
    )


def _from_indexes(
    catalog: Catalog, spec: TokenSpec, reader: RunReader, planning: Planning
) -> SourceCounts:
    def count_shard(shard: Shard) -> list[_RunCounts]:
        return list(_count_runs(shard, spec, reader))

    lengths, block_starts, tokens, documents = [], [], [], []
    counts: Counter[str] = Counter()
    codebooks: set[int] = set()
    show = catalog.run_column("samples").sum() >= _WORTH_A_PROGRESS_BAR
    threads = 1 if urls.is_local(catalog.shards[0].url) else 8
    with progress_bar("Planning", len(catalog.shards), show=bool(show)) as advance:
        for shard_runs in prefetch_map(count_shard, catalog.shards, threads=threads):
            for run in shard_runs:
                if spec.packing == "best_fit":
                    lengths.append(run.lengths.astype(np.min_scalar_type(run.longest)))
                    block_starts.append(run.block_starts)
                tokens.append(run.lengths.sum())
                documents.append(len(run.lengths))
                counts.update(run.counts)
                counts["longest"] = max(counts["longest"], run.longest)
                codebooks |= run.codebooks
            advance(1)
    if spec.codebooks == "stack":
        if len(codebooks) > 1:
            raise DataError(
                f"{spec.field!r} has {sorted(codebooks)} codebooks in different samples, which "
                "cannot be stacked. Select one kind with where=, or use codebooks='interleave'."
            )
        counts["stacked_codebooks"] = max(codebooks, default=1)
    width = counts["stacked_codebooks"] or 1
    runs = _runs(catalog, spec, np.array(tokens, np.int64), np.array(documents, np.int64), width)
    if spec.packing != "best_fit":
        return SourceCounts(runs, None, counts)
    size, seed = planning.window_size, planning.seed
    if not planning.is_wide or seed is None:
        return SourceCounts(runs, plan_windows(runs, lengths, spec.seq_len, size, seed), counts)
    cuts = [
        starts[window_blocks(run_lengths, starts, memory)]
        for run_lengths, starts, memory in zip(lengths, block_starts, runs.memory, strict=True)
    ]
    packing = plan_wide_windows(runs, lengths, cuts, spec.seq_len, size, seed)
    return SourceCounts(runs, packing, counts)


def _count_runs(shard: Shard, spec: TokenSpec, reader: RunReader) -> Iterator[_RunCounts]:
    for table in reader.tables(shard):
        documents = find_documents(table, spec, urls.redact(shard.url))
        full = documents.stored + spec.added_tokens
        counts = Counter(
            documents=len(full),
            overlong_documents=int(np.count_nonzero(full > spec.seq_len)),
            overlong_tokens=int((full - documents.length).sum()),
            missing_samples=documents.missing,
        )
        codebooks = set(np.unique(documents.codebooks).tolist())
        starts = first_documents(table, documents) if shard.has_ranges else np.array([0, len(full)])
        yield _RunCounts(documents.length, counts, int(full.max(initial=0)), codebooks, starts)


def _field_values(catalog: Catalog, field: str) -> Integers:
    summaries = [shard.entry["fields"].get(field) for shard in catalog.shards]
    return np.array([n for summary in summaries if summary for n in summary["values"]], np.int64)


def _runs(
    catalog: Catalog, spec: TokenSpec, tokens: Integers, documents: Integers, width: int = 1
) -> Runs:
    payload, samples = catalog.run_column("payload"), catalog.run_column("samples")
    # A window's runs are all fetched at once, so even one that gives little has a floor.
    selected = np.maximum(payload * np.minimum(documents, samples) // samples, payload // 4)
    memory = np.maximum(selected, tokens * width * _bytes_per_token(catalog, spec))
    in_order = np.array([shard.is_sequential for shard in catalog.shards], bool)
    group = np.where(
        in_order[catalog.run_shard], catalog.first_run[catalog.run_shard], np.arange(len(tokens))
    )
    return Runs(tokens, memory, group)


def _bytes_per_token(catalog: Catalog, spec: TokenSpec) -> int:
    summaries = [shard.entry["fields"].get(spec.field) for shard in catalog.shards]
    dtypes = [dtype for summary in summaries if summary for dtype in summary["dtypes"]]
    stored = max((int(dtype[2:]) for dtype in dtypes), default=0)
    largest = max(spec.bos_id or 0, spec.eos_id or 0)
    widened = spec.token_offset or spec.codebook_offsets or largest >> 16
    return max(stored, 4 if widened else 2)


def _encode(found: SourceCounts) -> bytes:
    arrays = [("counts", np.frombuffer(json.dumps(found.counts).encode(), np.uint8))]
    for name, part in (("runs", found.runs), ("packing", found.packing)):
        arrays += [(f"{name}_{column}", a) for column, a in part._asdict().items()] if part else []
    return npy.write_npz(arrays)


def _decode(data: bytes | None) -> SourceCounts | None:
    with suppress(DataError, KeyError):
        arrays = {name: a.load("") for name, a in npy.read_npz(data or b"", "").items()}
        runs = Runs(*(arrays[f"runs_{column}"] for column in Runs._fields))
        packed = "packing_rows" in arrays
        packing = Packing(*(arrays[f"packing_{c}"] for c in Packing._fields)) if packed else None
        return SourceCounts(runs, packing, Counter(json.loads(arrays["counts"].tobytes())))
    return None
