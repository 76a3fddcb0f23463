import copy
import pickle
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
import torch

import tokenstream as ts
from tests.support import streams
from tests.support.streams import random_documents, segments_of, stream, write


def random_case(seed):
    rng = np.random.default_rng(seed)
    seq_len = int(rng.choice([1, 2, 7, 16, 64]))
    around = [0, 0, 1, seq_len - 2, seq_len - 1, seq_len, seq_len + 1, 2 * seq_len, 9 * seq_len + 3]
    vocab = [[0, 1, 200], [0, 65_535, *range(1, 999)], [0, 65_535, 150_000, *range(1, 99)]]
    documents = {}
    for number in range(int(rng.choice([1, 3, 40, 400]))):
        length = rng.choice(around) if rng.random() < 0.4 else rng.integers(seq_len + 1)
        documents[f"d{number}"] = rng.choice(vocab[rng.integers(3)], max(0, length)).tolist()
    documents["d0"] += [0, 65_535, 150_000][: 1 + seed % 3]
    masks = {
        k: rng.integers(2, size=len(ids)).tolist() for k, ids in documents.items() if k != "d1"
    }
    options = {
        "seq_len": seq_len,
        "batch_size": int(rng.choice([1, 3, 8])),
        "packing": ["concat", "best_fit"][seed % 2],
        "overlong": ["split", "split", "split", "truncate", "drop"][seed % 5],
        "eos_id": [None, 0, 65_535, 150_001][rng.integers(4)],
        "bos_id": [None, None, 70_000][rng.integers(3)],
        "pad_id": int(rng.choice([0, 65_535, 200_000])),
        "shuffle": bool(rng.random() < 0.8),
        "lanes": int(rng.choice([1, 3, 16])),
        "seed": seed,
    }
    return documents, masks if rng.random() < 0.5 else {}, options


def reference(documents, masks, options):
    """Each document as the (id, is learned) pairs that an epoch must deliver."""
    expected = {}
    for key, ids in documents.items():
        pairs = list(zip(ids, masks.get(key, [1] * len(ids)), strict=True))
        if options["bos_id"] is not None:
            pairs.insert(0, (options["bos_id"], 1))
        if options["eos_id"] is not None:
            pairs.append((options["eos_id"], pairs[-1][1] if pairs else 1))
        if len(pairs) > options["seq_len"] and options["overlong"] != "split":
            pairs = pairs[: options["seq_len"]] if options["overlong"] == "truncate" else []
        if pairs:
            expected[key] = pairs
    return expected


def piece(pairs):
    ids = [token for token, _ in pairs]
    return ids, [-100] + [token if learned else -100 for token, learned in pairs[1:]]


def check_batch(batch, options):
    shape = (options["batch_size"], options["seq_len"])
    for name in ("input_ids", "labels", "position_ids"):
        assert (batch[name].dtype, batch[name].shape) == (torch.int64, shape)
    edges = batch["cu_seq_lens_q"]
    lengths = edges.diff().tolist()
    assert edges.dtype == torch.int32 and edges.equal(batch["cu_seq_lens_k"])
    assert edges[0] == 0 and min(lengths) > 0
    assert set(range(0, shape[0] * shape[1] + 1, shape[1])) <= set(edges.tolist())
    assert batch["position_ids"].flatten().tolist() == [p for n in lengths for p in range(n)]
    assert batch["max_length_q"] == batch["max_length_k"] == max(lengths)
    assert type(batch["max_length_q"]) is int and batch["use_cache"] is False and len(batch) == 8
    assert batch.num_targets == (batch["labels"] != -100).sum()


