"""The tools on pretokenized files, and pretokenized files in remote places."""

import json
import shutil

import pytest
from typer.testing import CliRunner

import tokenstream as ts
from tests.storage.test_streaming import copy
from tests.support import pretokenized as files
from tests.support import streams
from tests.support.pretokenized import END, segments
from tokenstream.cli import app

DOCUMENTS = files.documents()


def whole(source, **options):
    return sorted(segments(source, packing="best_fit", **options))


@pytest.mark.parametrize(
    "write", [files.neox, files.llmc, files.olmo_masks, files.saved_dataset, files.parquet]
)
def test_convert_keeps_documents_masks_and_keys(write, tmp_path, monkeypatch):
    files.shrink(monkeypatch, in_ranges=True)
    (folder := tmp_path / "in").mkdir()
    written = write(folder, DOCUMENTS)
    report = ts.convert(written.source(), tmp_path / "out", shuffle=True)
    assert report.samples_read == report.samples_written == len(DOCUMENTS)
    assert whole(tmp_path / "out") == whole(written.source())
    held_out = [source.split(0.3)[1] for source in (ts.Source(tmp_path / "out"), written.source())]
    assert whole(held_out[0]) == whole(held_out[1])


def test_convert_joins_kinds_and_leaves_out_copies(tmp_path):
    prefix = files.write_megatron(tmp_path / "a/a", files.ended(DOCUMENTS[:99]), "<i4")
    (tmp_path / "b").mkdir()
    bare = files.nanogpt(tmp_path / "b", DOCUMENTS[50:]).source()
    report = ts.convert([prefix, bare], tmp_path / "out", dedupe=True)
    unique = sorted(map(list, set(map(tuple, files.ended(DOCUMENTS)))))
    assert sorted(ids for _, ids, _ in whole(tmp_path / "out")) == unique
    assert report.duplicates == 199 - len(unique)
    shards = streams.write(tmp_path / "shards", {"a": [1]})
    with pytest.raises(ValueError, match="layout 'tokens'"):
        ts.convert([prefix, shards], tmp_path / "other")


@pytest.mark.parametrize("options", [{"eos_id": END}, {"layout": "packed_json", "seq_len": 48}])
def test_convert_adds_no_second_delimiter(options, tmp_path):
    (tmp_path / "in").mkdir()
    written = files.nanogpt(tmp_path / "in", DOCUMENTS)
    ts.convert(written.source(), tmp_path / "out", **options)
    ids = [
        i
        for batch in ts.PackedDataset(tmp_path / "out", seq_len=48)
        for i in batch["input_ids"][0].tolist()
    ]
    assert sorted(filter(None, ids)) == sorted(files.flat(written.documents))
    with pytest.raises(ValueError, match="have the delimiter"):
        ts.convert(written.source(), tmp_path / "other", eos_id=3)


def test_every_command_takes_the_options_of_bare_files(tmp_path):
    (folder := tmp_path / "in").mkdir()
    written = files.olmo_masks(folder, DOCUMENTS)
    flags = ["--dtype", "uint32", "--delimiter-id", str(END), "--mask-url", f"{folder}/masks_*"]

    def run(verb, *arguments):
        result = CliRunner().invoke(app, [verb, str(folder), "--quiet", *arguments])
        assert result.exit_code == 0, (result.output, result.exception)
        return result.stdout

    tokens = len(files.flat(written.documents))
    found = json.loads(run("inspect", "--json", "--seq-len", "64", *flags))
    assert (found["samples"], found["tokens"]) == (len(DOCUMENTS), tokens)
    assert found["info"] == {"format": "bare", "checksums": False}
    assert found["examples"][1]["ids"] == written.documents[1][:16]
    assert f"{tokens:,} tokens" in run("bench", "--seq-len", "64", *flags)
    assert "With no stored index" in run("verify", *flags)
    assert "samples written  150" in run("convert", "--out", str(tmp_path / "out"), *flags)
    assert "150 samples in 2 shards" in run("index", *flags)
    assert "With no stored index" not in run("verify")
    assert "checksums=True" in run("inspect")


def test_index_takes_in_new_files_and_can_lie_elsewhere(tmp_path):
    files.write_megatron(tmp_path / "in/a", DOCUMENTS[:50])
    ts.index(tmp_path / "in")
    files.write_megatron(tmp_path / "in/b", DOCUMENTS[50:])
    assert ts.verify(tmp_path / "in").unlisted == [str(tmp_path / "in/b.bin")]
    assert ts.index(tmp_path / "in").scanned == 1
    ts.index(tmp_path / "in/b", out=tmp_path / "index")
    assert whole(tmp_path / "index") == whole(tmp_path / "in/b") != whole(tmp_path / "in")
    (tmp_path / "in/a.bin").unlink()
    with pytest.raises(ts.NotFoundError, match=r"a\.bin"):
        whole(tmp_path / "in")


@pytest.mark.parametrize("place", ["r2", "http", "ipfs"])
def test_remote_pretokenized_give_the_batches_of_local_ones(place, tmp_path, monkeypatch, request):
    files.shrink(monkeypatch, in_ranges=True)
    root, sources = tmp_path / "data", {}
    for write in (files.neox, files.nanogpt, files.dolma, files.saved_dataset, files.parquet):
        (root / write.__name__).mkdir(parents=True)
        sources[write.__name__] = write(root / write.__name__, files.documents(40))
    names = {
        "neox": "chat_text_document",
        "nanogpt": "train.bin",
        "dolma": "part-0-0000{0,1}.npy",
        "saved_dataset": "",
        "parquet": "{0,1}.parquet",
    }
    if place == "r2":
        base = copy(root, request.getfixturevalue("bucket"))
    elif place == "http":
        folder, base = request.getfixturevalue("website")
        shutil.copytree(root, folder, dirs_exist_ok=True)
    else:
        request.getfixturevalue("ipfs")
        base = ts.publish(root)
    for kind, written in sources.items():
        for packing in ("concat", "best_fit"):
            local, remote = (
                segments(written.source(url=f"{at}/{kind}/{names[kind]}"), packing=packing, order=2)
                for at in (root, base)
            )
            assert remote == local
