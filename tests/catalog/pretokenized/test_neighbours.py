"""Pretokenized files beside others: look-alikes, copies, other kinds, and an index."""

import os
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import tokenstream as ts
from tests.support import pretokenized as files
from tests.support import streams
from tests.support.pretokenized import END, segments
from tokenstream.catalog import snapshots
from tokenstream.plan.lanes import Ranks
from tokenstream.readers import agreement
from tokenstream.storage import Storage

DOCUMENTS = files.documents(20)
IDS = files.flat(DOCUMENTS).tolist()


def ids_of(source, **options):
    return sorted(i for _, ids, _ in segments(source, **options) for i in ids)


def write_arrow(path, **columns):
    table = pa.table(columns)
    with pa.ipc.new_stream(str(path), table.schema) as file:
        file.write_table(table)
    return path


def test_files_with_the_same_two_ends_do_not_stand_for_each_other(tmp_path, monkeypatch):
    def write(name, token):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        ones = [[1] * 20_000]
        write_arrow(tmp_path / name, attention_mask=ones, input_ids=[[token] * 20_000], z=ones)

    def take():
        tokens = ts.Source(tmp_path)._spec.tokens
        return snapshots.Snapshot.take(
            [str(tmp_path)], Storage(), name="", policy=None, tokens=tokens
        )

    def listed(catalog):
        return [shard.url for shard in catalog.shards]

    for token, name in enumerate(["de/a.arrow", "en/a.arrow", "en/c.arrow"]):
        write(name, token)
    before = take()
    monkeypatch.setattr(agreement, "_settle", lambda topic, listing, *_: listing)
    agreed = agreement.Agreement("").on_snapshot(before, Ranks(0, 2))
    assert listed(agreed.catalog) == listed(before.catalog)
    write("en/b.arrow", 9)
    selected = snapshots._select(take().catalog, snapshots.encode(before.catalog))
    assert listed(selected) == listed(before.catalog)


@pytest.mark.parametrize(
    ("write", "name", "in_ranges"),
    [
        (files.neox, "chat_text_document.bin", False),
        (files.neox, "chat_text_document.bin", True),
        (files.padded_arrow, "a.arrow", False),
        (files.parquet, "0.parquet", False),
    ],
)
def test_an_index_of_masks_changes_no_batch_of_a_run_that_ignores_them(
    write, name, in_ranges, tmp_path, monkeypatch, cache_folder
):
    files.shrink(monkeypatch, in_ranges=in_ranges)
    write(tmp_path, files.documents(60))
    source = ts.Source(tmp_path, mask_field=None)
    before = segments(source, order=2)
    ts.index(tmp_path)
    assert segments(source, order=2) == before
    checked = ts.verify(source)
    assert checked and not checked.unindexed

    data = (tmp_path / name).read_bytes()
    at = data.index(bytes([99, 0]))  # an id
    (tmp_path / name).write_bytes(data[:at] + b"\7" + data[at + 1 :])
    shutil.rmtree(cache_folder)
    assert not ts.verify(source)
    with pytest.raises(ts.DamagedError, match=name):
        segments(source, order=2)


def test_indexed_masks_are_no_data_and_others_are_not_ignored(tmp_path):
    (folder := tmp_path / "a").mkdir()
    written = files.olmo_masks(folder, DOCUMENTS)
    shutil.copytree(folder, tmp_path / "b")
    ts.index(written.source())
    assert segments(folder / "*.npy") == segments(written.source())
    with pytest.raises(ts.DataError, match="indexed with another mask_url"):
        segments(written.source(mask_url=tmp_path / "b/masks_*.npy"))


def test_a_file_that_is_given_twice_has_each_of_its_masks(tmp_path):
    np.array([1, 2, END], "u2").tofile(path := tmp_path / "a.bin")
    masks = [tmp_path / "none.npy", tmp_path / "all.npy"]
    for value, mask in enumerate(masks):
        mask.write_bytes(bytes([value] * 3))
    source = ts.Source([path, path], dtype="u2", delimiter_id=END, mask_url=masks)
    assert sorted(labels for *_, labels in segments(source)) == [[-100] * 3, [-100, 2, END]]


def test_indexing_a_copy_again_does_not_drop_its_delimiter(tmp_path):
    files.write_llmc(tmp_path / "a.bin", [END, 1, END, 2])
    ts.index(ts.Source(tmp_path, delimiter_id=END))
    os.utime(tmp_path / "a.bin", (1, 1))
    with pytest.raises(ts.DataError, match="indexed with other options"):
        ts.index(tmp_path)
    assert ts.index(ts.Source(tmp_path, delimiter_id=END)).samples == 2


@pytest.mark.parametrize(
    ("write", "lost", "options"),
    [
        (files.datatrove, "00001_shuffled.ds.index", {}),
        (files.datatrove, "00001_shuffled.ds.loss", {}),
        (files.megatron_sentences, "1_sentence.idx", {"dtype": "int32"}),
        (files.dolma, "part-0-00001.csv.gz", {"dtype": "uint32"}),
    ],
)
def test_a_file_needs_the_partners_that_its_neighbours_have(write, lost, options, tmp_path):
    written = write(tmp_path, DOCUMENTS)
    (tmp_path / lost).unlink()
    source = written.source(**options)
    with pytest.raises(ts.NotFoundError, match=f"has no {lost[lost.index('.') :]} file.*Restore"):
        segments(source)
    assert ids_of(source, on_error="skip") == sorted(files.flat(written.documents[:10]))
    assert len(ts.verify(source).damaged) == 1


