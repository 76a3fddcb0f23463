import json
import tarfile

import numpy as np
import pytest
from webdataset.tariterators import group_by_keys, tar_file_expander

import tokenstream as ts
from tests.support.layouts import arrays, packed, pieces, plain_members, sampled
from tokenstream.formats import tar


@pytest.fixture
def layouts(real_data):
    return real_data / "existing_layouts"


@pytest.fixture
def expected(layouts):
    return json.loads((layouts / "expected.json").read_text())


def test_codec_shards_give_the_expected_tokens_and_languages(layouts, expected):
    folder = layouts / "codec_shards"
    found = {
        sample["__key__"]: {
            "tokens": sample["npz"]["xcodec2"].size,
            "sum": int(sample["npz"]["xcodec2"].sum()),
            "language": sample["meta"]["language"],
        }
        for sample in ts.SampleDataset(folder)
    }
    assert found == expected["codec_shards"]
    assert packed(folder, 1024) == sampled(folder, "xcodec2")
    hindi = {key for key, facts in found.items() if facts["language"] == "hi"}
    assert set(packed(ts.Source(folder, where={"language": "hi"}), 1024)) == hindi


def test_json_shards_pass_through_as_whole_rows(layouts, expected):
    folder, facts = layouts / "json_shards", expected["json_shards"]
    stored = [
        json.loads(data)["input_ids"]
        for shard in sorted(folder.iterdir())
        for data in plain_members(shard.read_bytes()).values()
    ]
    assert (len(stored), np.sum(stored)) == (facts["rows"], facts["sum"])
    assert [sample["json"]["input_ids"] for sample in ts.SampleDataset(folder)] == stored
    for eos_id in (None, 0):
        data = ts.PackedDataset(folder, seq_len=facts["seq_len"], shuffle=False, eos_id=eos_id)
        assert [batch["input_ids"][0].tolist() for batch in data] == stored


@pytest.mark.parametrize("name", ["single", "named", "levels", "wide"])
def test_token_files_match_np_load(layouts, name):
    path = layouts / "token_files" / f"{name}.npz"
    stored = arrays(path.read_bytes())
    stored_meta = json.loads(stored.pop("_meta_json").tobytes())
    tokens, meta = ts.load_tokens(path)
    assert type(tokens) is {"named": dict, "levels": list}.get(name, np.ndarray)
    loaded = {"named": lambda: list(tokens.values()), "levels": lambda: tokens}.get(name)
    np.testing.assert_equal(loaded() if loaded else [tokens], list(stored.values()))
    (sample,) = ts.SampleDataset(path)
    assert meta == sample["meta"] == stored_meta
    for field, array in stored.items():
        np.testing.assert_array_equal(sample["npz"][field], array, strict=True)
        source = ts.Source(path, field=field, codebooks="interleave")
        documents = [
            ids for _, ids in pieces(ts.PackedDataset(source, seq_len=600, packing="best_fit"))
        ]
        assert sorted(documents) == sorted(item.T.reshape(-1).tolist() for item in array)


def test_bark_codes_match_np_load_in_each_way_of_reading(real_data):
    folder = real_data / "bark"
    stored = {path.stem: arrays(path.read_bytes()) for path in folder.glob("*.npz")}
    np.testing.assert_equal({s["__key__"]: s["npz"] for s in ts.SampleDataset(folder)}, stored)

    def read(field, **options):
        return packed(ts.Source(folder, field=field, **options), 4096)

    def wanted(field, change):
        return {key: change(found[field]).tolist() for key, found in stored.items()}

    assert read("semantic_prompt") == wanted("semantic_prompt", np.asarray)
    assert read("fine_prompt", codebooks="stack") == wanted("fine_prompt", np.asarray)
    assert read("coarse_prompt", codebooks="interleave", codebook_offsets=1024) == wanted(
        "coarse_prompt", lambda codes: (codes.T + np.array([0, 1024])).reshape(-1)
    )


def test_neutts_codes_take_an_offset_and_an_eos_without_wrapping(real_data):
    stored = {path.stem: np.load(path).tolist() for path in (real_data / "neutts").glob("*.npy")}
    samples = ts.SampleDataset(real_data / "neutts")
    assert {sample["__key__"]: sample["npy"].tolist() for sample in samples} == stored
    source = ts.Source(real_data / "neutts", token_offset=128_000, eos_id=200_000)
    assert packed(source, 1024) == {
        key: [*(code + 128_000 for code in codes), 200_000] for key, codes in stored.items()
    }


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("webdataset/sample.tgz", 90),
        ("webdataset/testgz.tar", 1000),
        ("webdataset/mpdata.tar", 100),
        ("webdataset/compressed.tar", 3),
        ("existing_layouts/sequential_asr/shard_00000.tar", 3),
        ("existing_layouts/sequential_asr/shard_00001.tar", 3),
    ],
)
def test_keys_and_grouping_are_webdatasets_own(real_data, tmp_path, name, count):
    def bare(samples):
        return [{k: v for k, v in s.items() if k == "__key__" or k[:2] != "__"} for s in samples]

    with (real_data / name).open("rb") as stream:
        theirs = bare(group_by_keys(tar_file_expander([{"url": name, "stream": stream}])))
    assert len(theirs) == count
    assert bare(ts.SampleDataset(real_data / name, decode=False)) == theirs
    ts.index(real_data / name, out=tmp_path / "index")
    assert bare(ts.SampleDataset(tmp_path / "index", decode=False)) == theirs
    ts.convert(real_data / name, tmp_path / "blocks")
    assert bare(ts.SampleDataset(tmp_path / "blocks", decode=False)) == theirs


def test_cpythons_test_tar_matches_tarfile_and_its_sparse_members_are_refused(real_data):
    path = real_data / "cpython" / "testtar.tar"
    with tarfile.open(path, encoding="utf-8") as archive:
        regular = {
            member.name: "sparse" if member.issparse() else archive.extractfile(member).read()
            for member in archive
            if member.isreg()
        }
    ours = {
        member.name: member.data if member.kind == "file" else member.kind
        for member in tar.read_members([path.read_bytes()], "testtar.tar")
        if member.kind != "link"
    }
    assert ours == regular
    assert len(regular) > 20
    with pytest.raises(ts.DataError, match=r"'gnu/sparse-0.0' is stored as a sparse file"):
        list(ts.SampleDataset(path))
