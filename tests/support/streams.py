"""Small corpora, and plain views of batches to compare."""

from itertools import pairwise

import numpy as np
import pytest

import tokenstream as ts
from tokenstream.formats.index import builder as index
from tokenstream.plan import allocation, best_fit, strata
from tokenstream.tokens import source as tokens
from tokenstream.writers import series


def shrink(monkeypatch, block=2048, run=2000, window=6000, rows_in_a_lane=8):
    """Make blocks, runs and windows tiny, so that a small corpus has many of each."""
    monkeypatch.setattr(series, "BLOCK_SIZE", block)
    monkeypatch.setattr(index, "RUN_PAYLOAD", run)
    monkeypatch.setattr(tokens, "WINDOW_SIZE", window)
    monkeypatch.setattr(tokens, "_SMALLEST_WINDOW", window // 12)
    monkeypatch.setattr(strata, "WINDOW_SIZE", run // 3)
    monkeypatch.setattr(best_fit, "_DOCUMENTS_IN_A_WINDOW", 40)
    monkeypatch.setattr(allocation, "_FEWEST_ROWS_IN_A_LANE", rows_in_a_lane)


def shrink_in_worker(_):
    """A spawned worker imports the package afresh."""
    shrink(pytest.MonkeyPatch())


def random_documents(count, seed=0, longest=60, vocab=(1, 50_000)):
    rng = np.random.default_rng(seed)
    return {
        f"doc{number}": rng.integers(*vocab, rng.integers(1, longest)).tolist()
        for number in range(count)
    }


def write(folder, documents, masks=None, **options):
    with ts.ShardWriter(folder, **options) as writer:
        for key, ids in documents.items():
            writer.write_tokens(ids, key=key, loss_mask=(masks or {}).get(key))
    return folder


def rows_of(batch):
    """Each row as a value that holds everything the model sees of it."""
    columns = (batch[name].tolist() for name in ("input_ids", "labels", "position_ids"))
    return [tuple(map(tuple, row)) for row in zip(*columns, strict=True)]


def stream(loader):
    """One pass as a flat list of rows, without the filler."""
    return [
        row
        for batch in loader
        for row, source in zip(rows_of(batch), batch.sources, strict=True)
        if source is not None
    ]


def steps_over_ranks(source, world_size, global_batch, *, state=None, loader=None, **options):
    """Each step's rows in stream order, gathered from a loader for each rank."""
    loaders = []
    for rank in range(world_size):
        data = ts.PackedDataset(
            source,
            batch_size=global_batch // world_size,
            rank=rank,
            world_size=world_size,
            **options,
        )
        loaders.append(ts.DataLoader(data, **(loader or {})))
        if state:
            loaders[-1].load_state_dict(state)
    first = loaders[0].rows
    return [
        [rows_of(batches[(first + i) % world_size])[i // world_size] for i in range(global_batch)]
        for batches in zip(*loaders, strict=True)
    ]


def segments_of(batch):
    """For each row, its (key, ids, labels) segments. The key of padding is None."""
    seq_len = batch["input_ids"].shape[1]
    ids, labels = batch["input_ids"].flatten().tolist(), batch["labels"].flatten().tolist()
    keys = [iter(row) for row in batch.sample_keys]
    rows = [[] for _ in keys]
    for start, stop in pairwise(batch["cu_seq_lens_q"].tolist()):
        row = start // seq_len
        rows[row].append((next(keys[row], None), ids[start:stop], labels[start:stop]))
    return rows
