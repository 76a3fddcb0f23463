import numpy as np
import pytest
import torch

import tokenstream as ts
from tests.support.streams import random_documents

TEACHER = torch.randn(50_000, 6, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.fixture(params=["plain", "fast", "profile"])
def mode(request, tmp_path):
    if request.param != "profile":
        return request.param
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights" / "a.bin").write_bytes(TEACHER.view(torch.int16).numpy().tobytes())
    ts.bf16.train(tmp_path / "weights", tmp_path / "profile.json")
    return tmp_path / "profile.json"


def same_bits(a, b):
    return a.dtype == b.dtype == torch.bfloat16 and a.view(torch.int16).equal(b.view(torch.int16))


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_each_teacher_feature_arrives_beside_its_token(tmp_path, tiny_windows, mode, packing):
    documents = random_documents(60) | {"empty": []}
    with ts.ShardWriter(tmp_path / "data", bf16=mode, bos_id=50_001, eos_id=50_000) as writer:
        for key, ids in documents.items():
            extras = {"features": TEACHER[ids], "rank": np.array(ids, ">i4") % 7}
            writer.write_tokens(ids, key=key, extras=extras)
    if mode not in ("plain", "fast"):
        mode.unlink()  # The data set holds its own copy.
    data = ts.PackedDataset(
        tmp_path / "data", seq_len=32, batch_size=5, packing=packing, extras=["features", "rank"]
    )
    found = 0
    for batch in ts.DataLoader(data, num_workers=int(packing == "concat")):
        ids, features = batch["input_ids"], batch.extras["features"]
        stored = (ids > 0) & (ids < 50_000)
        assert features.shape == (5, 32, 6) and not features[~stored].any()
        assert same_bits(features[stored], TEACHER[ids[stored]])
        assert batch.extras["rank"][stored].tolist() == (ids[stored] % 7).tolist()
        found += int(stored.sum())
    assert found == sum(map(len, documents.values()))


def test_samples_return_every_bf16_bit_pattern(tmp_path, mode):
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).reshape(4, -1).T
    with ts.ShardWriter(tmp_path / "data", bf16=mode) as writer:
        writer.write({"__key__": "a", "x.bf16": patterns, "npz": {"y": patterns[0, 0]}})
    (sample,) = ts.SampleDataset(tmp_path / "data")
    assert same_bits(sample["x.bf16"], patterns) and same_bits(sample["npz"]["y"], patterns[0, 0])


def test_coded_features_take_less_room_than_plain_ones(tmp_path, mode):
    with ts.ShardWriter(tmp_path / "data", bf16=mode, format="tar") as writer:
        writer.write({"__key__": "a", "bf16": TEACHER})
    ratio = (tmp_path / "data" / "shard-00000.tar").stat().st_size / TEACHER.nbytes
    assert ratio > 1 if mode == "plain" else ratio < 0.72


@pytest.mark.parametrize("odd", [{}, {"x": np.zeros((2, 4))}, {"x": np.zeros((3, 2))}], ids=str)
def test_an_extra_that_does_not_line_up_is_refused_with_its_key(tmp_path, odd):
    with ts.ShardWriter(tmp_path) as writer:
        writer.write({"__key__": "fine", "npz": {"tokens": [1, 2, 3], "x": np.zeros((3, 3))}})
        writer.write({"__key__": "odd", "npz": {"tokens": [1, 2], **odd}})
    with pytest.raises(ts.DataError, match="'x' of the sample 'odd'"):
        list(ts.PackedDataset(tmp_path, seq_len=8, extras=["x"]))


def test_an_empty_document_does_not_change_an_extras_dtype(tmp_path):
    with ts.ShardWriter(tmp_path, eos_id=9) as writer:
        writer.write_tokens([], extras={"w": []})
        writer.write_tokens([1, 2], extras={"w": [5, 6]})
    (batch,) = ts.PackedDataset(tmp_path, seq_len=4, shuffle=False, extras=["w"])
    assert (batch.extras["w"].dtype, batch.extras["w"].tolist()) == (torch.int64, [[0, 5, 6, 0]])
