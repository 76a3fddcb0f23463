import hashlib
import io
import json
import pickle
import sqlite3
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import zstandard

import tokenstream as ts
from tests.support.text import texts, write_lines

RECORDS = [{"id": 1, "text": "a"}, {"id": 2, "text": "b"}]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n"


def parquet(records, **options):
    data = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), data, **options)
    return data.getvalue()


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv", "a.parquet", "a.jsonl.zst"])
def test_a_pointer_to_a_large_file_is_not_taken_for_it(read, name):
    with pytest.raises(ts.DataError, match=f"{name} .*Git LFS pointer.*git lfs pull"):
        read(name, POINTER)
    assert read(name, POINTER, input_format="text") == [POINTER]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("export", json.dumps(RECORDS)),
        ("export.txt", json.dumps(RECORDS, indent=2)),
        ("objects", "".join(json.dumps(record, indent=2) for record in RECORDS)),
        ("strings", '["a", "b"]'),
        ("part-00000", "id,text\n1,a\n2,b\n"),
        ("unicode.txt", "id\ttext\n1\ta\n2\tb\n"),
        ("a.csv.001", "text\na\nb\n"),
    ],
    ids=range(7),
)
def test_records_are_found_under_an_unusual_name(read, name, text):
    assert read(name, text) == ["a", "b"]


@pytest.mark.parametrize("text", ["1,a\n2,b\n3,c\n", "text\na\nb\n", '[{"body": "a"}]'])
def test_text_that_may_be_records_is_named_in_a_warning(read, caplog, text):
    assert read("part-7", text, input_format="text") == [text]
    assert not caplog.text
    assert read("part-7", text) == [text]
    assert "part-7 is read as plain text" in caplog.text


def test_prose_stays_prose(read, caplog):
    for text in ("Well, then\nGo, now\n", "[1] A note\n", "Text\n\nof a chapter\n", "{a}\n"):
        assert read("a.txt", text) == [text]
    assert not caplog.text


def test_checksums_and_locks_in_a_folder_are_passed_over(tmp_path, caplog):
    path = write_lines(tmp_path / "in/a.jsonl", RECORDS)
    for name in ("a.jsonl.md5", "a.SHA256", "MD5SUMS", "checksums.txt", "~$a.csv"):
        (path.parent / name).write_text(hashlib.md5(path.read_bytes()).hexdigest())
    ts.tokenize(path.parent, tmp_path / "out", tokenizer="bytes")
    assert texts(tmp_path / "out") == ["a", "b"]
    assert "a.jsonl.md5" in caplog.text


def test_a_healthy_file_of_another_kind_is_named_for_what_it_is(tmp_path):
    member = write_lines(tmp_path / "a.jsonl", RECORDS)
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        archive.write(member, "a.jsonl")
    with tarfile.open(tmp_path / "tar", "w:gz") as archive:
        archive.add(member, "a.jsonl")
    database = sqlite3.connect(tmp_path / "SQLite")
    database.execute("create table posts (text)")
    database.close()
    table = pa.Table.from_pylist(RECORDS)
    pyarrow.feather.write_feather(table, tmp_path / "Feather")
    with pa.ipc.new_stream(str(tmp_path / "Arrow"), table.schema) as stream:
        stream.write(table)
    (tmp_path / "pickle").write_bytes(pickle.dumps(RECORDS))
    (tmp_path / "HTML").write_text("<!DOCTYPE html>\n<title>Sign in</title>")
    (tmp_path / "not Parquet").write_bytes(member.read_bytes())
    (tmp_path / "joined").write_bytes(parquet(RECORDS[:1]) + parquet(RECORDS[1:]))
    kinds = ["zip", "tar", "SQLite", "Feather", "Arrow", "pickle", "HTML", "not Parquet", "joined"]
    for kind in kinds:
        path = (tmp_path / kind).rename(tmp_path / "a.parquet")
        with pytest.raises(ts.DataError, match=rf"a\.parquet .*{kind}") as error:
            ts.tokenize(path, tmp_path / "out", tokenizer="bytes")
        assert not isinstance(error.value, ts.DamagedError)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("a\0 padded fields", "utf-8"), ("Привет", "utf-16-le")],
    ids=["nul", "no mark"],
)
def test_an_encoding_in_doubt_is_named_in_a_warning(read, caplog, text, encoding):
    assert read("a.txt", text.encode(encoding), encoding=encoding) == [text]
    assert not caplog.text
    read("a.txt", text.encode(encoding))
    assert "a.txt is read as" in caplog.text
    assert "--encoding" in caplog.text


@pytest.mark.parametrize(
    ("name", "start", "repeated", "options"),
    [
        ("a.jsonl", '{"text": "', "a", {}),
        ("a.jsonl", '{"text": [', "{},", {}),
        ("a.jsonl", "", " ", {}),
        ("a.json", '[{"text": "', "😀", {}),
        ("a.csv", "text\n", "a", {}),
        ("a.csv", 'text\n"', "a line\n", {}),
        ("a.txt", "", "a", {"split": "line"}),
        ("a.txt", "", "a", {"split": "paragraph"}),
        ("a.txt", "", "a", {"separator": "<|sep|>"}),
    ],
    ids=range(9),
)
def test_a_record_past_the_limit_is_refused_before_its_end(
    read, monkeypatch, name, start, repeated, options
):
    monkeypatch.setenv("TOKENSTREAM_MAX_RECORD_SIZE", "2MB")
    data = zstandard.compress((start + repeated * (9_000_000 // len(repeated))).encode())
    with pytest.raises(ts.DataError, match=r"line \d: .*over [\d,]+ .*TOKENSTREAM_MAX_RECORD_SIZE"):
        read(name + ".zst", data + b"not reached", **options)


def test_the_limit_is_on_each_record_and_not_on_the_file(read, monkeypatch):
    monkeypatch.setenv("TOKENSTREAM_MAX_RECORD_SIZE", "3MB")
    given = [letter * 700_000 for letter in "abcdef"]
    assert read("a.json", json.dumps(given)) == given
    assert read("a.csv", "\n".join(["text", *given])) == given
    assert read("a.txt", "<|sep|>".join(given), separator="<|sep|>") == given


@pytest.mark.parametrize("short_rows", [0, 300])
def test_a_parquet_row_past_the_limit_is_refused(read, monkeypatch, short_rows):
    monkeypatch.setenv("TOKENSTREAM_MAX_RECORD_SIZE", "10kB")
    data = parquet([{"text": "a"}] * short_rows + [{"text": "a" * 20_000}])
    with pytest.raises(ts.DataError, match=r"a row of over 10,000 .*MAX_RECORD_SIZE"):
        read("a.parquet", data)
