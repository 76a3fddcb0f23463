"""An append adds all its samples or none, and only such as fit."""

import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch

import tokenstream as ts
from tests.support import GOLDEN
from tests.support.folders import keys_in, restore, states_during, stored, write
from tests.support.text import files, manifest, samples
from tokenstream.storage import urls

OLD, NEW = ["o1", "o2"], ["n1", "n2"]
PROFILE = GOLDEN / "bf16/profile-v1.json"


@pytest.fixture(params=["disk", "bucket"])
def url(request, tmp_path):
    root = tmp_path if request.param == "disk" else request.getfixturevalue("bucket")
    return f"{root}/sets/out"


def tokenize(url, keys, **options):
    records = [{"text": key} for key in keys]
    ts.tokenize(records, url, tokenizer="bytes", workers=1, progress=False, **options)


@pytest.mark.parametrize("run", [write, tokenize])
def test_a_kill_at_any_step_leaves_the_old_set_or_all_of_the_new(run, url, monkeypatch):
    run(url, OLD)
    old_files = {name: data for name, data in stored(url).items() if name != "tokenstream.json"}
    states = states_during(lambda: run(url, NEW, append=True), url, monkeypatch)
    expected, found = stored(url), []
    for number, state in enumerate(states):
        assert old_files.items() <= state.items()
        restore(url, state)
        found.append(keys_in(url))
        if urls.is_local(url) or number % 8 == 7:  # A bucket is slow.
            assert keys_in(f"{url}/*.tar.zst") == keys_in(urls.parent(url)) == found[-1]
            report = ts.verify(url, workers=1)
            assert report.ok and not report.unlisted
            run(url, NEW, append=True)
            assert stored(url) == expected
    old_count = found.count(OLD)
    assert found == [OLD] * old_count + [OLD + NEW] * (len(found) - old_count)
    assert 5 < old_count < len(found) - 2
    assert not [name for name in expected if not name.endswith((".zst", ".idx", "stream.json"))]


@pytest.mark.parametrize("old", [[], OLD])
def test_another_append_after_a_kill_leaves_nothing_of_the_first(tmp_path, monkeypatch, old):
    url = f"{tmp_path}/out"
    expected = files(write(tmp_path / "alone", [*old, "x"]))
    if old:
        write(url, old)
    for state in states_during(lambda: write(url, NEW, append=True), url, monkeypatch):
        if b"shard-0000%d" % len(old) not in state.get("tokenstream.json", b""):
            restore(url, state)
            if old and "tokenstream.unfinished" in state:
                with pytest.raises(ts.DataError, match="being changed"):
                    ts.index(url, workers=1)
            assert keys_in(write(url, ["x"], append=True)) == [*old, "x"]
            assert stored(url).keys() == expected.keys()


def test_a_real_kill_while_the_shards_get_their_names(bucket):
    url = f"{bucket}/out"
    script = """
import os, signal, sys, tokenstream as ts
from tokenstream.storage import Storage
copy = Storage.copy
def copy_and_die(self, source, target):
    copy(self, source, target)
    if target.endswith(".zst"):
        os.kill(os.getpid(), signal.SIGKILL)
Storage.copy = copy_and_die
with ts.ShardWriter(sys.argv[1], append=True) as writer:
    writer.write_tokens([1])
"""
    write(url, OLD)
    assert subprocess.run([sys.executable, "-c", script, url]).returncode == -signal.SIGKILL
    assert keys_in(url) == OLD
    assert keys_in(write(url, NEW, append=True)) == OLD + NEW


def test_with_no_set_it_writes_one(tmp_path):
    plain = write(tmp_path / "plain", OLD, eos_id=7)
    appended = write(tmp_path / "appended", OLD, eos_id=7, append=True)
    assert manifest(appended) == manifest(plain) and files(appended).keys() == files(plain).keys()
    write(tmp_path / "empty", [], eos_id=7, append=True)
    assert manifest(write(tmp_path / "empty", OLD, append=True)) == manifest(plain)


def test_one_that_fails_or_adds_nothing_changes_nothing(url, caplog):
    before = stored(write(url, OLD))
    with pytest.raises(ValueError, match="key"):
        write(url, [*NEW, "not.a.key"], append=True)
    with pytest.raises(ValueError, match="only one of them"):
        write(url, NEW, append=True, overwrite=True)
    with pytest.raises(ts.DataError, match="copies of its own, such as shard-00001"):
        write(url, ["o2", "n1"], append=True)
    write(url, [], append=True)
    write(url, OLD, append=True, on_shard=pytest.fail)
    assert "no sample was written" in caplog.text and "these very samples" in caplog.text
    assert stored(url) == before


@pytest.mark.parametrize("loser_goes_on", ["before", "after"])
def test_of_two_appenders_the_earlier_raises(url, loser_goes_on):
    loser = ts.ShardWriter(write(url, OLD), append=True)
    loser.write_tokens([1], key="lost")
    winner = ts.ShardWriter(url, append=True)
    winner.write_tokens(list(b"won"))
    if loser_goes_on == "after":
        winner.close()
    with pytest.raises(ts.ExistsError, match="taken over by another writer"):
        loser.close()
    winner.close()
    assert keys_in(url) == [*OLD, "won"]


def test_racing_appenders_lose_no_update(tmp_path):
    def append(number):
        with suppress(ts.StorageError):
            (write, tokenize)[number % 2](tmp_path, [f"k{number}"], append=True)
            return f"k{number}"

    tokenize(tmp_path, OLD)
    with ThreadPoolExecutor(4) as pool:
        landed = list(filter(None, pool.map(append, range(16))))
    assert len(landed) >= 8 and sorted(keys_in(tmp_path)) == sorted(OLD + landed)
    assert ts.verify(tmp_path, workers=1).ok


