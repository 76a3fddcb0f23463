"""Order 2: when it is chosen, how widely it shuffles, and what it fetches."""

import gzip
import json
import time
from itertools import islice

import numpy as np
import pytest
import xxhash

import tokenstream as ts
from tests.support import GOLDEN, streams
from tests.support.steering import ids_of, numbered, rows_of_run
from tokenstream.formats.index.manifest import decode_manifest
from tokenstream.plan import strata
from tokenstream.plan.allocation import Demand, allocate_lanes
from tokenstream.plan.position import read_state
from tokenstream.plan.shuffle import random_keys
from tokenstream.readers.packed import opening, prefetch

TOKENS = 200_000


@pytest.fixture
def small_windows(monkeypatch):
    streams.shrink(monkeypatch, block=4000, run=6000, window=18_000, rows_in_a_lane=10)


def order_of(data):
    return read_state(ts.DataLoader(data).state_dict()).order


def as_release_1_wrote_it(folder):
    path = folder / "tokenstream.json"
    manifest = decode_manifest(path.read_bytes(), "")
    del manifest.info["order"]
    path.write_bytes(manifest.encode())
    return folder


def test_order_2_is_the_default_only_for_large_data_of_which_some_is_new(
    tmp_path, monkeypatch, caplog
):
    new, old = numbered(tmp_path / "new", 0, 600), numbered(tmp_path / "old", 1, 1200)
    as_release_1_wrote_it(old)
    monkeypatch.setattr(opening, "LARGE_TOKENS", 1000)
    both = ts.Mix([(old, 2), (new, 1)])
    assert order_of(ts.PackedDataset(new, seq_len=8)) == 1
    assert order_of(ts.PackedDataset(both, seq_len=8)) == 2
    assert order_of(ts.PackedDataset(both, seq_len=8, shuffle=False)) == 1
    assert order_of(ts.PackedDataset(old, seq_len=8, order=1)) == 1
    assert "order=2" not in caplog.text
    assert order_of(ts.PackedDataset(old, seq_len=8)) == 1
    assert caplog.text.count("order=2") == 1

    for saved in (1, 2):
        loader = ts.DataLoader(ts.PackedDataset(both, seq_len=8, order=saved))
        next(iter(loader))
        resumed = ts.DataLoader(ts.PackedDataset(both, seq_len=8))
        resumed.load_state_dict(loader.state_dict())
        assert streams.stream(resumed) == streams.stream(loader)


