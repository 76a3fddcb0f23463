import json
import os
import shutil

import pytest
from typer.testing import CliRunner

import tokenstream as ts
from tests.support import GOLDEN
from tests.support.text import (
    chat,
    documents,
    files,
    learned,
    manifest,
    samples,
    texts,
    write_lines,
)
from tokenstream.cli import app
from tokenstream.formats.index.manifest import decode_manifest
from tokenstream.readers.packed import opening
from tokenstream.storage import Storage
from tokenstream.text.tokenizer import ByteTokenizer

RECORDS = documents(90)
TEXTS = [record["text"] for record in RECORDS]
CHATS = [{"prompt": f"{n}+1?", "completion": str(n + 1)} for n in range(9)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(out):
    def tokenize(inputs, **options):
        options = {"tokenizer": "bytes", "append": True} | options
        return ts.tokenize(inputs, out, workers=1, progress=False, **options)

    return tokenize


def test_the_command_adds_once_and_says_so(tmp_path, out):
    def write(name, *flags):
        arguments = ["write", str(tmp_path / name), f"--out={out}", "--workers=1", *flags]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    write_lines(tmp_path / "a.jsonl", RECORDS[:5])
    write_lines(tmp_path / "b.jsonl", RECORDS[5:8])
    assert "--tokenizer" in write("a.jsonl").output
    assert "Wrote" in write("a.jsonl", "--tokenizer=bytes", "--format=tar").output
    with pytest.raises(ts.DataError, match="format='tar'"):
        write("b.jsonl", "--append", "--format=tar.zst")
    with pytest.raises(ts.ExistsError, match="--append"):
        write("b.jsonl", "--tokenizer=bytes", "--format=tar")
    output = write("b.jsonl", "--append").output
    assert "Added to" in output and "8 samples" in output
    before = files(out)
    for name in ("a.jsonl", "b.jsonl"):
        assert "nothing was added" in write(name, "--append").output
    assert files(out) == before and texts(out) == TEXTS[:8]
    assert sorted(out.glob("*.tar"))[1].name == "shard-00001-000.tar"


def test_only_the_new_files_of_a_folder_are_added(tmp_path, out, run, caplog):
    old = write_lines(tmp_path / "in/m.jsonl", RECORDS[:5])
    run(old.parent, append=False)
    os.utime(old.rename(old.with_name("renamed.jsonl")), (1, 1))
    write_lines(tmp_path / "in/a.jsonl", [*RECORDS[5:8], {"text": ""}])
    summary = run(old.parent)
    assert (summary.samples, summary.empty_records, summary.total_samples) == (3, 1, 8)
    assert "holds them already: 1" in caplog.text and texts(out) == TEXTS[:8]
    again = run(old.parent)
    assert again.up_to_date and (again.samples, again.total_samples) == (0, 8)


def test_files_on_a_bucket_are_known_again(bucket, out, run):
    for n in range(3):
        Storage().write(f"{bucket}/in/{n}.txt", TEXTS[n].encode())
        assert run(f"{bucket}/in").samples == 1
    assert texts(out) == TEXTS[:3]


def test_a_file_that_has_grown_is_refused_and_a_namesake_is_named(tmp_path, out, run, caplog):
    run(write_lines(tmp_path / "a.jsonl", RECORDS[:5]))
    with pytest.raises(ts.DataError, match=r"a\.jsonl has grown.*file of its own"):
        run(write_lines(tmp_path / "a.jsonl", RECORDS[:6]))
    run(write_lines(tmp_path / "a.jsonl", [RECORDS[0], *RECORDS[6:20]]))
    assert "the same names: 1" in caplog.text
    assert len(samples(out)) == 20  # The first line of both has a key of its own.


@pytest.mark.parametrize("form", [list, iter])
def test_records_are_added_once_and_numbered_on(out, run, form):
    run(form([*RECORDS[:4], {"text": ""}]))
    run(form(RECORDS[4:6]))
    before = files(out)
    assert run(form(RECORDS[4:6])).up_to_date
    with pytest.raises(ts.DataError, match="begins with the 2 records"):
        run(form(RECORDS[4:9]))
    with pytest.raises(ts.DataError, match="nothing to learn"):
        run(form([{"text": ""}]))
    assert files(out) == before
    with ts.ShardWriter(out, append=True) as writer:
        writer.write_tokens([65])
    run(form(RECORDS[6:7]))
    assert list(map(int, samples(out))) == [0, 1, 2, 3, 5, 6, 7, 8]


def test_an_interrupted_append_continues(tmp_path, out, run):
    run(RECORDS[:5])
    for n in range(5, 90, 5):
        write_lines(tmp_path / f"in/{n:02d}.jsonl", RECORDS[n : n + 5])
    (tmp_path / "in/z.jsonl").write_text("{broken")
    with pytest.raises(ts.DataError, match=r"z\.jsonl"):
        run(tmp_path / "in", shard_size="2kB")
    report = ts.verify(out, workers=1)
    assert texts(out) == TEXTS[:5] and report.ok and not report.unlisted
    done = min(out.glob(".tokenstream-stage-*/shard-*")).stat()
    (tmp_path / "in/z.jsonl").unlink()
    run(tmp_path / "in", shard_size="2kB")
    assert texts(out) == TEXTS and not list(out.glob(".*"))
    kept = sorted(out.glob("shard-*"))[1].stat()
    assert (kept.st_ino, kept.st_mtime_ns) == (done.st_ino, done.st_mtime_ns)


def test_the_first_write_is_still_up_to_date_unless_it_is_to_replace(out, run):
    first = run(RECORDS[:5], append=False)
    run(RECORDS[5:8])
    again = run(RECORDS[:5], append=False)
    assert vars(again) == vars(first) | {"up_to_date": True, "total_samples": 8}
    run(RECORDS[:5], append=False, overwrite=True)
    assert texts(out) == TEXTS[:5] and "appended" not in manifest(out)["info"]


def test_chat_options_are_inherited_and_may_not_differ(out, run):
    own = {"chat_template": "{% for m in messages %}{{ x }}{{ m.content }}<|end|>{% endfor %}"}
    run(CHATS[:3], learn="last", chat_template_kwargs={"x": "#"}, **own)
    before = files(out)
    for inputs, options, message in [
        (CHATS[3:], own | {"learn": "all"}, "learn='last'"),
        (CHATS[3:], own | {"chat_template_kwargs": {"x": "%"}}, "--template-arg"),
        (CHATS[3:], {}, "another chat template"),
        (RECORDS, own, "holds conversations, and the inputs hold plain"),
    ]:
        with pytest.raises(ts.DataError, match=message):
            run(inputs, **options)
    assert files(out) == before
    run([chat("a", "b", "c", "d")], tokenizer=None, **own)
    assert texts(out)[-1].count("#") == 4 and learned(out)[-1] == ["d<|end|>"]


def test_the_marks_of_files_stay_as_stored(tmp_path, out, run):
    """With another, the files of every finished data set would look new."""
    (tmp_path / "a.txt").write_text("word " * 500_000)
    run(tmp_path / "a.txt")
    assert manifest(out)["info"]["tokenize"]["files"] == ["93ef0b4e:2500000:c2e83b8975027d1e"]


def test_another_tokenizer_or_kind_is_refused(tmp_path, out, run):
    other = ByteTokenizer()
    other.digest = "other"
    with pytest.raises(ValueError, match="Give a tokenizer"):
        run(RECORDS, tokenizer=None)
    run(RECORDS[:5])
    with pytest.raises(ts.DataError, match="may give other ids"):
        run(RECORDS[5:], tokenizer=other)
    with pytest.raises(ts.DataError, match="holds plain documents"):
        run(CHATS)
    with ts.ShardWriter(out, overwrite=True, tokenizer="bytes") as writer:
        writer.write_tokens([1])
    with pytest.raises(ts.DataError, match=r"eos_id=None.*eos_id=256"):
        run(RECORDS)


def test_a_set_of_the_first_release(out, run):
    golden = GOLDEN / "tokenize_unread_columns"
    shutil.copytree(golden / "set", out)
    count = len(samples(out))
    assert run(json.loads((golden / "records.json").read_text())).up_to_date
    assert run(CHATS).total_samples == len(samples(out)) == count + len(CHATS)
    assert "order" not in manifest(out)["info"] and ts.verify(out, workers=1).ok


def test_the_files_of_the_first_release_are_known_if_they_come_first(tmp_path, out, run, caplog):
    run(write_lines(tmp_path / "in/a.jsonl", RECORDS[:5]), shuffle=True)
    stored = decode_manifest((out / "tokenstream.json").read_bytes(), "")
    del stored.info["order"], stored.info["tokenize"]["files"]
    (out / "tokenstream.json").write_bytes(stored.encode())
    new = write_lines(tmp_path / "in/b.jsonl", RECORDS[5:8])
    assert run(new.parent).samples == 3 and "release 0.1" not in caplog.text
    run(write_lines(tmp_path / "c.jsonl", RECORDS[8:9]))
    assert "release 0.1" in caplog.text
    with pytest.MonkeyPatch.context() as patch:  # It is no longer shuffled as a whole.
        patch.setattr(opening, "LARGE_TOKENS", 10)
        ts.PackedDataset(out, seq_len=8)
    assert "pass order=2" in caplog.text and "shuffled" not in manifest(out)["info"]
