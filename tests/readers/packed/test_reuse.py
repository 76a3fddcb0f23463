"""Buffers and batches come from pools, which only arrays of a real size do."""

import threading
import time

import numpy as np
import pytest
import torch

import tokenstream as ts
from tokenstream.plan import strata
from tokenstream.readers.packed import assembly, prefetch
from tokenstream.runtime import memory
from tokenstream.tokens import source


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("reuse"), np.random.default_rng(0)
    with ts.ShardWriter(folder, eos_id=1, shard_size="300kB") as writer:
        for key, size in enumerate(random.integers(1, 900, 3000)):
            ids = random.integers(2, 50_000, size)
            arrays = {"tokens": ids.astype("u2"), "loss_mask": ids % 3 > 0, "weight": ids / 2}
            writer.write({"__key__": str(key), "npz": arrays})
    return folder


def tensors(batch):
    return [batch[n] for n in ("input_ids", "labels", "position_ids")] + [batch.extras["weight"]]


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
@pytest.mark.parametrize("order", [1, 2])
def test_a_kept_batch_never_changes_and_no_old_value_shows(corpus, monkeypatch, order, packing):
    monkeypatch.setattr(source, "WINDOW_SIZE", 1 << 20)
    monkeypatch.setattr(strata, "WINDOW_SIZE", 1 << 20)
    options = {"order": order, "packing": packing, "extras": ["weight"], "lanes": 2}
    data = ts.PackedDataset(corpus, seq_len=1024, batch_size=16, **options)
    with monkeypatch.context() as fresh:
        fresh.setattr(memory.Pool, "empty", lambda _, shape, dtype: np.zeros(shape, dtype))
        expected = [tensors(batch) for batch in data]

    kept, addresses = [], set()
    for step, batch in enumerate(data):
        assert all(map(torch.equal, tensors(batch), expected[step]))
        addresses.add(batch["input_ids"].data_ptr())
        if step % 3 == 0:
            kept.append((tensors(batch)[step % 4][1:].numpy(), expected[step][step % 4][1:]))
        else:
            for tensor in tensors(batch):
                tensor.fill_(-5)  # A user may write into a batch.
    assert len(addresses) < len(expected) / 2
    for view, values in kept:
        np.testing.assert_array_equal(view, values)


def test_batches_that_a_thread_fills_ahead_are_the_same(corpus, monkeypatch):
    monkeypatch.setattr(strata, "WINDOW_SIZE", 1 << 20)
    monkeypatch.setattr(prefetch, "_MANY_BYTES_HELD", 0)  # Buffers are released on the way.
    options = {"order": 2, "packing": "concat", "extras": ["weight"], "lanes": 2}
    data = ts.PackedDataset(corpus, seq_len=1024, batch_size=16, **options)
    expected = [tensors(batch) for batch in data]
    fill, fillers = assembly._Group.fill, set()

    def noted(group):
        fillers.add(threading.current_thread().name)
        fill(group)

    monkeypatch.setattr(assembly._Group, "fill", noted)
    for batch, same in zip(data, expected, strict=True):
        assert all(map(torch.equal, tensors(batch), same))
        time.sleep(2 * assembly._BUSY_SECONDS)
    assert "tokenstream-fill" in fillers