def test_data_that_was_shuffled_when_written_gets_no_advice(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(opening, "LARGE_TOKENS", 10)
    ts.tokenize([{"text": "some text"}] * 9, tmp_path, tokenizer="bytes", shuffle=True, workers=1)
    path = as_release_1_wrote_it(tmp_path) / "tokenstream.json"
    manifest = decode_manifest(path.read_bytes(), "")
    del manifest.info["shuffled"]
    path.write_bytes(manifest.encode())
    assert order_of(ts.PackedDataset(tmp_path, seq_len=8)) == 1 and not caplog.text


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_without_shuffling_both_orders_are_the_stored_one(corpus, packing):
    first, second = (
        ts.PackedDataset(corpus, seq_len=32, packing=packing, shuffle=False, order=order)
        for order in (1, 2)
    )
    assert streams.stream(first) == streams.stream(second)


@pytest.mark.parametrize("shard_size", ["1GB", "3kB"])
def test_a_sorted_source_is_spread_whether_it_is_one_shard_or_many(
    tmp_path, small_windows, shard_size
):
    source = numbered(tmp_path, 0, TOKENS, shard_size=shard_size)

    def skew(order):
        loader = ts.DataLoader(ts.PackedDataset(source, seq_len=32, order=order))
        skews = []
        for first in (0, 2000, 5000):
            pieces = [piece for row in loader.rows_at(first, 400) for piece in row]
            topics = [int(piece["key"][1:]) % 10**6 * 20 // TOKENS for piece in pieces]
            held = np.bincount(topics, [piece["length"] for piece in pieces], 20)
            skews.append(np.abs(held / held.sum() - 1 / 20).sum() / 2)
        return max(skews)

    assert skew(2) < 0.06 < skew(1) / 2


def test_each_pass_has_every_token_once_with_documents_cut_only_where_rows_end(
    tmp_path, small_windows
):
    source = numbered(tmp_path, 0, 50_000, longest=200)
    loader = ts.DataLoader(ts.PackedDataset(source, seq_len=37, batch_size=50, order=2))
    passes = [np.concatenate([batch["input_ids"] for batch in loader]) for _ in range(2)]
    assert sorted(ids_of(0, passes[0])) == sorted(ids_of(0, passes[1])) == list(range(50_000))
    assert not np.array_equal(*passes)
    assert all(piece["start"] == 0 for row in loader.rows_at(0, 1352) for piece in row[1:])


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_ranks_together_fetch_little_more_than_the_data(tmp_path, small_windows, packing):
    source, fetched = numbered(tmp_path, 0, 60_000), 0
    for rank in range(8):
        options = {"rank": rank, "world_size": 8, "lanes": 8, "packing": packing}
        loader = ts.DataLoader(
            ts.PackedDataset(source, seq_len=64, batch_size=64, order=2, **options)
        )
        before = loader.stats()["bytes_fetched"]
        list(loader)
        fetched += loader.stats()["bytes_fetched"] - before
    size = sum(path.stat().st_size for path in tmp_path.glob("*.zst"))
    tables = sum(path.stat().st_size for path in tmp_path.glob("_index/*"))
    assert size <= fetched <= 1.3 * size + (8 if packing == "best_fit" else 1.3) * tables


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_releasing_what_was_delivered_changes_no_batch(tmp_path, monkeypatch, packing):
    source = numbered(tmp_path, 0, 900_000, longest=3000)
    options = {"seq_len": 1000, "batch_size": 64, "order": 2, "packing": packing}
    expected, _ = rows_of_run(source, 896, **options)
    monkeypatch.setattr(prefetch, "_MANY_BYTES_HELD", 0)
    assert np.array_equal(rows_of_run(source, 896, **options)[0], expected)


def test_a_sequential_source_keeps_narrow_windows_in_order_2(tmp_path, small_windows):
    numbered(tmp_path / "own", 0, 30_000, format="tar")
    plain = (tmp_path / "own" / "shard-00000.tar").read_bytes()
    (tmp_path / "a.tgz").write_bytes(gzip.compress(plain, 1))
    data = ts.PackedDataset(tmp_path / "a.tgz", seq_len=50, batch_size=100, order=2)
    assert sorted(ids_of(0, *(batch["input_ids"].numpy() for batch in data))) == list(range(30_000))


@pytest.mark.parametrize(
    ("tokens", "lanes"),
    [
        ([1e5], [1]),
        ([30e6], [32]),
        ([600e6], [384]),
        ([1e12], [1536]),
        ([1e12, 2e10], [1536, 384]),
        ([5e9] * 20, [192] * 3 + [96] * 17),
        ([5e9] * 200, [16] * 200),
    ],
)
def test_lanes_follow_a_sources_size_and_share(tokens, lanes):
    demands = [
        Demand(n / sum(tokens), int(n) // 4096, int(2 * n), strata.WINDOW_SIZE, 1536)
        for n in tokens
    ]
    assert allocate_lanes(demands, 1536) == lanes


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("epoch_rows", [None, 40])
def test_the_next_epochs_first_windows_load_while_the_last_steps_train(tmp_path, order, epoch_rows):
    mix = ts.Mix([(numbered(tmp_path, 0, 6400), 1)], epoch_rows=epoch_rows)
    loader, plain = (
        ts.DataLoader(ts.PackedDataset(mix, seq_len=64, batch_size=20, order=order))
        for _ in range(2)
    )
    preloaded = loader.dataset._stream_reader.stream._options.preloaded
    for _ in loader:
        deadline = time.monotonic() + 30
        while not preloaded and time.monotonic() < deadline:
            time.sleep(0.01)
    assert preloaded
    before = loader.stats()["requests"]
    plain.set_epoch(1)
    assert streams.stream(loader) == streams.stream(plain)
    assert loader.stats()["requests"] - before < plain.stats()["requests"]


def test_a_default_epoch_that_repeats_a_source_says_so_once(tmp_path, caplog):
    large, small = numbered(tmp_path / "a", 0, 32_000), numbered(tmp_path / "b", 1, 8000)
    ts.PackedDataset(ts.Mix([(large, 1), (small, 1)], epoch_tokens=1e9), seq_len=8)
    ts.PackedDataset(ts.Mix([(large, 4), (small, 1)]), seq_len=8)
    assert not caplog.text
    ts.PackedDataset(ts.Mix([(large, 1), (small, 1)]), seq_len=8)
    assert caplog.text.count(f"{small} 4.0 times") == 1


def test_a_source_of_weight_0_is_not_read(tmp_path):
    first, second = numbered(tmp_path / "a", 0, 800), numbered(tmp_path / "b", 1, 800)
    data = ts.PackedDataset(ts.Mix([(first, 0), (second, 1)]), seq_len=8)
    assert {name for batch in data for name in batch.sources} == {str(second)} and len(data) == 100
    assert [line["share"] for line in data.summary()] == [0, 1]
    with pytest.raises(ValueError, match="above 0"):
        ts.Mix([(first, 0)])


def full_size_orders(folder):
    """The first rows' pieces on data that fills real blocks, runs and windows."""
    lengths = (random_keys(9000, "lengths") % np.uint64(1600)).tolist()
    ids = np.arange(1600, dtype=np.uint32) + 70_000
    for name, own in (("large", lengths), ("small", lengths[:2000])):
        with ts.ShardWriter(folder / name, format="tar") as writer:
            for number, length in enumerate(own):
                writer.write_tokens(ids[:length], key=f"d{number}")
    mix, orders = ts.Mix([(folder / "large", 9), (folder / "small", 1)]), {}
    for packing in ("concat", "best_fit"):
        state = None
        for name, source, seq_len in [
            ("one", folder / "large", 512),
            ("continued", mix, 1024),
            ("mixture", mix, 512),
        ]:
            loader = ts.DataLoader(
                ts.PackedDataset(source, seq_len=seq_len, packing=packing, order=2)
            )
            loader.set_epoch(3)
            if name == "continued":
                loader.continue_from(state)
            loader.seek(5000)
            state = loader.state_dict()
            rows = [
                [[p["key"], p["start"], p["length"]] for p in row]
                for row in loader.rows_at(4900, 300)
            ]
            delivered = [batch.sample_keys[0] for batch in islice(loader, 50)]
            assert delivered == [[piece[0] for piece in row] for row in rows[100:150]]
            digest = xxhash.xxh3_64_hexdigest(json.dumps(rows).encode())
            orders[f"{packing}, {name}"] = [len(loader), digest]
    return orders


def test_order_2_has_not_changed_at_full_size(tmp_path):
    assert full_size_orders(tmp_path) == json.loads((GOLDEN / "order_2.json").read_text())["orders"]


def golden_loaders():
    """On the stored sets, by name: the loader that saved a state, and the one that went on."""
    folder = GOLDEN / "v1"
    first = ts.Mix([(folder / "zstd", 2), (folder / "tar", 1)])
    second = ts.Mix([(folder / "tar", 2), (folder / "zstd", 1)], epoch_rows=30)
    return {
        f"order {order}": [
            ts.DataLoader(ts.PackedDataset(mix, seq_len=seq_len, order=order, seed=7))
            for mix, seq_len in [(first, 20), (second, 32)]
        ]
        for order in (1, 2)
    }


@pytest.mark.parametrize("name", ["order 1", "order 2"])
def test_sealed_states_resume_on_the_same_rows(name):
    saved = json.loads((GOLDEN / "order_2.json").read_text())["states"][name]
    for loader, (state, rest) in zip(golden_loaders()[name], saved, strict=True):
        loader.load_state_dict(state)
        assert [batch["input_ids"][0].tolist() for batch in islice(loader, 12)] == rest
