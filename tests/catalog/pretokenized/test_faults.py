"""Pretokenized files that are damaged, incomplete or wrongly described."""

import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import tokenstream as ts
from tests.support import pretokenized as files
from tests.support import streams
from tests.support.pretokenized import END, segments

DOCUMENTS = files.documents()


def cut(name, size):
    def change(folder):
        os.truncate(folder / name, (folder / name).stat().st_size - size)

    return change


def remove(name):
    return lambda folder: (folder / name).unlink()


def put(name, at, value):
    def change(folder):
        with open(folder / name, "r+b") as file:
            file.seek(at, os.SEEK_SET if at >= 0 else os.SEEK_END)
            file.write(value)

    return change


BIN, IDX = "pile_text_document.bin", "pile_text_document.idx"
LLMC, ARROW = "fineweb_train_000010.bin", "data-00001-of-00002.arrow"
FAULTS = [
    (files.megatron, cut(BIN, 2), rf"{BIN} has .* bytes, and its index {IDX} asks for.*Restore"),
    (files.megatron, cut(IDX, 8), rf"{IDX} has .* cut short.*Restore"),
    (files.megatron, remove(IDX), rf"{BIN} does not say what type.*dtype.*\.idx file is missing"),
    (files.megatron, remove(BIN), rf"{IDX} is the index of {BIN}, which is missing.*Restore"),
    (files.megatron, put(IDX, 34 + 4 * 9, b"\xff"), rf"{IDX} disagrees.*the sequence 9 does not"),
    (files.megatron, put(IDX, 34 + 4 * 150 + 8 * 9, bytes(8)), rf"{IDX} disagrees with {BIN}"),
    (files.megatron, put(IDX, -8, b"\1"), rf"{IDX} disagrees.*last document"),
    (files.megatron, put(IDX, 0, b"TNTIDX\0\0"), rf"{IDX} is in Megatron's old.*mmap"),
    (files.megatron, put(IDX, 17, b"\7"), rf"{IDX} describes floats"),
    (files.neox, put("chat_text_document.bin", 40, b"\xff" * 4), r"document\.bin.*#\d"),
    (files.neox, cut("chat_text_label_document.bin", 4), r"label_document\.bin has"),
    (files.megatron_sentences, put("0_sentence.bin", 40, b"\xff" * 4), r"0_sentence.*below 0"),
    (files.llmc, cut(LLMC, 2), rf"{LLMC} has .* its header asks for"),
    (files.llmc, put(LLMC, 0, (20240522).to_bytes(4, "little")), rf"{LLMC} holds .*questions"),
    (files.llmc, put(LLMC, 4, b"\2"), rf"{LLMC} has an llm.c header of the unknown version 2"),
    (files.nanogpt, cut("train.bin", 1), r"train\.bin has .* no whole number of uint16"),
    (files.nanogpt, put("train.bin", 0, b"version https://git-lfs."), r"LFS pointer.*git lfs pull"),
    (files.dolma, cut("part-0-00001.npy", 4), r"00001\.npy has .* cut short, restore"),
    (files.dolma, cut("part-0-00001.csv.gz", 9), r"00001\.csv\.gz is cut short"),
    (files.dolma, remove("part-0-00001.csv.gz"), r"00001\.npy.*dtype"),
    (files.dolma, remove("part-0-00000.csv.gz"), r"00000\.npy.*dtype"),
    (files.olmo_masks, remove("masks_0000.npy"), r"2 files of tokens and 1 of masks"),
    (files.olmo_masks, cut("masks_0001.npy", 1), r"masks_0001\.npy should have one value"),
    (files.olmo_masks, put("masks_0001.npy", 9, b"\5"), r"'masks_0001\.npy' has 5 .* 0 or 1"),
    (files.datatrove, cut("00001_shuffled.ds", 4), r"00001_shuffled\.ds has .* asks for"),
    (files.datatrove, cut("00000_shuffled.ds.index", 8), r"00000_shuffled\.ds has .* cut short"),
    (files.datatrove, cut("00000_shuffled.ds.loss", 1), r"\.ds\.loss should have one value"),
    (
        files.datatrove,
        remove("00000_shuffled.ds"),
        r"index of 00000_shuffled\.ds, which is missing",
    ),
    (files.datatrove, put("00000_shuffled.ds.index", 80, bytes(8)), r"\.ds\.index disagrees"),
    (files.datatrove, lambda folder: (folder / "0_unshuffled.ds").touch(), r"same documents"),
    (files.saved_dataset, cut(ARROW, 8), rf"{ARROW} lacks the end.*Restore"),
    (files.saved_dataset, remove(ARROW), rf"state\.json lists {ARROW}, which is missing"),
    (files.padded_arrow, cut("a.arrow", 99), r"a\.arrow is cut short or damaged"),
    (files.parquet, cut("1.parquet", 99), r"1\.parquet is cut short or damaged.*Restore"),
]


