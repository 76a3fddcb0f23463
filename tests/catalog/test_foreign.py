import io
import json
import lzma
import pickle
import tarfile

import numpy as np
import pytest
import torch
import zstandard

import tokenstream as ts
from tests.support.layouts import (
    COMPRESSIONS,
    add_shard,
    files,
    json_array,
    make_documents,
    npy,
    npz,
    packed,
    pieces,
    put,
    sampled,
    tar,
    token_tar,
)


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("name", ["a.tar", "a.tar.zst", "a.tgz"])
def test_compression_is_told_by_content_whatever_the_name(tmp_path, compression, name):
    documents = make_documents(12)
    put(tmp_path / name, COMPRESSIONS[compression](token_tar(documents)))
    assert list(sampled(tmp_path).items()) == list(documents.items())
    assert packed(tmp_path) == documents
    ts.index(tmp_path)
    assert sampled(tmp_path) == packed(tmp_path) == documents


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_and_non_ascii_names_are_read_in_each_tar_format(tmp_path, format):
    documents = {"a.b/" * 30 + "long": [1, 2], "हिन्दी/ü": [3], "./dotted.v2/X": [4, 5]}
    members = {f"{key}.NPZ": npz(tokens=ids) for key, ids in documents.items()}
    path = put(tmp_path / "a.tar", tar(members, format))
    assert sampled(path) == packed(path) == documents


def test_joined_tars_are_read_past_the_first_end_marker(tmp_path):
    first, second = make_documents(3), make_documents(3, 1, "more")
    path = put(tmp_path / "a.tar", token_tar(first) + token_tar(second))
    assert sampled(path) == packed(path) == first | second


def test_another_compression_is_named(tmp_path):
    put(tmp_path / "a.tar", lzma.compress(token_tar(make_documents(2))))
    with pytest.raises(ts.DataError, match=r"a\.tar is a xz file"):
        sampled(tmp_path)


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<i4", ">i4", ">u4", "<i8", ">i8", ">u8", "u1"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("container", ["npy", "npz", "deflated"])
def test_arrays_are_read_in_either_byte_order_and_either_axis_order(
    tmp_path, dtype, order, container
):
    values = np.arange(1, 16).reshape(3, 5) * 17
    codes = np.array(values, dtype, order=order)

    def shard(array):
        if container == "npy":
            return tar({"a.npy": npy(array)})
        return tar({"a.npz": npz(tokens=array, deflate=container == "deflated")})

    path = put(tmp_path / "many.tar", shard(codes))
    (sample,) = ts.SampleDataset(path)
    array = sample["npy"] if container == "npy" else sample["npz"]["tokens"]
    assert torch.from_numpy(array).tolist() == values.tolist()
    assert packed(ts.Source(path, codebooks="stack")) == {"a": values.tolist()}
    assert packed(ts.Source(path, codebooks="interleave")) == {"a": values.T.flatten().tolist()}
    assert packed(put(tmp_path / "one.tar", shard(codes[:1]))) == {"a": values[0].tolist()}


def test_samples_of_one_shard_may_differ_in_dtype_and_container(tmp_path):
    members = {
        "a.npz": npz(tokens=np.array([1, 255], "u1")),
        "b.npz": npz(tokens=np.array([70_000, 2], ">i4"), deflate=True),
        "c.tokens.npy": npy(np.array([65_535], "<u2")),
        "d.json": b'{"tokens": [5000000000, 4]}',
    }
    assert packed(put(tmp_path / "a.tar", tar(members))) == {
        "a": [1, 255],
        "b": [70_000, 2],
        "c": [65_535],
        "d": [5_000_000_000, 4],
    }


@pytest.mark.parametrize(
    "text", ["[7, 70000]", '{"ids": [7, 70000], "tags": ["x"]}', "\ufeff[7, 70000]\r\n"]
)
def test_tokens_come_from_json_lists(tmp_path, text):
    assert packed(put(tmp_path / "a.tar", tar({"a.json": text.encode()}))) == {"a": [7, 70_000]}


def test_metadata_comes_from_meta_meta_json_or_a_json_member(tmp_path):
    members = {
        "a.npz": npz(tokens=[1], _meta=json_array({"n": 1})),
        "b.npz": npz(tokens=[2], _meta_json=json_array({"n": 2})),
        "c.npz": npz(tokens=[3]),
        "c.json": b'{"n": 3}',
        "d.npz": npz(tokens=[4], _meta='{"n": 4, "half an emoji": "\ud83d"}'),
        "e.npz": npz(tokens=[5]),
    }
    path = put(tmp_path / "a.tar", tar(members))
    assert [sample["meta"].get("n") for sample in ts.SampleDataset(path)] == [1, 2, 3, 4, None]
    chosen = ts.Source(path, where={"n": [2, 3, 4]})
    assert sampled(chosen) == packed(chosen) == {"b": [2], "c": [3], "d": [4]}


