import io
import json
import signal
import struct
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
import zstandard

import tokenstream as ts
from tests.support import GOLDEN, varied
from tests.support.streams import random_documents, write
from tokenstream.formats.index.encoding import SampleColumns
from tokenstream.formats.samples.describe import describe
from tokenstream.formats.samples.documents import encode_documents
from tokenstream.formats.samples.encode import encode_tokens
from tokenstream.writers import series


def files_of(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_tar_lists_a_zstd_shard_and_numpy_opens_its_members(tmp_path, tiny_windows):
    documents = random_documents(100)
    (shard,) = write(tmp_path / "data", documents).glob("*.tar.zst")
    listed = subprocess.run(["tar", "--zstd", "-tf", shard], capture_output=True, text=True)
    assert (listed.returncode, listed.stderr) == (0, "")
    assert listed.stdout.split() == [f"{key}.npz" for key in documents]
    subprocess.run(["tar", "--zstd", "-xf", shard, "-C", tmp_path], check=True)
    assert {k: np.load(tmp_path / f"{k}.npz")["tokens"].tolist() for k in documents} == documents


def test_the_seek_table_locates_every_frame(tmp_path, tiny_windows):
    (shard,) = write(tmp_path, random_documents(100)).glob("*.tar.zst")
    data = shard.read_bytes()
    count, descriptor, magic = struct.unpack("<IBI", data[-9:])
    assert (descriptor, magic) == (0, 0x8F92EAB1) and count > 20
    table = len(data) - 9 - 8 * count - 8
    assert struct.unpack_from("<II", data, table) == (0x184D2A5E, 8 * count + 9)
    offset, plain = 0, b""
    for stored_size, plain_size in struct.iter_unpack("<II", data[table + 8 : -9]):
        if plain_size:
            frame = data[offset : offset + stored_size]
            block = zstandard.ZstdDecompressor().decompress(frame, allow_extra_data=False)
            assert len(block) == plain_size
            plain += block
        offset += stored_size
    assert offset == table
    assert len(tarfile.TarFile(fileobj=io.BytesIO(plain)).getnames()) == 100


def test_webdataset_reads_a_tar_shard_to_exactly_the_samples_written(tmp_path):
    keys = ["plain", "in/a.folder/x", "naïve ключ", "long" * 60]
    with ts.ShardWriter(tmp_path, format="tar") as writer:
        for number, key in enumerate(keys):
            writer.write({"__key__": key, "flac": bytes([number]), "json": {"n": number}, "cls": 7})
        writer.write_tokens([5, 300], key="doc")
    *samples, doc = webdataset.WebDataset(str(tmp_path / "shard-00000.tar"), shardshuffle=False)
    assert [(s["__key__"], s["flac"], json.loads(s["json"]), s["cls"]) for s in samples] == [
        (key, bytes([number]), {"n": number}, b"7") for number, key in enumerate(keys)
    ]
    assert np.load(io.BytesIO(doc["npz"]))["tokens"].tolist() == [5, 300]
    assert [s["__key__"] for s in ts.SampleDataset(tmp_path)] == [*keys, "doc"]


@pytest.mark.parametrize("format", ["tar", "tar.zst"])
def test_the_same_input_gives_the_same_bytes_on_any_threads(tmp_path, monkeypatch, format):
    outputs = []
    for threads in (1, 7):
        monkeypatch.setattr(series, "usable_cores", lambda threads=threads: threads)
        folder = tmp_path / str(threads)
        write(folder, random_documents(900), format=format, shard_size="40kB")
        outputs.append(files_of(folder))
    assert outputs[0] == outputs[1]
    sizes = [len(data) for name, data in sorted(outputs[0].items()) if name.startswith("shard")]
    assert len(sizes) > 2 and all(25_000 < size <= 40_000 for size in sizes[:-1])


@pytest.mark.parametrize(
    ("ids", "dtype"),
    [
        ([0, 255], "u1"),
        ([256], "u2"),
        (np.array([65_535], ">i8"), "u2"),
        (torch.tensor([65_536]), "u4"),
        ([2**32 - 1], "u4"),
        (range(3), "u1"),
        ([], "u1"),
    ],
)
def test_tokens_get_the_narrowest_dtype(tmp_path, ids, dtype):
    (sample,) = ts.SampleDataset(write(tmp_path, {"a": ids}))
    assert sample["npz"]["tokens"].dtype == dtype
    assert sample["npz"]["tokens"].tolist() == np.asarray(ids).tolist()


@pytest.mark.parametrize(
    "bad",
    [
        {"ids": [1.0, 2.0]},
        {"ids": torch.ones(2, dtype=torch.bfloat16)},
        {"ids": [True, False]},
        {"ids": "text"},
        {"ids": [-1]},
        {"ids": [2**32]},
        {"ids": [2**70]},
        {"ids": [1, 2], "loss_mask": [1]},
        {"ids": [1, 2], "loss_mask": [-100, 2]},
        {"ids": [1, 2], "meta": {"f": print}},
        {"ids": [1, 2], "extras": {"features": np.zeros((3, 2))}},
        *(
            {"ids": [1], "key": k}
            for k in ("a.b", "", "x/", ".a", "__m__/a", "../a", "/a", "first")
        ),
    ],
    ids=repr,
)
def test_a_sample_that_would_not_read_back_is_refused_and_the_rest_is_kept(tmp_path, bad):
    with ts.ShardWriter(tmp_path) as writer:
        writer.write_tokens([1], key="first")
        with pytest.raises((TypeError, ValueError), match=r"[Ss]ample|key"):
            writer.write_tokens(**bad)
        writer.write_tokens([2], key="last")
    assert [sample["__key__"] for sample in ts.SampleDataset(tmp_path)] == ["first", "last"]


@pytest.mark.parametrize(
    "members",
    [{}, {"pyd": {"a": 1}}, {"npy": np.array([{}])}, {"JSON": {}}, {"json": b"{"}, {"a/b": b""}],
    ids=repr,
)
def test_members_that_would_need_pickle_or_not_read_back_are_refused(tmp_path, members):
    with ts.ShardWriter(tmp_path) as writer, pytest.raises((TypeError, ValueError), match="k"):
        writer.write({"__key__": "k", **members})


def test_samples_that_were_read_can_be_written_again(tmp_path):
    with ts.ShardWriter(tmp_path / "a") as writer:
        writer.write_tokens([1, 2], loss_mask=[0, 1], meta={"lang": "hi", "n": np.int64(3)})
        writer.write({"__key__": "k", "txt": "héllo", "npy": np.eye(2), "meta": {"tags": ["x"]}})
    with ts.ShardWriter(tmp_path / "b") as writer:
        for sample in ts.SampleDataset(tmp_path / "a"):
            writer.write(sample)
    first, second = ts.SampleDataset(tmp_path / "b")
    assert (first["meta"], second["meta"]) == ({"lang": "hi", "n": 3}, {"tags": ["x"]})
    shards = [(tmp_path / name / "shard-00000.tar.zst").read_bytes() for name in "ab"]
    assert shards[0] == shards[1]


@pytest.mark.parametrize("shape", [(0,), (7,), (1, 700), (3, 5)])
@pytest.mark.parametrize("key", ["k", "ü" * 80])
def test_a_documents_columns_are_what_a_scan_would_find(shape, key):
    ids = np.arange(np.prod(shape)).reshape(shape)
    for options in ({}, {"loss_mask": ids % 2, "meta": {"a": 1, "b": [2], "c": "x" * 2000}}):
        sample, columns = encode_tokens(key, ids, **options), SampleColumns()
        data = encode_documents([sample], 1024, columns)
        assert data == sample.data and len(data) == sample.size
        (member,) = tarfile.TarFile(fileobj=io.BytesIO(data + bytes(1024))).getmembers()
        content = data[member.offset_data :][: member.size]
        info = describe(key, [("npz", member.offset_data, content)], "")
        assert vars(columns) == vars(SampleColumns([(1024, info)]))


def test_a_caller_may_reuse_its_arrays_and_its_meta(tmp_path):
    ids, mask, meta = np.zeros(5, np.uint8), np.zeros(5, np.uint8), {}
    with ts.ShardWriter(tmp_path) as writer:
        for number in range(4):
            ids[:], mask[:], meta["n"] = number, number % 2, number
            if number < 2:
                writer.write_tokens(ids, loss_mask=mask, meta=meta)
            else:
                writer.write_documents([ids], loss_masks=[mask.view(bool)], metas=[meta])
        ids[:], mask[:], meta["n"] = 9, 0, 9
    assert [
        (s["npz"]["tokens"].tolist(), s["npz"]["loss_mask"].tolist(), s["meta"])
        for s in ts.SampleDataset(tmp_path)
    ] == [([n] * 5, [n % 2] * 5, {"n": n}) for n in range(4)]


def test_many_documents_at_once_give_the_bytes_of_one_at_a_time(tmp_path):
    documents = random_documents(300)
    masks = [None if n % 3 else [1] * len(ids) for n, ids in enumerate(documents.values())]
    metas = [None if n % 2 else {"n": n} for n in range(300)]
    rows = torch.arange(600).reshape(20, 30)
    with ts.ShardWriter(tmp_path / "one", shard_size="12kB") as writer:
        for (key, ids), mask, meta in zip(documents.items(), masks, metas, strict=True):
            writer.write_tokens(ids, key=key, loss_mask=mask, meta=meta)
        for ids in [*rows, [7]]:
            writer.write_tokens(ids)
    with ts.ShardWriter(tmp_path / "many", shard_size="12kB") as writer:
        writer.write_documents(
            iter(documents.values()), keys=documents.keys(), loss_masks=masks, metas=metas
        )
        writer.write_documents([])
        writer.write_documents(rows)
        writer.write_tokens([7])
    assert files_of(tmp_path / "one") == files_of(tmp_path / "many")


def test_many_documents_may_come_in_one_buffer_that_is_filled_again(tmp_path):
    def refilled(buffer, place, values):
        for buffer[place] in values:
            yield buffer

    def arguments():
        ids, masks = refilled(np.ones(2, int), 1, [5, 6, 7]), refilled([1, 1], 1, [0, 1, 0])
        return ids, masks, refilled({}, "n", range(3))

    with ts.ShardWriter(tmp_path / "one") as writer:
        for ids, mask, meta in zip(*arguments(), strict=True):
            writer.write_tokens(ids, loss_mask=mask, meta=meta)
    with ts.ShardWriter(tmp_path / "many") as writer:
        documents, masks, metas = arguments()
        writer.write_documents(documents, loss_masks=masks, metas=metas)
    assert files_of(tmp_path / "one") == files_of(tmp_path / "many")


@pytest.mark.parametrize(
    ("documents", "keys", "message"),
    [([[1], [2]], "a", "keys has fewer items"), ([[1]], "ab", "keys has more items")],
)
def test_iterators_of_other_lengths_are_refused(tmp_path, documents, keys, message):
    with ts.ShardWriter(tmp_path) as writer:
        for given in [(iter(documents), list(keys)), (documents, iter(keys))]:
            with pytest.raises(ValueError, match=message):
                writer.write_documents(given[0], keys=given[1])
        writer.write_tokens([3])
    assert [s["__key__"] for s in ts.SampleDataset(tmp_path)] == ["000000000"]


def test_a_key_may_be_a_string_whose_sums_keep_its_class():
    class Name(str):
        def __add__(self, other):
            return Name(f"{self}{other}")

    assert encode_tokens(Name("a"), [1]).data == encode_tokens("a", [1]).data


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"documents": {"input_ids": [[1], [2]]}}, "documents must be a list"),
        ({"documents": [[1], [-2]]}, "'000000002'.*one is -2"),
        ({"documents": [1, 2]}, "must be a sequence of integers"),
        ({"keys": ["a", "a"]}, "'a' came twice"),
        ({"keys": ["000000000", "a"]}, "came twice"),
        ({"keys": ["a"]}, "keys has 1 items, for 2 documents"),
        ({"keys": "ab"}, "keys must be a list"),
        ({"loss_masks": [[1], [2]]}, "only 0 and 1"),
        ({"metas": {"a": 1, "b": 2}}, "metas must be a list"),
    ],
    ids=repr,
)
def test_if_one_of_many_documents_is_refused_none_is_written(tmp_path, bad, message):
    with ts.ShardWriter(tmp_path) as writer:
        writer.write_tokens([1])
        with pytest.raises((TypeError, ValueError), match=message):
            writer.write_documents(**{"documents": [[1], [2]]} | bad)
        writer.write_tokens([2])
    assert [s["__key__"] for s in ts.SampleDataset(tmp_path)] == ["000000000", "000000001"]