@pytest.mark.parametrize(("write", "change", "words"), FAULTS, ids=range(len(FAULTS)))
def test_a_fault_is_named_by_the_reader_and_by_verify(write, change, words, tmp_path):
    source = write(tmp_path, DOCUMENTS).source(url=tmp_path)
    change(tmp_path)
    with pytest.raises(ts.TokenstreamError, match=words):
        segments(source)
    with pytest.raises(ts.TokenstreamError, match=words):
        raise ts.DamagedError(" ".join(ts.verify(source).damaged.values()))


def test_an_index_that_is_read_by_range_is_checked_there(tmp_path, monkeypatch):
    files.shrink(monkeypatch, in_ranges=True)
    files.megatron(tmp_path, DOCUMENTS)
    put(IDX, 34 + 4 * 150 + 8 * 70, bytes(8))(tmp_path)
    with pytest.raises(ts.DamagedError, match=f"{IDX} disagrees"):
        segments(tmp_path)


TABLES = [
    ({"input_ids": [[1, 2], None]}, r"'a-\w+#1'.*null.*skip_missing"),
    ({"input_ids": [[1, 2], [3, None]]}, r"row 1 .*'input_ids' has a null"),
    ({"input_ids": [[1, 2], [3, -1]]}, r"'a-\w+#1'.*below 0"),
    ({"input_ids": [[1], [3, 4]], "labels": [[1], [3]]}, r"row 1 .*'labels' has 1 values"),
    ({"input_ids": [[1], [3, 4]], "labels": [[1], None]}, r"row 1 .*'labels' is null"),
    ({"input_ids": [[1, 2, 3]], "labels": [[2, 3, -100]]}, r"'labels' has 2 .* unshifted"),
    ({"input_ids": [[1, 2, 3]], "attention_mask": [[1, 0, 1]]}, r"row 0 .*'attention_mask'"),
    ({"input_ids": [[1, 2, 3]], "attention_mask": [[1, 1, 2]]}, r"row 0 .*'attention_mask'"),
    ({"input_ids": [[1, 2, 3]], "seq_lengths": [[2, 2]]}, r"row 0 .*'seq_lengths' does not fit"),
    ({"input_ids": [[1]], "loss_mask": [[1]], "seq_start_id": [[0]]}, r"shift.*mask_field="),
    ({"a": [[1]], "b": [[2]]}, r"several columns.*field='a'"),
    ({"text": ["a"]}, r"no column of token ids.*tokenstream write"),
]


def write_table(path, columns):
    table = pa.table(columns)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path)
    else:
        with pa.ipc.new_stream(path, table.schema) as file:
            file.write_table(table)
    return path


@pytest.mark.parametrize("name", ["a.arrow", "a.parquet"])
@pytest.mark.parametrize(("columns", "words"), TABLES, ids=range(len(TABLES)))
def test_a_table_that_cannot_be_read_as_documents_says_why(name, columns, words, tmp_path):
    with pytest.raises(ts.DataError, match=rf"{name}.*{words}"):
        segments(write_table(tmp_path / name, columns))


@pytest.mark.parametrize("name", ["a.arrow", "a.parquet"])
def test_the_remedies_for_tables_work(name, tmp_path, caplog):
    columns = {"input_ids": [[1, 2, 3], None], "labels": [[2, 3, 4], None]}
    columns |= {"seq_start_id": [[0, 2], None], "keep_mask": [[1.0, 0.0, 1.0], None]}
    path = write_table(tmp_path / name, columns)
    loader = ts.DataLoader(
        ts.PackedDataset(ts.Source(path, skip_missing=True, mask_field=None), seq_len=3)
    )
    assert sorted(ids for _, ids, _ in streams.segments_of(*loader)[0]) == [[1, 2], [3]]
    assert loader.stats()["missing_samples"] == 1
    found = segments(ts.Source(path, skip_missing=True, mask_field="keep_mask"))
    assert sorted(labels for *_, labels in found) == [[-100], [-100, -100]]
    assert not caplog.records
    segments(write_table(path, {"input_ids": [[1]], "keep_mask": [[1]]}))
    assert "'keep_mask', which is not used" in caplog.text