def test_a_shards_manifest_and_hidden_files_are_not_samples(tmp_path):
    members = {
        "._a.npz": b"\0\5\x16\7",
        "a.npz": npz(tokens=[1]),
        "d/.DS_Store": b"x",
        "__MACOSX/d/._b.npz": b"\0\5\x16\7",
        "__meta__/index.json": b"{}",
        "d/b.npz": npz(tokens=[2]),
        "manifest.json": b'{"shard_id": "x"}',
    }
    put(tmp_path / "a.tar", tar(members))
    put(tmp_path / "._a.tar", b"\0\5\x16\7")
    put(tmp_path / ".ipynb_checkpoints/a.tar", b"no tar")
    for source in (tmp_path, f"{tmp_path}/*.tar"):
        assert sampled(source) == packed(source) == {"a": [1], "d/b": [2]}


def test_a_sample_whose_key_is_manifest_keeps_its_json(tmp_path):
    for order in (["json", "txt"], ["txt", "json"]):
        members = [(f"{key}.{e}", b"1") for key in ("mango", "manifest", "manor") for e in order]
        samples = ts.SampleDataset(put(tmp_path / "words.tar", tar(members)))
        assert [(s["__key__"], s["json"], s["txt"]) for s in samples] == [
            (key, 1, "1") for key in ("mango", "manifest", "manor")
        ]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_is_unpickled_or_extracted(tmp_path, monkeypatch):
    trap = Trap(tmp_path / "unpickled")
    objects = np.array([trap], object)
    monkeypatch.chdir(put(tmp_path / "inner/marker", b"").parent)
    plain = {f"{key}.pkl": pickle.dumps(trap) for key in ("../up", tmp_path / "absolute")}
    path = put(tmp_path / "plain.tar", tar(plain))
    assert [sample["pkl"] for sample in ts.SampleDataset(path)] == list(plain.values())
    for name, data in {"a.npy": npy(objects), "a.npz": npz(tokens=objects)}.items():
        path = put(tmp_path / "objects.tar", tar({name: data}))
        with pytest.raises(ts.DataError, match="pickled Python objects"):
            list(ts.SampleDataset(path))
        with pytest.raises(ts.DataError, match="holds no tokens"):
            packed(path)
    with pytest.raises(ts.DataError, match="pickled Python objects"):
        ts.load_tokens(put(tmp_path / "objects.npz", npz(tokens=objects)))
    assert set(files(tmp_path)) == {"inner/marker", "plain.tar", "objects.tar", "objects.npz"}


@pytest.mark.parametrize("read", [sampled, packed])
def test_an_unsorted_tar_is_reported_with_the_key(tmp_path, read):
    codes = npz(tokens=[1])
    path = put(tmp_path / "a.tar", tar({"x.npz": codes, "y.npz": codes, "x.json": b"{}"}))
    with pytest.raises(ts.DataError, match="sample 'x' are not next to each other"):
        read(path)


def test_a_repeated_member_is_reported_with_the_key(tmp_path):
    path = put(tmp_path / "a.tar", tar([("x.txt", b"1"), ("x.TXT", b"2")]))
    with pytest.raises(ts.DataError, match="sample 'x' has two 'TXT' members"):
        sampled(path)


def test_links_and_members_without_an_extension_are_left_out_with_a_warning(tmp_path, caplog):
    link = tarfile.TarInfo("b.npz")
    link.type, link.linkname = tarfile.SYMTYPE, "a.npz"
    path = put(tmp_path / "a.tar", link.tobuf() + tar({"README": b"", "a.npz": npz(tokens=[1])}))
    assert sampled(path) == {"a": [1]}
    assert "2 links or members with no extension" in caplog.text


def test_a_shard_with_no_samples_does_no_harm(tmp_path):
    put(tmp_path / "a.tar.zst", zstandard.compress(tar({"manifest.json": b"{}"})))
    documents = add_shard(tmp_path, "b")
    put(tmp_path / "c.tar", tar({}))
    assert sampled(tmp_path) == packed(tmp_path) == documents
    assert len(ts.PackedDataset(tmp_path, seq_len=1)) == sum(map(len, documents.values()))
    assert ts.index(tmp_path).shards == 3
    assert sampled(tmp_path) == packed(tmp_path) == documents
    assert ts.verify(tmp_path).ok


