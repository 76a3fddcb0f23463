import csv
import datetime
import gzip
import io
import json
import os
import sys

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import tokenstream as ts
from tests.support.text import chat, documents, learned, samples, texts, write_lines
from tokenstream.cli import main

TEXTS = ['He said, "hi"; then\nleft.', "a\u2028b\tcafé 😀", " 007 "]
RECORDS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
JSON_LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)


def table(delimiter=","):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerows([("id", "Text"), *enumerate(TEXTS)])
    return text.getvalue()


def parquet(records, **options):
    data = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), data, **options)
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", JSON_LINES),
        ("lines.json", JSON_LINES.replace("\n", "\n\n")),
        ("no_extension", JSON_LINES),
        ("array.JSON", json.dumps(RECORDS, indent=2)),
        ("strings.json", json.dumps(TEXTS)),
        ("a.csv", table()),
        ("semicolons.csv", "sep=;\n" + table(";") + ";\n\n"),
        ("title.csv", "Export of posts,\n,\n" + table()),
        ("a.tsv", table("\t")),
        ("fenced.csv", f"```csv\n{table()}```\n"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_a_file_reads_the_same_however_it_was_saved(read, name, text):
    windows = text.replace("\n", "\r\n")
    assert read(name, text) == TEXTS
    assert read(name, windows.encode("utf-8-sig")) == TEXTS
    assert read(name, windows.encode("utf-16")) == TEXTS
    assert read(name + ".gz", gzip.compress(text.encode())) == TEXTS
    assert read(name, zstandard.compress(text.encode())) == TEXTS


def test_parquet_is_told_by_content_and_may_be_compressed(read):
    data = parquet([{**record, "image": b"\xff"} for record in RECORDS], row_group_size=2)
    assert read("a.parquet", data) == read("part-0", data) == TEXTS
    assert read("a.parquet.gz", gzip.compress(data)) == TEXTS
    assert read("binary.parquet", parquet([{"text": text.encode()} for text in TEXTS])) == TEXTS


def test_a_cut_parquet_file_is_an_error(read):
    data = parquet(RECORDS)
    for end in (0, 3, 100, len(data) - 1):
        with pytest.raises(ts.DamagedError, match=r"a\.parquet is not readable Parquet"):
            read("a.parquet", data[:end])


def test_text_files_are_cut_into_documents_as_asked(read):
    text = "one\r\ntwo\r\n \r\n\r\nthree\x0c\n<|sep|>\nfour"
    assert read("a.txt", text) == [text.replace("\r", "")]
    assert read("a.txt", text, split="line") == ["one", "two", "three\x0c", "<|sep|>", "four"]
    assert read("a.txt", text, split="paragraph") == ["one\ntwo", "three\x0c\n<|sep|>\nfour"]
    assert read("a.txt", text, separator="<|sep|>") == ["one\ntwo\n \n\nthree\x0c", "four"]


def test_a_huge_text_file_is_refused_with_the_ways_to_cut_it(read, monkeypatch):
    monkeypatch.setenv("TOKENSTREAM_MAX_RECORD_SIZE", "10")
    with pytest.raises(ts.DataError, match=r"a\.txt, line 1: .*--split"):
        read("a.txt", "line\n" * 3)
    assert read("a.txt", "line\n" * 3, split="line") == ["line"] * 3


def test_format_and_encoding_can_be_stated(read):
    assert read("a.json", JSON_LINES, input_format="text") == [JSON_LINES]
    with pytest.raises(ts.DataError, match=r"a\.txt, line 2: .*--encoding"):
        read("a.txt", "ok\ncafé".encode("cp1252"))
    assert read("a.txt", "ok\ncafé".encode("cp1252"), encoding="cp1252") == ["ok\ncafé"]


def test_utf16_with_no_byte_order_mark_and_no_latin_start_asks_for_its_encoding(read):
    text = "“Quoted,” she said."
    with pytest.raises(ts.DataError, match=r"a\.txt .*utf-16-le.*--encoding"):
        read("a.txt", text.encode("utf-16-le"))
    assert read("a.txt", text.encode("utf-16-le"), encoding="utf-16-le") == [text]


def test_a_repeated_header_is_not_a_record(read):
    assert read("joined.csv", table() * 2) == TEXTS * 2
    assert read("one_column.csv", "text\ntext\n") == ["text"]


def test_a_stray_nul_is_text(read):
    assert read("a.txt", "a padded field\0 of text") == ["a padded field\0 of text"]


def test_half_a_surrogate_pair_becomes_the_replacement_character(read):
    assert read("a.jsonl", '{"text": "cut \\ud83d"}') == ["cut \ufffd"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"body": "b"}', "line 3: no text.*'body'.*--column"),
        ("a.jsonl", '{"text": "a"}\n{"text": ["b"]}', "line 2: 'text' must hold text"),
        ("a.jsonl", '{"text": "a"}\n7', "line 2: a record must be an object"),
        ("a.jsonl", '{"messages": [{"content": "a"}]}', "line 1: turn 1 .* no 'role'"),
        ("a.json", '[{"role": "user", "content": "a"}]', "line 1: no text"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4: 3 fields where the header has 2"),
        ("a.csv", 'id,text\n1,a\n2,"cut\n3,b\n', "line 3: not valid CSV"),
        ("a.csv", "id,body\n1,a\n", "line 1: no text.*'id', 'body'"),
        ("a.csv", "text,text\na,b\n", "two columns called 'text'"),
        ("a.parquet", parquet([{"text": [1]}]), "row 1: 'text' must hold text"),
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), "is not text"),
    ],
    ids=range(11),
)
def test_a_bad_record_is_named_by_file_place_and_cause(read, tmp_path, name, data, message):
    with pytest.raises(ts.DataError, match=f"{name}.*{message}"):
        read(name, data)
    assert not list((tmp_path / "out").rglob("*.*"))