def test_a_manifest_that_has_changed_meanwhile_is_kept(tmp_path):
    out = write(tmp_path / "out", OLD)
    writer = ts.ShardWriter(out, append=True)
    writer.write_tokens([1])
    shutil.copy(write(tmp_path / "other", ["x"]) / "shard-00000.tar.zst", out / "z.tar.zst")
    ts.index(out, workers=1)
    with pytest.raises(ts.ExistsError, match="manifest has changed"):
        writer.close()
    assert keys_in(out) == [*OLD, "x"]


def test_names_keys_and_options_go_on(tmp_path):
    with ts.ShardWriter(tmp_path, format="tar", tokenizer="t", eos_id=7, bos_id=8) as writer:
        writer.write_documents([[1], [2]])
    (tmp_path / "shard-00001.tar").write_bytes(b"not in the manifest")
    info, heard = manifest(tmp_path)["info"], []
    for _ in range(2):
        with ts.ShardWriter(tmp_path, append=True, eos_id=7, on_shard=heard.append) as writer:
            writer.write_tokens([70_000])
            writer.write_documents([[3], [4]])
    assert list(samples(tmp_path)) == [f"{number:09d}" for number in range(8)]
    assert [shard.url for shard in heard] == [f"{tmp_path}/shard-0000{n}.tar" for n in (2, 3)]
    assert heard[1].keys == list(samples(tmp_path))[5:]
    assert (tmp_path / "shard-00001.tar").read_bytes() == b"not in the manifest"
    appends = [{"after": 1, "next_key": 5}, {"after": 2, "next_key": 8}]
    assert manifest(tmp_path)["info"] == info | {"appended": appends}


def test_default_keys_pass_the_gaps_that_a_filter_left(tmp_path):
    write(tmp_path, ["000000005", "000000001"])
    with ts.ShardWriter(tmp_path, append=True) as writer:
        writer.write_tokens([1])
    assert list(samples(tmp_path))[-1] == "000000006"


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"tokenizer": "other"}, "tokenizer='t', so data with tokenizer='other'"),
        ({"eos_id": 0}, "eos_id=7"),
        ({"bos_id": 1}, "bos_id=None"),
        ({"format": "tar.zst"}, "format='tar'"),
        ({"bf16": PROFILE}, "bf16 profile"),
    ],
)
def test_an_option_that_conflicts_is_refused(tmp_path, option, message):
    before = files(write(tmp_path, OLD, tokenizer="t", eos_id=7, format="tar"))
    with pytest.raises(ts.DataError, match=f"{message}.*Leave it out"):
        ts.ShardWriter(tmp_path, append=True, **option)
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ({}, {"loss_mask": [0, 1]}, "new samples have the array 'loss_mask'"),
        ({"loss_mask": [0, 1]}, {}, "'loss_mask', and new ones lack it"),
        ({"extras": {"x": [1, 2]}}, {}, "'x', and new ones lack it"),
        ({"extras": {"x": [1, 2]}}, {"extras": {"x": [0.5, 1]}}, "holds integers.*floats"),
        ({}, {"ids": [[1, 2], [3, 4]]}, "several axes"),
    ],
)
def test_samples_that_do_not_fit_are_refused(tmp_path, old, new, message):
    with ts.ShardWriter(tmp_path) as writer:
        writer.write_tokens([1, 2], **old)
    before = files(tmp_path)
    writer = ts.ShardWriter(tmp_path, append=True)
    with pytest.raises(ts.DataError, match=f"{message}.*ts.Mix"), writer:
        writer.write_tokens(**{"ids": [1, 2]} | new)
    assert files(tmp_path) == before


def test_the_bf16_profile_is_inherited(tmp_path):
    values = torch.from_numpy(np.random.default_rng(0).normal(size=(50, 8))).bfloat16()
    for options in ({"bf16": PROFILE}, {}, {"bf16": "plain"}, {"bf16": "fast"}):
        with ts.ShardWriter(tmp_path, append=True, **options) as writer:
            writer.write_tokens(range(50), extras={"x": values})
    first, inherited, plain, _ = (sample["x"] for sample in samples(tmp_path).values())
    assert inherited.tobytes() == first.tobytes() != plain.tobytes()
    assert [sample["npz"]["x"].equal(values) for sample in ts.SampleDataset(tmp_path)] == [True] * 4


@pytest.mark.parametrize("run", [write, tokenize])
@pytest.mark.parametrize("indexed", [False, True])
def test_a_folder_of_others_shards_is_refused_with_a_remedy(tmp_path, run, indexed):
    (write(tmp_path, OLD) / "tokenstream.json").unlink()
    if indexed:
        ts.index(tmp_path, workers=1)
    before = files(tmp_path)
    with pytest.raises(ts.ExistsError, match="tokenstream convert"):
        run(tmp_path, NEW, append=True)
    assert files(tmp_path) == before


@pytest.mark.parametrize("run", [write, tokenize])
def test_an_unfinished_or_damaged_set_is_not_written_over(tmp_path, run):
    running = ts.ShardWriter(tmp_path)
    running.write_tokens([65])
    with pytest.raises(ts.ExistsError, match="being written"):
        run(tmp_path, NEW, append=True)
    running.close()
    (tmp_path / "tokenstream.json").write_text("{")
    before = files(tmp_path)
    with pytest.raises(ts.DamagedError):
        run(tmp_path, NEW, append=True)
    assert files(tmp_path) == before