def test_the_stages_in_the_cache_of_datasets_are_not_read_together(tmp_path):
    stage = [tmp_path / f"cache-{'a' * 16}_0000{n}_of_00002.arrow" for n in (0, 1)]
    for path, half in zip(stage, files.halves(DOCUMENTS), strict=True):
        write_arrow(path, input_ids=half)
    assert ids_of(tmp_path) == IDS
    for name in ("json-train.arrow", f"cache-{'b' * 16}.arrow"):
        other = write_arrow(tmp_path / name, input_ids=DOCUMENTS)
        with pytest.raises(ts.DataError, match=f"{name} are stages.*cache_files"):
            segments(tmp_path)
        assert ids_of(stage) == IDS
        other.unlink()


def test_a_merge_beside_its_parts_is_pointed_out(tmp_path, caplog):
    for name, part in zip(("a_0", "a_1", "a"), (*files.halves(DOCUMENTS), DOCUMENTS), strict=True):
        files.write_megatron(tmp_path / f"{name}_text_document", part)
    segments(tmp_path)
    assert "a_text_document.bin has exactly as many tokens" in caplog.text


def test_files_of_another_kind_are_not_left_out_in_silence(tmp_path, caplog):
    files.write_megatron(tmp_path / "a/a", DOCUMENTS)
    np.save(tmp_path / "a/lengths.npy", np.arange(1, 9))
    segments(tmp_path / "a")
    assert "leaving out 1 of another kind" in caplog.text and "a.bin" in caplog.text
    (tmp_path / "b").mkdir()
    written = files.nanogpt(tmp_path / "b", DOCUMENTS)
    shutil.copy(written.url, tmp_path / "b/more.npy")
    segments(written.source(url=tmp_path / "b"))
    assert "more.npy" in caplog.text


@pytest.mark.parametrize("write", [files.neox, files.datatrove, files.dolma, files.parquet])
def test_names_in_upper_case(write, tmp_path):
    write(tmp_path, DOCUMENTS)
    expected = sorted(piece[1:] for piece in segments(tmp_path, packing="best_fit"))
    last = max(path.name.partition(".")[0] for path in tmp_path.iterdir())
    for path in list(tmp_path.glob("*" if write is files.neox else f"{last}.*")):
        path.rename(path.with_name(path.name.upper()))
    assert sorted(piece[1:] for piece in segments(tmp_path, packing="best_fit")) == expected


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("README.md", b"# Tokens\r\n", "text or a pickle"),
        ("meta.pkl", pickle.dumps({"vocab_size": 65}, 4), "text or a pickle"),
        ("b.parquet", bytes(64), "does not begin as an Arrow or Parquet"),
        ("b.npy", None, "booleans"),
    ],
)
def test_a_dtype_does_not_make_any_file_tokens(name, data, words, tmp_path):
    files.flat(DOCUMENTS).tofile(tmp_path / "a.tok")
    assert ids_of(ts.Source(tmp_path / "*", dtype="uint16")) == IDS
    if data:
        (tmp_path / name).write_bytes(data)
    else:
        np.save(tmp_path / name, np.ones(9, bool))
    with pytest.raises(ts.DataError, match=f"{name}.* {words}"):
        segments(ts.Source(tmp_path / "*", dtype="uint16"))


def test_arrow_streams_that_were_joined_are_refused(tmp_path):
    path = write_arrow(tmp_path / "a.arrow", input_ids=DOCUMENTS)
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(ts.DamagedError, match=r"a\.arrow goes on after"):
        segments(path)


def test_nested_columns_are_not_passed_over_for_others(tmp_path, caplog):
    nested = [[[5, 6]]]
    path = write_arrow(tmp_path / "a.arrow", input_ids=nested, word_ids=[[0, 1]])
    with pytest.raises(ts.DataError, match=r"'input_ids' holds list<item: list.*Flatten"):
        segments(path)
    segments(write_arrow(tmp_path / "b.arrow", input_ids=[[5, 6]], labels=nested))
    assert "'labels', which is not used" in caplog.text


def test_a_mask_field_is_not_dropped_for_shards_beside_a_table(tmp_path):
    pyarrow.parquet.write_table(pa.table({"tokens": [[1]], "keep": [[1]]}), tmp_path / "a.parquet")
    both = [streams.write(tmp_path / "shards", {"a": [1]}), tmp_path / "a.parquet"]
    with pytest.raises(ts.DataError, match="cannot share mask_field='keep'"):
        segments(ts.Source(both, field="tokens", mask_field="keep"))


def test_an_endless_run_goes_on_through_files_that_arrive(tmp_path):
    def epoch():
        return [i for batch in loader for i in batch["input_ids"].flatten().tolist()]

    files.write_megatron(tmp_path / "b", [list(range(1, 481))])
    mix = ts.Mix([(tmp_path, 1)], epoch_rows=5)
    loader = ts.DataLoader(ts.PackedDataset(mix, seq_len=48, lanes=1))
    seen = epoch()
    files.write_megatron(tmp_path / "a", [list(range(481, 961))])
    loader.refresh()
    assert sorted(seen + epoch() + epoch() + epoch()) == list(range(1, 961))


def test_the_wrong_reader_and_the_indices_of_a_filter_get_their_own_remedies(tmp_path):
    write_arrow(tmp_path / "a.arrow", indices=[3, 1])
    with pytest.raises(ts.DataError, match=r"only selects rows.*save_to_disk"):
        segments(tmp_path)
    with pytest.raises(ts.NotFoundError, match=r"a\.arrow.*PackedDataset"):
        ts.SampleDataset(tmp_path)
