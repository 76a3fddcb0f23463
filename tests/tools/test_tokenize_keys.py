import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenstream as ts
from tests.support.text import chat, documents, files, from_bytes, samples, write_lines
from tokenstream.tools.tokenize import stages, tasks
from tokenstream.tools.tokenize.keys import Naming

RECORDS = [{"id": f"doc{n}", **record} for n, record in enumerate(documents(300))]


@pytest.fixture
def write(tmp_path):
    def write(inputs, **options):
        out = tmp_path / f"out{len(list(tmp_path.iterdir()))}"
        ts.tokenize(inputs, out, tokenizer="bytes", workers=1, **options)
        return out

    return write


def held_out(folder):
    _, held = ts.Source(folder).split(0.3)
    return {from_bytes(sample["npz"]["tokens"]) for sample in ts.SampleDataset(held)}


@pytest.mark.parametrize("kind", ["documents", "conversations"])
def test_a_split_stays_with_the_records_of_files(tmp_path, write, kind):
    records = RECORDS if kind == "documents" else [chat(r["text"], "Yes") for r in RECORDS]
    folder = write_lines(tmp_path / "in/b.jsonl", records[:200]).parent
    before = held_out(write(folder))
    assert 40 < len(before) < 80

    write_lines(folder / "a.jsonl", records[200:])
    grown = held_out(write(folder, shard_size="20kB"))
    assert grown == before | held_out(write(folder / "a.jsonl"))

    pq.write_table(pa.Table.from_pylist(records[:0:-1]), tmp_path / "reversed.parquet")
    without_first = held_out(write(tmp_path / "reversed.parquet", shuffle=True))
    assert without_first == {text for text in grown if RECORDS[0]["text"] not in text}


def test_a_files_keys_do_not_depend_on_files_of_other_names(tmp_path, write):
    folder = write_lines(tmp_path / "in/b.jsonl", [{"text": "same"}]).parent
    # A change to the hash would move records across every split of a set that is written again.
    assert list(samples(write(folder))) == ["00000-b-000000000-xxhd94aaf10"]
    write_lines(folder / "a.jsonl", [{"text": "same"}])
    write_lines(folder / "more/b.jsonl", [{"text": "same"}])
    names = ["00000-a", "00000-b", "00001-b"]
    assert list(samples(write(folder))) == [f"{name}-000000000-xxhd94aaf10" for name in names]


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_rerun_keeps_no_work_with_the_keys_of_release_0_1(tmp_path, write, monkeypatch, shuffled):
    def stop_at_the_third(self, number, examples):
        if number == 2:
            raise KeyboardInterrupt
        return store(self, number, examples)

    # So long that both forms of key give the same number of tasks.
    path = write_lines(tmp_path / "a.jsonl", [{"text": f"{n:02d}" * 500} for n in range(32)])
    store = stages.Destination.write
    options = {"shard_size": "4kB", "shuffle": shuffled}
    with monkeypatch.context() as patch:
        patch.setattr(tasks, "namings", lambda _: [Naming("a", "00000-a-", with_content=False)])
        patch.setattr(stages.Destination, "write", stop_at_the_third)
        with pytest.raises(KeyboardInterrupt):
            ts.tokenize(path, tmp_path / "broken", tokenizer="bytes", workers=1, **options)
    ts.tokenize(path, tmp_path / "broken", tokenizer="bytes", workers=1, **options)
    assert files(tmp_path / "broken") == files(write(path, **options))


def test_a_column_names_the_keys(tmp_path, write):
    keys = [record["id"] for record in RECORDS]
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    for inputs in (RECORDS, tmp_path / "a.parquet", write_lines(tmp_path / "a.jsonl", RECORDS)):
        assert list(samples(write(inputs, key_column="ID", shard_size="20kB"))) == keys
    before = held_out(write(RECORDS, key_column="id"))
    assert held_out(write(RECORDS[1:], key_column="id")) == before - {RECORDS[0]["text"]}


def test_keys_that_would_not_read_back_are_escaped(write):
    given = [7, 8.0, "en/café", "https://a.org/b", "../up"]
    out = write([{"id": key, "text": "a"} for key in given], key_column="id")
    keys = [sample["__key__"] for sample in ts.SampleDataset(out)]
    assert keys == ["7", "8", "en/café", "https:%2F%2Fa%2Eorg%2Fb", "%2E%2E%2Fup"]


@pytest.mark.parametrize(
    ("last", "message"),
    [({"id": "doc0"}, "also that of .*line 1"), ({"id": None}, "no key"), ({}, "no column 'id'")],
)
def test_a_missing_or_repeated_key_is_an_error(tmp_path, write, last, message):
    path = write_lines(tmp_path / "a.jsonl", [*RECORDS[:2], {"text": "a", **last}])
    with pytest.raises(ts.DataError, match=f"line 3: .*{message}"):
        write(path, key_column="id")


def test_a_set_with_named_keys_is_not_up_to_date_without_them(write):
    out = write(RECORDS, key_column="id")
    with pytest.raises(ts.ExistsError, match="another key_column"):
        ts.tokenize(RECORDS, out, tokenizer="bytes")
