"""An index in the cache can vanish or rot at any moment, which is no fault of its shard."""

import shutil

import pytest

import tokenstream as ts
from tests.support.audio_sets import clip, nemo_set, write_tar
from tests.support.layouts import add_shard, make_documents, pieces, put, token_tar


def delete(cache):
    shutil.rmtree(cache)


def overwrite(cache):
    for path in cache.rglob("*.idx"):
        path.write_bytes(bytes(path.stat().st_size))


def make_unwritable(cache):
    shutil.rmtree(cache)
    cache.write_bytes(b"")


@pytest.mark.parametrize(
    ("lose", "workers", "on_error"),
    [
        (delete, 0, "skip"),
        (delete, 2, "raise"),
        (overwrite, 0, "skip"),
        (make_unwritable, 0, "raise"),
    ],
)
def test_packed_shards_are_scanned_again(tmp_path, cache_folder, lose, workers, on_error):
    documents = add_shard(tmp_path, "a") | add_shard(tmp_path, "b", compress=bytes)
    data = ts.PackedDataset(tmp_path, seq_len=64, packing="best_fit", on_error=on_error)
    loader = ts.DataLoader(data, num_workers=workers)
    len(loader)
    lose(cache_folder)
    assert dict(pieces(loader)) == documents
    assert not loader.stats().get("skipped_blocks")


@pytest.mark.parametrize("layout", ["nemo", "webdataset"])
def test_audio_outlives_the_cache(tmp_path, cache_folder, layout):
    if layout == "nemo":
        texts = [line["text"] for line in nemo_set(tmp_path)]
    else:
        texts = ["one"]
        write_tar(tmp_path / "a.tar", {"a.flac": clip("a", "one")[1], "a.txt": b"one"})
    loader = ts.DataLoader(ts.AudioDataset(tmp_path, batch_seconds=2, on_error="skip"))
    delete(cache_folder)
    assert sorted(text for batch in loader for text in batch.text) == sorted(texts)
    assert not loader.stats().get("skipped_clips")


def test_a_second_scan_does_not_pass_a_changed_shard_for_the_old_one(tmp_path, cache_folder):
    put(tmp_path / "a.tar", token_tar(make_documents(6, seed=1)))
    data = ts.PackedDataset(tmp_path, seq_len=64)
    delete(cache_folder)
    put(tmp_path / "a.tar", token_tar(make_documents(6, seed=2)))
    with pytest.raises(ts.DamagedError, match=r"a\.tar"):
        list(data)