@pytest.mark.parametrize("seed", range(120))
def test_every_token_arrives_once_and_in_order(tmp_path, monkeypatch, seed):
    documents, masks, options = random_case(seed)
    streams.shrink(monkeypatch, window=[300, 6000, 10**7][seed % 7 % 3])
    write(tmp_path, documents, masks, shard_size="20kB", format=["tar", "tar.zst"][seed // 2 % 2])
    expected = reference(documents, masks, options)
    if not expected:
        with pytest.raises(ts.DataError, match="nothing to pack"):
            ts.PackedDataset(tmp_path, **options)
        return
    loader = ts.DataLoader(ts.PackedDataset(tmp_path, **options))
    loader.set_epoch(seed % 3)
    batches = list(loader)
    assert len(batches) == len(loader)
    for batch in batches:
        check_batch(batch, options)

    rows = [row for batch in batches for row in segments_of(batch)]
    real = sum(row[0][0] is not None for row in rows)
    assert len(rows) - real < options["batch_size"]
    tape_order = sorted(range(real), key=lambda row: (row % options["lanes"], row))  # lane by lane
    pieces = defaultdict(list)
    for row in [*tape_order, *range(real, len(rows))]:
        for key, ids, labels in rows[row]:
            pieces[key].append((ids, labels))
    padding = pieces.pop(None, [])
    assert all(set(ids) == {options["pad_id"]} and set(ls) == {-100} for ids, ls in padding)
    assert pieces.keys() == expected.keys()

    seq_len = options["seq_len"]
    if options["packing"] == "concat":
        # One tape: each document is cut exactly where rows end, and only the last row is padded.
        assert len(padding) <= 1 + len(rows) - real
        order, position = dict.fromkeys(pieces), 0
        assert options["shuffle"] or list(order) == list(expected)
        for key in order:
            pairs = expected[key]
            cuts = sorted({0, *range(-position % seq_len, len(pairs), seq_len), len(pairs)})
            assert pieces[key] == [piece(pairs[a:b]) for a, b in pairwise(cuts)]
            position += len(pairs)
    else:
        arrange = sorted if options["shuffle"] else list
        for key, pairs in expected.items():
            whole_rows = [piece(pairs[at : at + seq_len]) for at in range(0, len(pairs), seq_len)]
            assert arrange(pieces[key]) == arrange(whole_rows)

    stats, given = loader.stats(), reference(documents, masks, options | {"overlong": "split"})
    assert stats["tokens"] == sum(map(len, expected.values()))
    left_out = stats["truncated_tokens"] + stats["dropped_tokens"]
    assert stats["tokens"] + left_out == sum(map(len, given.values()))
    assert stats["padding_tokens"] == sum(len(ids) for ids, _ in padding)


def test_the_manifests_eos_is_added_exactly_once_unless_overridden(tmp_path):
    write(tmp_path, {"a": [1, 2], "b": [3]}, eos_id=9)
    for options, row in [
        ({}, [1, 2, 9, 3, 9, 0]),
        ({"eos_id": None}, [1, 2, 3, 0, 0, 0]),
        ({"eos_id": 7}, [1, 2, 7, 3, 7, 0]),
    ]:
        (batch,) = ts.PackedDataset(tmp_path, seq_len=6, shuffle=False, **options)
        assert batch["input_ids"].tolist() == [row]


def test_long_answers_are_refused_by_default_with_their_count_and_the_choices(tmp_path):
    documents = {"a": [1] * 9, "b": [1] * 8, "c": [1] * 20}
    write(tmp_path / "chat", documents, masks={key: [1] * len(d) for key, d in documents.items()})
    with pytest.raises(ts.DataError, match=r"2 of 3 documents.*20 tokens.*'truncate', 'drop' or"):
        ts.PackedDataset(tmp_path / "chat", seq_len=8)
    plain = ts.PackedDataset(write(tmp_path / "plain", documents), seq_len=8, packing="best_fit")
    assert ts.DataLoader(plain).stats()["split_documents"] == 2


def test_drop_last_drops_and_counts_only_the_incomplete_step(corpus):
    full = stream(ts.PackedDataset(corpus, seq_len=32, batch_size=7))
    loader = ts.DataLoader(ts.PackedDataset(corpus, seq_len=32, batch_size=7, drop_last=True))
    assert len(full) % 7 and len(loader) == len(full) // 7
    assert stream(loader) == full[: len(full) // 7 * 7]
    assert (loader.stats()["dropped_rows"], loader.epoch) == (len(full) % 7, 1)


def test_seeds_and_epochs_change_the_order_but_not_the_length(setup):
    source, options = setup
    loader = ts.DataLoader(ts.PackedDataset(source, **options))
    first, second = stream(loader), stream(loader)
    assert first == stream(ts.PackedDataset(source, **options, seed=0))
    other_seed = stream(ts.PackedDataset(source, **options, seed=1))
    assert len(first) == len(second) == len(loader)
    for other in (second, other_seed):
        assert sum(a == b for a, b in zip(first, other, strict=False)) < len(first) / 10


def padding_share(folder, lengths):
    with ts.ShardWriter(folder) as writer:
        ids = np.full(lengths.max(), 300, np.uint16)
        for length in lengths.tolist():
            writer.write_tokens(ids[:length])
    loader = ts.DataLoader(
        ts.PackedDataset(folder, seq_len=2048, batch_size=64, packing="best_fit")
    )
    real = sum(int(batch["input_ids"].count_nonzero()) for batch in loader)
    assert real == lengths.sum()
    return 1 - real / (len(loader) * 64 * 2048)


def test_best_fit_pads_real_fine_tuning_lengths_by_under_half_a_per_cent(tmp_path, real_data):
    lengths = np.loadtxt(real_data / "sft_lengths.txt", dtype=int)
    assert padding_share(tmp_path, np.random.default_rng(0).choice(lengths, 200_000)) <= 0.005


def test_best_fit_pads_log_normal_lengths_by_under_half_a_per_cent(tmp_path):
    lengths = np.random.default_rng(0).lognormal(np.log(300), 1, 40_000).astype(int) + 1
    assert padding_share(tmp_path, lengths) <= 0.005


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
@pytest.mark.parametrize("tiny", [False, True], ids=["shards under a run", "shards of many runs"])
def test_a_corpus_that_is_stored_sorted_is_well_mixed(tmp_path, monkeypatch, packing, tiny):
    if tiny:
        streams.shrink(monkeypatch, block=8192, run=4000, window=12_000)
    rng = np.random.default_rng(0)
    with ts.ShardWriter(tmp_path) as writer:
        for kind in range(64):
            for length in rng.integers(10, 90, 150):
                writer.write_tokens(np.full(length, 300 + kind))
            writer.next_shard()
    assert len(list(tmp_path.glob("shard-*"))) == 64
    data = ts.PackedDataset(tmp_path, seq_len=256, batch_size=64, packing=packing, drop_last=True)
    assert np.mean([(batch["input_ids"].unique() >= 300).sum() for batch in data]) >= 24


def test_documents_in_a_best_fit_row_do_not_drift_through_the_epoch(tmp_path):
    lengths = np.random.default_rng(0).lognormal(np.log(30), 1, 20_000).astype(int) + 1
    write(tmp_path, {f"d{n}": np.ones(length, np.uint8) for n, length in enumerate(lengths)})
    for lanes in (1, 16):
        data = ts.PackedDataset(
            tmp_path, seq_len=256, batch_size=16, packing="best_fit", lanes=lanes
        )
        counts = np.array([len(keys) for batch in data for keys in batch.sample_keys if keys])
        quarters = [part.mean() for part in np.array_split(counts, 4)]
        assert max(quarters) / min(quarters) < 1.15


def test_a_batch_keeps_its_attributes_through_every_move(corpus):
    from lightning.pytorch.plugins import HalfPrecision
    from lightning.pytorch.utilities import move_data_to_device
    from torch.distributed.utils import _recursive_to

    def fresh():
        batch = next(iter(ts.PackedDataset(corpus, seq_len=32, batch_size=2)))
        batch.extras["x"] = torch.arange(3)
        return batch

    original = fresh()
    for move in (
        lambda batch: batch.to("cpu"),
        lambda batch: move_data_to_device(batch, "cpu"),
        lambda batch: _recursive_to((batch,), torch.device("cpu"), False)[0][0],
        HalfPrecision("bf16-true").convert_input,
        torch.utils.data.default_convert,
        copy.deepcopy,
        lambda batch: pickle.loads(pickle.dumps(batch)),
    ):
        moved = move(fresh())
        assert streams.rows_of(moved) == streams.rows_of(original)
        assert (moved.num_targets, moved.sources) == (original.num_targets, [str(corpus)] * 2)
        assert moved.sample_keys == original.sample_keys and moved.extras["x"].tolist() == [0, 1, 2]
    on_meta = original.to("meta")
    assert on_meta["labels"].is_meta and on_meta.extras["x"].is_meta
    assert not original["labels"].is_meta


@pytest.mark.parametrize(
    "wrong",
    [
        {"seq_len": 0},
        {"seq_len": 8.0},
        {"batch_size": 0},
        {"packing": "bestfit"},
        {"overlong": "cut"},
        {"eos_id": -1},
        {"lanes": 0},
        {"rank": 2, "world_size": 2},
        {"rank": 0},
        {"on_error": "ignore"},
    ],
    ids=repr,
)
def test_a_wrong_argument_is_named(tmp_path, wrong):
    write(tmp_path, random_documents(3))
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        ts.PackedDataset(tmp_path, **{"seq_len": 8, **wrong})


def test_a_manifests_eos_that_no_tensor_can_hold_is_refused(tmp_path):
    with ts.ShardWriter(tmp_path, eos_id=2**69) as writer:
        writer.write_tokens([1, 2, 3])
    with pytest.raises(ts.DataError, match=r"manifest .* eos_id 5902\d+, which is no token id"):
        ts.PackedDataset(tmp_path, seq_len=4)
    (batch,) = ts.PackedDataset(tmp_path, seq_len=4, eos_id=9)
    assert batch["input_ids"].tolist() == [[1, 2, 3, 9]]
