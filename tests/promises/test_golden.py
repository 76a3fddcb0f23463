"""What earlier releases stored must keep opening, and mean the same stream. Never regenerate."""

import gzip
import json
from itertools import islice

import numpy as np
import pytest
import torch
import xxhash

import tokenstream as ts
from tests.support import GOLDEN
from tokenstream.formats import tar
from tokenstream.formats.samples.encode import encode_tokens
from tokenstream.plan.shuffle import random_keys

FOLDER = GOLDEN / "v1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def document(number):
    return [(number + 1) ** 3 * step % 70_001 for step in range(1, number % 7 * 3 + 1)]


def streams(folder):
    """A loader for each kind of stream that `expected.json` has a state of."""
    sources = {
        "concat": folder / "zstd",
        "best_fit": folder / "tar",
        "grown": ts.Source(folder / "foreign", eos_id=1),
        "mixture": ts.Mix(
            [
                (ts.Source(folder / "zstd", where={"number": (2, 20)}).split(0.3)[0], 0.7),
                (ts.Source(folder / "tar", token_offset=5), 0.3),
            ]
        ),
    }
    return {
        name: ts.DataLoader(ts.PackedDataset(source, seq_len=20, batch_size=2, seed=7))
        for name, source in sources.items()
    }


@pytest.mark.parametrize("name", ["zstd", "tar", "foreign"])
def test_stored_data_sets_open_whole(name):
    samples = list(ts.SampleDataset(FOLDER / name))
    assert sorted(sample["meta"]["number"] for sample in samples) == list(range(24))
    for sample in samples:
        number, arrays = sample["meta"]["number"], sample["npz"]
        assert (sample["__key__"], arrays["tokens"].tolist()) == (f"d{number}", document(number))
        if name == "zstd":
            assert arrays["x"].equal(torch.tensor(document(number)).bfloat16())
        if name == "tar":
            assert arrays["loss_mask"].tolist() == [token % 2 for token in document(number)]
    assert ts.verify(FOLDER / name, workers=1).ok


@pytest.mark.parametrize("name", EXPECTED["states"])
def test_stored_states_resume_on_the_same_rows(name):
    loader = streams(FOLDER)[name]
    loader.load_state_dict(EXPECTED["states"][name])
    assert [batch["input_ids"].tolist() for batch in loader] == EXPECTED["rest"][name]


def full_size_orders(folder):
    """The first rows' keys on data that fills real blocks, runs and windows."""
    lengths = (random_keys(1500, "lengths") % np.uint64(8000)).tolist()
    ids = np.arange(8000, dtype=np.uint32) + 70_000
    with ts.ShardWriter(folder / "own") as writer, open(folder / "foreign.tar", "wb") as foreign:
        for number, length in enumerate(lengths):
            writer.write_tokens(ids[:length], key=f"d{number}")
            foreign.write(encode_tokens(f"d{number}", ids[:length]).data)
        foreign.write(tar.END)
    orders = {}
    for name, source, options in [
        ("concat", folder / "own", {"lanes": 1}),
        ("lanes", folder / "own", {}),
        ("best_fit", folder / "own", {"packing": "best_fit"}),
        ("foreign", folder / "foreign.tar", {"lanes": 2}),
        ("mixture", ts.Mix([(folder / "own", 9), (folder / "foreign.tar", 1)]), {"lanes": 2}),
    ]:
        loader = ts.DataLoader(ts.PackedDataset(source, seq_len=4096, batch_size=64, **options))
        loader.set_epoch(3)
        keys = [batch.sample_keys for batch in islice(loader, 22)]
        orders[name] = [len(loader), xxhash.xxh3_64_hexdigest(json.dumps(keys).encode())]
    return orders


def test_the_order_has_not_changed_at_full_size(tmp_path):
    assert full_size_orders(tmp_path) == EXPECTED["orders"]


def test_a_tar_and_its_gzip_do_not_share_states(tmp_path):
    plain = FOLDER / "tar" / "shard-00000.tar"
    (tmp_path / "a.tar").write_bytes(plain.read_bytes())
    (tmp_path / "a.tgz").write_bytes(gzip.compress(plain.read_bytes()))
    first, second = (
        ts.DataLoader(ts.PackedDataset(tmp_path / name, seq_len=20)) for name in ("a.tar", "a.tgz")
    )
    with pytest.raises(ts.StateError, match="data"):
        second.load_state_dict(first.state_dict())
