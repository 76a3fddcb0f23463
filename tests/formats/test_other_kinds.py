import gzip
import io
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import safetensors.numpy

import tokenstream as ts
from tests.support.layouts import put, tar

TABLE = pa.table({"text": ["a", "b"]})
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


def arrow(open_writer):
    with open_writer(buffer := io.BytesIO(), TABLE.schema) as writer:
        writer.write_table(TABLE)
    return buffer.getvalue()


FILES = {
    "a.parquet": (arrow(pyarrow.parquet.ParquetWriter), "a Parquet file.*tokenstream write"),
    "a.arrow": (arrow(pa.ipc.new_stream), "an Arrow file"),
    "a.feather": (arrow(pa.ipc.new_file), "an Arrow file"),
    "a.jsonl": (b'{"text": "a"}\n' * 99, "JSON.*tokenstream write"),
    "a.jsonl.gz": (gzip.compress(b'{"text": "a"}\n'), "JSON"),
    "a.txt": ("Grüße\n".encode() * 99, "text"),
    "b.txt": ("Grüße\n".encode("utf-16"), "text"),
    "a.idx": (b"MMIDIDX\0\0" + bytes(30), "Megatron"),
    "a.bin": (np.arange(999, dtype="u2").tobytes(), "not a shard.*ShardWriter"),
    "a.safetensors": (safetensors.numpy.save({"a": np.ones(3)}), "a safetensors file"),
    "a.pkl": (pickle.dumps([1, 2, 3]), "a pickle"),
    "a.tar": (POINTER, "a Git LFS pointer.*git lfs pull"),
    "a.tar.zst": (b"\n<!DOCTYPE html><html>Sign in</html>", "an HTML page"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_of_another_kind_is_named_and_not_called_damaged(tmp_path, name):
    data, words = FILES[name]
    with pytest.raises(ts.DataError, match=words) as refusal:
        list(ts.SampleDataset(put(tmp_path / name, data)))
    message = str(refusal.value).replace(str(tmp_path), "").lower()
    assert name in message and "damaged" not in message and "restore" not in message


def test_a_stand_in_for_a_shard_can_be_skipped(tmp_path):
    put(tmp_path / "a.tar", POINTER)
    put(tmp_path / "b.tar", tar({"b.txt": b"x"}))
    assert [sample["txt"] for sample in ts.SampleDataset(tmp_path, on_error="skip")] == ["x"]


def test_a_damaged_tar_is_not_taken_for_what_its_first_name_spells(tmp_path):
    put(tmp_path / "a.tar", b"PAR1" + tar({"part.txt": b"x"})[4:])
    with pytest.raises(ts.DamagedError, match="damaged"):
        list(ts.SampleDataset(tmp_path))