@pytest.mark.parametrize(
    ("stored", "options", "words"),
    [
        ("u4", {"dtype": "u2", "delimiter_id": END}, "every other id is 0"),
        ("u2", {"dtype": "u4", "delimiter_id": END}, "ids as large as"),
        ("u2", {"dtype": "u2", "delimiter_id": 50_256}, "never have the delimiter 50256"),
        ("u2", {"dtype": "u2"}, "does not say where its documents end"),
    ],
)
def test_options_that_are_plainly_wrong_get_a_warning(stored, options, words, tmp_path, caplog):
    files.flat(files.ended(DOCUMENTS), stored)[:2000].tofile(tmp_path / "a.bin")
    ts.PackedDataset(ts.Source(tmp_path, **options), seq_len=8)
    (record,) = caplog.records
    assert "a.bin" in record.message and words in record.message


def test_options_that_would_have_no_effect_are_refused(tmp_path):
    shards = streams.write(tmp_path / "shards", {"a": [1, 2]})
    with pytest.raises(ts.DataError, match="are for pretokenized files"):
        segments(ts.Source(shards, dtype="uint16"))
    prefix = files.write_megatron(tmp_path / "tokens/a", DOCUMENTS)
    with pytest.raises(ts.DataError, match="holds uint16, and dtype is uint32"):
        segments(ts.Source(prefix, dtype="uint32"))
    with pytest.raises(ts.DataError, match="no field 'labels'"):
        segments(ts.Source(prefix, mask_field="labels"))
    ts.index(prefix.parent)
    with pytest.raises(ts.DataError, match="indexed with another delimiter_id"):
        segments(ts.Source(prefix, delimiter_id=3))
    with pytest.raises(ts.DataError, match="indexed with other options"):
        ts.index(ts.Source(prefix.parent, delimiter_id=3))
    with pytest.raises(ts.DataError, match=r"holds tokens, not samples.*PackedDataset"):
        ts.SampleDataset(prefix.parent)
    for wrong in ({"dtype": "float32"}, {"dtype": "a b"}, {"delimiter_first": True}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            ts.Source(prefix, **wrong)


def test_held_out_data_does_not_slip_into_training_unannounced(tmp_path, caplog):
    for name in ("train", "val"):
        files.write_megatron(tmp_path / "flat" / name, DOCUMENTS[name == "val" :])
    segments(tmp_path / "flat/train")
    assert not caplog.records
    segments(tmp_path / "flat")
    assert "and also" in caplog.text and "val.bin" in caplog.text
    for split in ("train", "test"):
        files.saved_dataset(tmp_path / "dict" / split, DOCUMENTS)
    (tmp_path / "dict/dataset_dict.json").write_text(json.dumps({"splits": ["train", "test"]}))
    with pytest.raises(ts.DataError, match=r"holds the splits.*dict/train"):
        segments(tmp_path / "dict")


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
@pytest.mark.parametrize(
    "write", [files.megatron, files.llmc, files.olmo_masks, files.saved_dataset, files.parquet]
)
def test_once_indexed_no_changed_byte_changes_a_batch(write, packing, tmp_path, monkeypatch):
    files.shrink(monkeypatch, in_ranges=True)
    ts.index(write(tmp_path, files.documents(60)).source(url=tmp_path))
    expected = segments(tmp_path, packing=packing, order=2)
    manifest = json.loads((tmp_path / "tokenstream.json").read_text())
    names = [name for shard in manifest["shards"] for name, *_ in shard["pretokenized"]["files"]]
    rng, raised = np.random.default_rng(0), 0
    for path in [*(tmp_path / name for name in names), *(tmp_path / "_index").glob("*.idx")]:
        stored = path.read_bytes()
        for at in rng.integers(12, len(stored), size=3).tolist():
            put(path.name, at, bytes([stored[at] ^ 1]))(path.parent)
            assert not ts.verify(tmp_path, checksums_only=True)
            try:
                assert segments(tmp_path, packing=packing, order=2) == expected
            except ts.DataError:
                raised += 1
            path.write_bytes(stored)
    assert raised >= 3


@pytest.mark.parametrize("options", [{}, {"delimiter_id": END}])
@pytest.mark.parametrize("order", [1, 2])
def test_a_damaged_block_is_skipped_and_counted(options, order, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenstream.catalog.pretokenized.views.FEW_TOKENS", 0)
    tokens = np.where(np.arange(1_000_000) % 500 == 499, END, 1).astype("u2")
    files.write_megatron(tmp_path / "a", np.split(tokens, 2000))
    ts.index(ts.Source(tmp_path, **options))
    put("a.bin", 700_000, b"\2")(tmp_path)
    data = ts.PackedDataset(tmp_path, seq_len=4096, batch_size=16, order=order, on_error="skip")
    loader = ts.DataLoader(data)
    assert not any((batch["input_ids"] == 2).any() for batch in loader)
    stats = loader.stats()
    assert stats["skipped_blocks"] == 1 and 260_000 < stats["skipped_tokens"] < 264_000
    assert stats["tokens"] + stats["skipped_tokens"] == len(tokens)