def test_varied_samples_give_the_bytes_that_they_always_have(tmp_path):
    assert varied.digests(tmp_path) == json.loads((GOLDEN / "written.json").read_text())


def test_on_shard_reports_each_shard_once_it_is_whole(tmp_path):
    documents, reports = random_documents(500), []

    def check(shard):
        assert Path(shard.url).stat().st_size == shard.size
        assert [sample["__key__"] for sample in ts.SampleDataset(shard.url)] == shard.keys
        reports.append(shard)

    write(tmp_path, documents, shard_size="12kB", on_shard=check)
    assert [Path(report.url) for report in reports] == sorted(tmp_path.glob("shard-*"))
    assert len(reports) > 3 and [key for r in reports for key in r.keys] == list(documents)


def test_a_data_set_is_replaced_only_when_asked(tmp_path):
    write(tmp_path, random_documents(500), shard_size="12kB")
    (tmp_path / "notes.txt").write_text("mine")
    before = files_of(tmp_path)
    with pytest.raises(ts.ExistsError, match="overwrite=True"):
        ts.ShardWriter(tmp_path)
    with pytest.raises(ValueError, match="format"):
        ts.ShardWriter(tmp_path, overwrite=True, format="zip")
    assert files_of(tmp_path) == before
    write(tmp_path, {"new": [1]}, overwrite=True)
    assert [sample["__key__"] for sample in ts.SampleDataset(tmp_path)] == ["new"]
    assert len(files_of(tmp_path)) == 4 and (tmp_path / "notes.txt").exists()


