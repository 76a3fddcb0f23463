"""An output stays whole until its replacement is, whatever happens to the writer."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tokenstream as ts
from tests.support import audio_sets
from tests.support.folders import keys_in, restore, states_during, stored, write
from tests.support.text import files
from tokenstream.storage import urls
from tokenstream.tools.convert.tasks import Converter
from tokenstream.writers import lease

OLD, NEW = ["o1", "o2", "o3"], ["n1", "n2"]


def by_writer(sources):
    return write, keys_in


def by_convert(sources):
    for keys in (OLD, NEW):
        write(sources / keys[0], keys)

    def run(url, keys, **options):
        report = ts.convert(sources / keys[0], url, workers=1, **options)
        assert report.samples_read == report.samples_written == len(keys)

    return run, keys_in


def by_tokenize(sources):
    def run(url, keys, **options):
        records = [{"text": key} for key in keys]
        ts.tokenize(records, url, tokenizer="bytes", workers=1, progress=False, **options)

    return run, keys_in


def by_repack(sources):
    for keys in (OLD, NEW):
        clips = [audio_sets.clip(f"{key}.flac", key, 0.1) for key in keys]
        audio_sets.write_tar(
            sources / f"{keys[0]}.tar", {line["audio_filepath"]: data for line, data in clips}
        )
        audio_sets.write_lines(sources / f"{keys[0]}.json", [line for line, _ in clips])

    def run(url, keys, **options):
        source = {"manifest": sources / f"{keys[0]}.json", "tars": sources / f"{keys[0]}.tar"}
        ts.repack(url, num_shards=len(keys), workers=1, **source, **options)

    def read(url):
        return sorted(
            text for batch in ts.AudioDataset(url, batch_seconds=30) for text in batch.text
        )

    return run, read


@pytest.fixture(params=["disk", "bucket"])
def url(request, tmp_path):
    root = tmp_path if request.param == "disk" else request.getfixturevalue("bucket")
    return f"{root}/out"


@pytest.mark.parametrize("tool", [by_writer, by_tokenize, by_convert, by_repack])
def test_a_kill_at_any_step_of_an_overwrite_leaves_one_whole_set(tool, url, tmp_path, monkeypatch):
    run, read = tool(tmp_path)
    run(url, NEW)
    expected = stored(url)
    restore(url, {})
    run(url, OLD)
    states = states_during(lambda: run(url, NEW, overwrite=True), url, monkeypatch)
    assert stored(url) == expected
    found = []
    for number, state in enumerate(states):
        restore(url, state)
        found.append(read(url))
        if urls.is_local(url) or number % 7 == 6:  # A bucket is slow.
            run(url, NEW, overwrite=True)
            assert stored(url) == expected
    old_count = found.count(OLD)
    assert found == [OLD] * old_count + [NEW] * (len(found) - old_count)
    assert 5 < old_count < len(found) - 5


@pytest.mark.parametrize("tool", [by_tokenize, by_convert, by_repack])
def test_a_kill_at_any_step_of_a_first_run_needs_no_overwrite(tool, tmp_path, monkeypatch):
    (run, _), url = tool(tmp_path), f"{tmp_path}/out"
    states = states_during(lambda: run(url, NEW), url, monkeypatch)
    expected = stored(url)
    assert sum(expected.items() <= state.items() for state in states) > 3
    for state in states:
        restore(url, state)
        run(url, NEW)
        assert stored(url) == expected


def test_a_real_kill_in_mid_switch(url):
    script = """
import os, signal, sys, tokenstream as ts
from tokenstream.storage import Storage
copy = Storage.copy
def copy_and_die(self, source, target):
    copy(self, source, target)
    if target.endswith(".zst"):
        os.kill(os.getpid(), signal.SIGKILL)
Storage.copy = copy_and_die
with ts.ShardWriter(sys.argv[1], overwrite=True) as writer:
    for key in ("n1", "n2"):
        writer.write_tokens(list(key.encode()), key=key)
        writer.next_shard()