def test_line_numbers_hold_deep_in_a_file_that_is_handed_out_in_parcels(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [*documents(500), {"text": {}}])
    with pytest.raises(ts.DataError, match=r"a\.jsonl, line 501"):
        ts.tokenize(path, tmp_path / "out", tokenizer="bytes", shard_size="10kB", workers=1)


def test_records_left_out_are_counted_and_the_first_is_named(tmp_path, caplog):
    records = [{"text": "a"}, {"text": " "}, {"text": None}, {"other": 1}, {"text": "b"}]
    path = write_lines(tmp_path / "a.jsonl", records)
    summary = ts.tokenize(path, tmp_path / "out", tokenizer="bytes", on_error="skip")
    assert (summary.samples, summary.empty_records, summary.bad_records) == (2, 2, 1)
    assert "a.jsonl, line 2" in caplog.text
    assert "a.jsonl, line 4: no text" in caplog.text


def test_inputs_with_nothing_to_learn_leave_no_data_set(tmp_path):
    for records in ([], [{"text": ""}], [chat("unanswered")]):
        with pytest.raises(ts.DataError, match="nothing to learn"):
            ts.tokenize(records, tmp_path, tokenizer="bytes")
        assert not list(tmp_path.rglob("*.*"))


def test_folders_patterns_and_urls_are_read_in_name_order(tmp_path):
    folder = tmp_path / "in [1]"
    for name in ("b/2", "a", "b/1", ".git/x", "._a"):
        write_lines(folder / f"{name}.jsonl", [{"text": name}])
    (folder / "README.md").write_text("About the data")
    fsspec.filesystem("memory").pipe("/text-inputs/a.txt", b"remote")
    plain = tmp_path / "plain"
    plain.symlink_to(folder)
    for inputs, expected in [
        (folder, ["a", "b/1", "b/2"]),
        (folder / "README.md", ["About the data"]),
        (f"{plain}/**/[0-9].jsonl", ["b/1", "b/2"]),
        (f"{plain}/b/{{2,1}}.jsonl", ["b/2", "b/1"]),
        (plain.glob("b/*"), ["b/1", "b/2"]),
        ([folder / "b/2.jsonl", "memory://text-inputs", folder / "b"], ["b/2", "remote", "b/1"]),
    ]:
        ts.tokenize(inputs, tmp_path / "out", tokenizer="bytes", overwrite=True)
        assert texts(tmp_path / "out") == expected


@pytest.mark.parametrize("name", ["typo.jsonl", "*.csv", "{a,b}.jsonl"])
def test_a_missing_input_is_an_error(tmp_path, name):
    present = write_lines(tmp_path / "a.jsonl", RECORDS)
    with pytest.raises(ts.NotFoundError, match="No input file"):
        ts.tokenize([present, tmp_path / name], tmp_path / "out", tokenizer="bytes")


@pytest.mark.parametrize("out", ["shards", "."])
def test_an_output_inside_the_input_folder_is_not_read(tmp_path, out):
    write_lines(tmp_path / "a.jsonl", RECORDS)
    runs = [ts.tokenize(tmp_path, tmp_path / out, tokenizer="bytes") for _ in range(2)]
    assert [(run.samples, run.up_to_date) for run in runs] == [(3, False), (3, True)]