def test_foreign_shards_and_a_running_writer_are_not_overwritten(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "shard-00000.tar").write_bytes(b"theirs")
    with ts.ShardWriter(tmp_path / "b"):
        for folder in "ab":
            with pytest.raises(ts.ExistsError):
                ts.ShardWriter(tmp_path / folder)


def assert_unfinished(folder):
    shards = sorted(folder.glob("*.tar.zst"))
    assert shards and all(list(ts.SampleDataset(shard)) for shard in shards)
    for source in (folder, folder / "*.tar.zst", folder.parent):
        with pytest.raises(ts.DataError, match="unfinished"):
            ts.PackedDataset(source, seq_len=8)


def test_a_writer_that_raised_leaves_an_unfinished_folder(tmp_path):
    with pytest.raises(KeyError), ts.ShardWriter(tmp_path / "data", shard_size="8kB") as writer:
        for ids in random_documents(500).values():
            writer.write_tokens(ids)
        raise KeyError
    assert_unfinished(tmp_path / "data")
    assert not list(tmp_path.rglob("*.partial"))
    with pytest.raises(ValueError, match="unfinished"):
        writer.close()


def test_a_writer_whose_storage_failed_cannot_finish(tmp_path):
    def fail(shard):
        raise OSError("no room")

    writer = ts.ShardWriter(tmp_path / "data", shard_size="8kB", on_shard=fail)
    with pytest.raises(OSError, match="no room"):
        for ids in random_documents(2000).values():
            writer.write_tokens(ids)
    with pytest.raises(ValueError, match="unfinished"):
        writer.close()
    assert_unfinished(tmp_path / "data")


def test_a_killed_writer_leaves_an_unfinished_folder(tmp_path):
    script = """
import os, signal, sys, tokenstream as ts
die = lambda shard: shard.url.endswith("2.tar.zst") and os.kill(os.getpid(), signal.SIGKILL)
with ts.ShardWriter(sys.argv[1], shard_size="8kB", on_shard=die) as writer:
    for number in range(100_000):
        writer.write_tokens(range(number, number + 50))
"""
    result = subprocess.run([sys.executable, "-c", script, tmp_path / "data"])
    assert result.returncode == -signal.SIGKILL
    assert_unfinished(tmp_path / "data")
    write(tmp_path / "data", {"again": [1]}, overwrite=True)
    assert len(files_of(tmp_path / "data")) == 3


def test_a_writer_that_raised_before_its_first_shard_leaves_nothing(tmp_path):
    with pytest.raises(KeyError), ts.ShardWriter(tmp_path) as writer:
        writer.write_tokens([1])
        raise KeyError
    assert not files_of(tmp_path)