def test_sample_dataset_streams_at_once_and_stores_nothing(tmp_path, cache_folder):
    documents = add_shard(tmp_path, "a")
    put(tmp_path / "b.tar", b"Reading this would raise.")
    assert next(iter(ts.SampleDataset(tmp_path)))["__key__"] == next(iter(documents))
    assert not files(cache_folder)


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("shards", [1, 3, 9])
def test_each_sample_comes_once_over_ranks_whatever_the_shards(tmp_path, shards, indexed):
    documents = {}
    for number in range(shards):
        documents |= add_shard(tmp_path, f"s{number}", 8)
    if indexed:
        ts.index(tmp_path)
    shares = [sampled(tmp_path, shuffle=True, rank=rank, world_size=4) for rank in range(4)]
    assert all(shares)
    assert sorted(item for share in shares for item in share.items()) == sorted(documents.items())


def test_one_foreign_shard_feeds_every_worker_of_every_rank(tmp_path):
    documents, keys = add_shard(tmp_path, "a", 20), []
    for rank in range(2):
        data = ts.SampleDataset(tmp_path, rank=rank, world_size=2)
        keys.append([sample["__key__"] for sample in ts.DataLoader(data, num_workers=2)])
    assert [len(share) for share in keys] == [10, 10]
    assert sorted(keys[0] + keys[1]) == list(documents)


def test_sample_dataset_shuffles_by_seed_and_epoch(tmp_path):
    documents = add_shard(tmp_path, "a", 20) | add_shard(tmp_path, "b", 20)

    def order(epoch, **options):
        data = ts.SampleDataset(tmp_path, shuffle=True, **options)
        data.set_epoch(epoch)
        return tuple(sample["__key__"] for sample in data)

    assert order(0) == order(0)
    assert len({order(0), order(1), order(0, seed=1), tuple(documents)}) == 4
    assert sorted(order(1, shuffle_buffer=3)) == list(documents)


def test_a_dropped_connection_is_retried_and_a_short_shard_raises(bucket, s3_proxy, s3_server):
    documents, name = make_documents(50), bucket.removeprefix("r2://")
    data = token_tar(documents)
    s3_server.client.put_object(Bucket=name, Key="set/a.tar", Body=io.BytesIO(data))
    for read in (sampled, packed):
        s3_proxy.fail_next("reset", when=lambda r: r.method == "GET" and r.path.endswith(".tar"))
        assert read(f"{bucket}/set") == documents
    assert s3_proxy.injected["reset"] == 2
    s3_server.client.put_object(Bucket=name, Key="set/a.tar", Body=io.BytesIO(data[:10240]))
    for read in (sampled, packed):
        with pytest.raises(ts.DamagedError, match=r"set/a\.tar is cut short"):
            read(f"{bucket}/set")


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("cache_size", ["1GB", "off"])
def test_a_foreign_shard_of_many_runs_gives_every_token_once(
    tmp_path, monkeypatch, compression, cache_size
):
    monkeypatch.setenv("TOKENSTREAM_CACHE_SIZE", cache_size)
    monkeypatch.setattr("tokenstream.catalog.scanning.BLOCK_SIZE", 4096)
    monkeypatch.setattr("tokenstream.catalog.scanning._LARGEST_FRAME", 8192)
    monkeypatch.setattr("tokenstream.formats.index.builder.RUN_PAYLOAD", 500)
    monkeypatch.setattr("tokenstream.tokens.source.WINDOW_SIZE", 1500)
    monkeypatch.setattr("tokenstream.tokens.source._SMALLEST_WINDOW", 1500)
    documents = make_documents(200)
    put(tmp_path / "a.tar", COMPRESSIONS[compression](token_tar(documents)))
    ts.index(tmp_path)
    (shard,) = json.loads((tmp_path / "tokenstream.json").read_text())["shards"]
    assert len(shard["runs"]["size"]) > 16
    assert sampled(tmp_path, shuffle=True) == packed(tmp_path) == documents
    found = [
        token
        for _, ids in pieces(ts.PackedDataset(tmp_path, seq_len=16, batch_size=4))
        for token in ids
    ]
    assert sorted(found) == sorted(token for ids in documents.values() for token in ids)
    assert ts.verify(tmp_path).ok