"""
    expected = stored(write(url, NEW))
    write(url, OLD, overwrite=True)
    assert subprocess.run([sys.executable, "-c", script, url]).returncode == -signal.SIGKILL
    samples = ts.SampleDataset(url)
    assert [sample["__key__"] for sample in samples] == NEW
    with ts.ShardWriter(url, overwrite=True) as writer:
        for sample in samples:
            writer.write(sample)
            writer.next_shard()
    assert keys_in(url) == NEW
    assert stored(url).keys() == expected.keys()


def test_a_writer_that_fails_or_gets_nothing_changes_nothing(url):
    before = stored(write(url, OLD))
    with pytest.raises(ValueError, match="key"):
        write(url, [*NEW, "not.a.key"], overwrite=True)
    with pytest.raises(ts.DataError, match="No sample was written"):
        write(url, [], overwrite=True)
    writer = ts.PackedJsonWriter(url, rows_per_shard=1, overwrite=True)
    with pytest.raises(ValueError, match="same number"), writer:
        for row in ([1, 2], [3, 4], [5]):
            writer.write(row)
    assert stored(url) == before


def test_bad_input_to_a_tool_changes_nothing(tmp_path):
    out = write(tmp_path / "out", OLD)
    (tmp_path / "junk.tar").write_bytes(b"junk" * 1000)
    write(tmp_path / "empty", [])
    before = files(out), sorted(out.iterdir())
    for source in ("junk.tar", "empty"):
        with pytest.raises(ts.DataError):
            ts.convert(tmp_path / source, out, overwrite=True)
        assert (files(out), sorted(out.iterdir())) == before


@pytest.mark.parametrize(
    ("content", "options"),
    [('{"text": "a"}', {"columns": {"text": "txet"}}), ('{"text": "a"}\n{broken', {}), ("", {})],
)
def test_bad_input_to_tokenize_changes_nothing(tmp_path, content, options):
    out = write(tmp_path / "out", OLD)
    (tmp_path / "in.jsonl").write_text(content)
    before = files(out)
    with pytest.raises(ts.DataError):
        ts.tokenize(tmp_path / "in.jsonl", out, tokenizer="bytes", overwrite=True, **options)
    assert files(out) == before


def test_index_names_a_switch_that_is_unfinished(tmp_path, monkeypatch):
    url = write(f"{tmp_path}/out", OLD)
    states = states_during(lambda: write(url, NEW, overwrite=True), url, monkeypatch)
    switching = [state for state in states if b"-stage-" in state["tokenstream.json"]]
    assert len(switching) > 3
    for state in switching:
        restore(url, state)
        with pytest.raises(ts.DataError, match=r"being replaced.*write it again"):
            ts.index(url, workers=1)
        assert keys_in(url) == NEW


def test_a_glob_never_gives_part_of_a_set_in_mid_switch(tmp_path, monkeypatch):
    url = write(f"{tmp_path}/out", OLD)
    for state in states_during(lambda: write(url, NEW, overwrite=True), url, monkeypatch):
        restore(url, state)
        try:
            assert keys_in(f"{url}/*.tar.zst") in (OLD, NEW)
        except (ts.DataError, ts.NotFoundError):
            assert keys_in(url) == NEW


def test_bad_input_leaves_token_files_and_their_tars(tmp_path):
    file, codec = tmp_path / "in/a.npz", {"codec_name": "x", "sample_rate": 1}
    ts.save_tokens(file, [1, 2], **codec)
    ts.gather_tokens(file.parent, tmp_path / "out", shard_id=0)
    (tmp_path / "in/b.npz").write_bytes(b"junk")
    before = files(tmp_path)
    with pytest.raises(TypeError):
        ts.save_tokens(file, [0.5], overwrite=True, **codec)
    with pytest.raises(ts.DataError):
        ts.gather_tokens(file.parent, tmp_path / "out", shard_id=0, overwrite=True)
    assert files(tmp_path) == before


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_writer_may_be_fed_from_its_own_folder(tmp_path, has_manifest):
    write(tmp_path, OLD)
    if not has_manifest:
        (tmp_path / "tokenstream.json").unlink()
    with ts.ShardWriter(tmp_path, overwrite=True) as writer:
        for sample in ts.SampleDataset(tmp_path):
            if sample["__key__"] != "o2":
                writer.write(sample)
    assert keys_in(tmp_path) == ["o1", "o3"]


def test_on_shard_hears_of_replacing_shards_under_their_own_names(tmp_path):
    write(tmp_path, OLD)
    heard = []
    write(tmp_path, NEW, overwrite=True, on_shard=lambda s: heard.append((s, keys_in(s.url))))
    assert [Path(shard.url) for shard, _ in heard] == sorted(tmp_path.glob("shard-*"))
    assert [(shard.keys, found) for shard, found in heard] == [([key], [key]) for key in NEW]


@pytest.mark.parametrize("old", [[], OLD])
@pytest.mark.parametrize("loser_goes_on", ["before", "after"])
def test_of_two_writers_the_later_wins_and_the_other_raises(url, tmp_path, old, loser_goes_on):
    expected = files(write(tmp_path / "alone", ["won"]))
    if old:
        write(url, old)
    loser = ts.ShardWriter(url, overwrite=True)
    loser.write_tokens([1], key="lost")
    winner = ts.ShardWriter(url, overwrite=True)
    winner.write_tokens(list(b"won"), key="won")
    if loser_goes_on == "after":
        winner.close()
    with pytest.raises(ts.ExistsError, match="taken over by another writer"):
        loser.close()
    winner.close()
    assert stored(url) == expected


@pytest.mark.parametrize("old", [[], OLD])
def test_a_job_that_was_paused_past_its_lease_changes_nothing(tmp_path, monkeypatch, old):
    (run, _), out = by_convert(tmp_path), tmp_path / "out"
    if old:
        write(out, old)
    write_shard, seen = Converter.write_shard, {}

    def paused(self, number, items):
        if number == 1 and not seen:
            seen["paused"] = True
            with monkeypatch.context() as other_machine:
                other_machine.setenv("TOKENSTREAM_CACHE", str(tmp_path / "other"))
                other_machine.setattr(lease, "_TIMING", lease.Timing(0.01, 0, 0.01))
                run(out, NEW, overwrite=True)
            (out / lease.LEASE_NAME).write_text("a third job's")
            seen["files"] = files(out)
        return write_shard(self, number, items)

    monkeypatch.setattr(Converter, "write_shard", paused)
    with pytest.raises(ts.ExistsError, match="taken over by another writer"):
        run(out, OLD, overwrite=True)
    assert files(out) == seen["files"]
    assert keys_in(out) == NEW


def test_an_interrupted_overwrite_is_continued_and_the_old_set_is_read_meanwhile(tmp_path):
    out, source = write(tmp_path / "out", OLD), write(tmp_path / "in", NEW)
    last = source / "shard-00001.tar.zst"
    shutil.move(last, tmp_path / "away")
    with pytest.raises(ts.NotFoundError):
        ts.convert(source, out, overwrite=True, workers=1)
    assert keys_in(out) == keys_in(out / "shard-{00000..00002}.tar.zst") == OLD
    assert keys_in(out / "*.tar.zst") == OLD and ts.verify(out, workers=1).ok
    shutil.move(tmp_path / "away", last)
    (source / "shard-00000.tar.zst").unlink()  # Its task is done.
    ts.convert(source, out, overwrite=True, workers=1)
    assert keys_in(out) == NEW


def test_a_job_refuses_to_write_to_the_hub(tmp_path, website):
    hub = {"endpoint": website[1], "token": False}
    with pytest.raises(ts.StorageError, match=r"commit.*hf upload"):
        ts.convert(write(tmp_path, OLD), "hf://datasets/user/set", storage_options=hub)


def foreign_set(folder, form):
    """OLD, as another program stores it."""
    write(folder.with_name("ours"), OLD, format="tar")
    folder.mkdir()
    for number, shard in enumerate(sorted(folder.with_name("ours").glob("*.tar"))):
        shutil.copy(shard, folder / f"data-{number}.tar")
    if form == "indexed":
        ts.index(folder, workers=1)
    return folder


@pytest.mark.parametrize("form", ["plain", "indexed"])
def test_a_foreign_set_is_read_until_its_replacement_is_whole(tmp_path, form):
    out = foreign_set(tmp_path / "out", form)
    before = files(out)
    with pytest.raises(ValueError, match="key"):
        write(out, [*NEW, "n3", "not.a.key"], overwrite=True)
    with pytest.raises(ts.DataError, match="No sample was written"):
        write(out, [], overwrite=True)
    assert files(out) == before
    with ts.ShardWriter(out, overwrite=True) as writer:
        writer.write(next(iter(ts.SampleDataset(out))))
    assert keys_in(out) == OLD[:1]
    assert all(files(out)[name] == before[name] for name in before if name.startswith("data-"))


@pytest.mark.parametrize("tool", [by_writer, by_tokenize, by_convert, by_repack])
def test_a_users_own_files_stay(tool, tmp_path):
    (run, read), out = tool(tmp_path), tmp_path / "out"
    theirs = {"notes.txt": b"1", "_index/search.idx": b"2", "_index/job-titles.txt": b"3"}
    restore(str(out), theirs)
    for keys, options in ((OLD, {}), (NEW, {"overwrite": True})):
        run(out, keys, **options)
        assert read(out) == keys
        assert theirs.items() <= files(out).items()
