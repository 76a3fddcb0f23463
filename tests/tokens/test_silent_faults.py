"""Data and options that would spoil training without a word are refused, or named."""

import shutil

import numpy as np
import pytest

import tokenstream as ts
from tests.support.layouts import add_shard
from tests.support.streams import stream, write
from tokenstream.formats.index.manifest import checksum, decode_manifest


def foreign(folder, **arrays):
    with ts.ShardWriter(folder) as writer:
        writer.write(
            {"__key__": "fine", "npz": {name: np.ones_like(a) for name, a in arrays.items()}}
        )
        writer.write({"__key__": "odd", "npz": arrays})
    return folder


@pytest.mark.parametrize(
    ("ids", "options"),
    [
        (np.array([5, -100, 6]), {}),
        (np.array([5, -100, 6], ">i2"), {"token_offset": 1000}),
        (np.array([5, 2**63 + 5], np.uint64), {}),
        (np.array([5, 2**63 - 1]), {"token_offset": 1}),
        (np.array([[1, 2], [-1, 3]]), {"codebooks": "interleave", "codebook_offsets": 10}),
    ],
)
def test_a_value_that_is_no_id_is_refused_with_its_key(tmp_path, ids, options):
    url = foreign(tmp_path, tokens=ids)
    with pytest.raises(ts.DataError, match=r"'odd'.*no token id"):
        list(ts.PackedDataset(ts.Source(url, **options), seq_len=8, on_error="skip"))
    assert stream(ts.PackedDataset(ts.Source(url, exclude=["odd"], **options), seq_len=8))


@pytest.mark.parametrize("name", ["assistant_mask", "labels", "attention_mask"])
def test_an_array_that_looks_like_a_mask_is_named_unless_it_is_used(tmp_path, caplog, name):
    url = foreign(tmp_path, tokens=np.arange(4), **{name: np.ones(4, np.uint8)})
    ts.PackedDataset(ts.Source(url, field="tokens", mask_field=name), seq_len=8)
    ts.PackedDataset(ts.Source(url, field="tokens", mask_field=None), seq_len=8)
    ts.PackedDataset(ts.Source(url, field="tokens"), seq_len=8, extras=[name])
    assert not caplog.text
    ts.PackedDataset(ts.Source(url, field="tokens"), seq_len=8)
    assert f"'{name}', which are not used" in caplog.text


@pytest.mark.parametrize("name", ["eos_id", "bos_id"])
def test_an_id_that_documents_hold_already_is_named_once(tmp_path, caplog, name):
    url = write(tmp_path, {f"d{n}": [9, 1, 2, n + 10, 9] for n in range(20)})
    list(ts.PackedDataset(url, seq_len=16, **{name: 2}))
    assert not caplog.text
    data = ts.PackedDataset(url, seq_len=16, **{name: 9})
    list(data), list(data)
    assert caplog.text.count(f"Pass {name}=None") == 1


def test_sources_of_different_tokenizers_are_named_unless_their_ids_are_apart(tmp_path, caplog):
    first, second = (write(tmp_path / name, {"d": [1, 2]}, tokenizer=name) for name in "ab")
    for other in (first, ts.Source(second, token_offset=500)):
        ts.PackedDataset(ts.Mix([(first, 1), (other, 1)], epoch_rows=2), seq_len=2)
    assert not caplog.text
    ts.PackedDataset(ts.Mix([(first, 1), (second, 1)], epoch_rows=2), seq_len=2)
    assert "tokenized with 'a'" in caplog.text and "with 'b'" in caplog.text