def test_a_pipe_is_read_once(tmp_path):
    for up_to_date in (False, True):
        reader, writer = os.pipe()
        with open(writer, "wb") as pipe:
            pipe.write(gzip.compress(JSON_LINES.encode()))
        with open(reader):
            summary = ts.tokenize(f"/dev/fd/{reader}", tmp_path, tokenizer="bytes")
        assert (texts(tmp_path), summary.up_to_date) == (TEXTS, up_to_date)


def test_records_come_from_any_iterable(tmp_path):
    import datasets

    data = datasets.Dataset.from_list(RECORDS)
    unused = [{**record, "image": object()} for record in RECORDS]
    sources = [unused, iter(TEXTS), np.array(TEXTS), data, data.to_iterable_dataset()]
    for n, source in enumerate([*sources, data.to_pandas(), pa.Table.from_pylist(RECORDS)]):
        ts.tokenize(source, tmp_path / str(n), tokenizer="bytes")
        assert texts(tmp_path / str(n)) == TEXTS
    with pytest.raises(TypeError, match="open file"):
        ts.tokenize(io.StringIO(JSON_LINES), tmp_path / "file", tokenizer="bytes")
    with pytest.raises(TypeError, match="one split"):
        ts.tokenize(datasets.DatasetDict(train=data), tmp_path / "all", tokenizer="bytes")


def test_named_columns_are_read_and_metadata_is_kept(read, tmp_path):
    record = {"text": "no", "body": "yes", "lang": "en", "day": datetime.date(2024, 1, 2)}
    options = {"columns": {"text": "body"}, "meta": ["lang", "day"]}
    assert read("a.parquet", parquet([record]), **options) == ["yes"]
    (sample,) = samples(tmp_path / "out").values()
    assert json.loads(sample["_meta"].tobytes()) == {"lang": "en", "day": "2024-01-02"}
    with pytest.raises(ts.DataError, match="no column 'language'"):
        read("a.parquet", parquet([record]), meta="language")


def test_conversations_in_a_table_may_be_json_text(read, tmp_path):
    cell = json.dumps(chat("Q", "A")["messages"]).replace('"', '""')
    read("a.csv", f'messages\n"{cell}"\n')
    assert learned(tmp_path / "out") == [["A<|end|>"]]


def test_the_real_text_files_read_whole(real_data, tmp_path):
    lines = (real_data / "text/c4_demo.jsonl").read_text().split("\n")
    expected = [json.loads(line)["text"] for line in lines if line]
    ts.tokenize(real_data / "text", tmp_path, tokenizer="bytes")
    assert texts(tmp_path) == [*expected, (real_data / "text/tinyshakespeare.txt").read_text()]


def test_the_command_reports_what_it_wrote_and_explains_a_failure(tmp_path, monkeypatch, capsys):
    def run(*arguments):
        command = ["write", str(path), "--out", str(tmp_path / "out"), "--tokenizer", "bytes"]
        monkeypatch.setattr(sys, "argv", ["tokenstream", *command, *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, " ".join(capsys.readouterr().out.split())

    monkeypatch.setattr("logging.Logger.addHandler", lambda *_: None)
    path = write_lines(
        tmp_path / "a.jsonl", [{"q": "Hi", "a": "Yes", "\x1b[2J": 1}, {"q": "", "a": ""}]
    )
    assert "line 1: no text" in run()[0]
    assert "\x1b" not in run()[0]
    code, printed = run("--column", "prompt=q", "--column", "completion=a")
    assert code == 0
    assert "samples 1 tokens 26 with a loss 4" in printed
    assert "left out, empty 1" in printed
    assert "is up to date" in run("--column", "prompt=q", "--column", "completion=a")[1]


@pytest.mark.parametrize(
    "wrong",
    [
        {"columns": {"body": "text"}},
        {"columns": {"text": "a", "prompt": "b"}},
        {"split": "sentence"},
        {"separator": ""},
        {"encoding": "ansi-ish"},
        {"input_format": "xml"},
        {"delimiter": "::"},
        {"quoting": "all"},
        {"on_error": "ignore"},
        {"format": "zip"},
        {"workers": 0},
        {"chat_template": "missing.jinja"},
    ],
    ids=str,
)
def test_a_wrong_option_is_refused_before_anything_is_written(tmp_path, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        ts.tokenize(RECORDS, tmp_path / "out", tokenizer="bytes", **wrong)
    assert not (tmp_path / "out").exists()