def test_a_list_that_was_meant_as_a_range_keeps_its_meaning_and_is_named(tmp_path, caplog):
    with ts.ShardWriter(tmp_path) as writer:
        for n in range(2, 31):
            writer.write_tokens([n], key=f"d{n}", meta={"speaker": n, "duration_s": n + n % 2 / 2})

    def kept(**where):
        data = ts.PackedDataset(ts.Source(tmp_path, where=where), seq_len=2)
        return sorted(key for batch in data for key in batch.sample_keys[0])

    assert kept(speaker=[2, 30]) == ["d2", "d30"] and not caplog.text
    assert kept(duration_s=[2, 30]) == ["d2", "d30"]
    assert caplog.text.count('{"min": 2, "max": 30}') == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_documents_that_truncation_leaves_without_a_target_are_counted(tmp_path, workers):
    masks = {"lost": [0] * 10 + [1], "kept": [0] * 7 + [1] * 4, "short": [0] * 3}
    url = write(tmp_path, {key: [1] * len(mask) for key, mask in masks.items()}, masks)
    data = ts.PackedDataset(url, seq_len=8, overlong="truncate")
    loader = ts.DataLoader(data, num_workers=workers)
    assert sum(batch.num_targets for batch in loader) == 1
    stats = loader.stats()
    assert (stats["truncated_documents"], stats["truncated_without_targets"]) == (2, 1)


def test_renamed_token_files_share_neither_a_split_nor_its_state(tmp_path):
    for name in ("first", "renamed"):
        (tmp_path / name).mkdir()
    for number in range(30):
        np.save(tmp_path / "first" / f"a{number:02d}.npy", np.full(number + 1, number + 1))
        shutil.copy(
            tmp_path / "first" / f"a{number:02d}.npy", tmp_path / "renamed" / f"b{number:02d}.npy"
        )
    first, renamed = (
        ts.DataLoader(ts.PackedDataset(ts.Source(tmp_path / name).split(0.5)[0], seq_len=8))
        for name in ("first", "renamed")
    )
    assert stream(first) != stream(renamed)
    for load in (renamed.load_state_dict, renamed.continue_from):
        with pytest.raises(ts.StateError, match="other names"):
            load(first.state_dict())


def test_a_decoded_array_that_is_not_as_long_as_its_index_says_is_damage(tmp_path):
    with ts.ShardWriter(tmp_path / "set", format="tar") as writer:
        writer.write({"__key__": "a", "json": b'{"tokens": [11111, 2]}'})
    shard, path = tmp_path / "set" / "shard-00000.tar", tmp_path / "set" / "tokenstream.json"
    shard.write_bytes(shard.read_bytes().replace(b"11111", b"1,1,1"))
    manifest = decode_manifest(path.read_bytes(), "")
    manifest.shards[0]["runs"]["checksum"] = [checksum(shard.read_bytes())]
    path.write_bytes(manifest.encode())
    with pytest.raises(ts.DamagedError, match="not what the index says"):
        list(ts.PackedDataset(tmp_path / "set", seq_len=8))


@pytest.mark.parametrize(
    "options",
    [
        {"lanes": 10**9},
        {"eos_id": 2**63},
        {"pad_id": 2**63},
        {"seq_len": 2**30},
        {"threads": 10**9},
    ],
    ids=str,
)
def test_an_absurd_option_is_refused_with_its_limit(corpus, options):
    with pytest.raises(ValueError, match="over the limit of"):
        ts.PackedDataset(corpus, **{"seq_len": 8} | options)


def test_an_absurd_mixture_or_state_is_refused_with_its_limit(corpus):
    with pytest.raises(ValueError, match="limit"):
        ts.Mix([(corpus, 1), (corpus, 1e-25)])
    for mix in (ts.Mix([(corpus, 1), (corpus, 1e-14)]), ts.Mix([(corpus, 1)], epoch_rows=2**55)):
        with pytest.raises(ValueError, match=r"limit of 2\*\*48"):
            ts.PackedDataset(mix, seq_len=8)
    loader = ts.DataLoader(ts.PackedDataset(corpus, seq_len=8))
    for change in ({"lanes": 10**9}, {"rows": 10**6}, {"rows": 10**30}, {"epoch": 10**30}):
        with pytest.raises(ts.StateError, match="limit"):
            loader.load_state_dict(loader.state_dict() | change)


def test_refresh_names_shards_that_an_index_leaves_out(tmp_path, caplog):
    add_shard(tmp_path, "a")
    ts.index(tmp_path)
    loader = ts.DataLoader(ts.PackedDataset(tmp_path, seq_len=8))
    add_shard(tmp_path, "b")
    loader.refresh()
    assert "tokenstream index" in caplog.text
