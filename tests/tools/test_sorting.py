"""The sort that write and convert share."""

import random
import tempfile
import tracemalloc

import pytest

import tokenstream as ts
from tokenstream.storage import Storage
from tokenstream.tools import sorting

FRAMING = sorting.Framing(10, lambda head: int.from_bytes(head[8:], "big"))


def entries(count, longest, start=b""):
    rng = random.Random(0)
    for _ in range(count):
        size = rng.randrange(longest)
        yield (start + rng.randbytes(8))[:8] + size.to_bytes(2, "big") + rng.randbytes(size)


def spilled(folder, given, memory):
    result = sorting.spill(given, Storage(), str(folder), "00000", memory)
    return [str(folder / name) for name in result["scratch"]], result["memory"]


@pytest.mark.parametrize("memory", [1, 3000, 10**6])
def test_the_order_does_not_depend_on_the_memory(tmp_path, monkeypatch, memory):
    monkeypatch.setattr(sorting, "_FETCH_BYTES", 1000)
    files, total = spilled(tmp_path, entries(500, 50), 10_000)
    ranges = sorting.bin_ranges(total, 15_000)
    found = [e for bins in ranges for e in sorting.gather(Storage(), files, bins, FRAMING, memory)]
    assert len(files) > 2 and len(ranges) > 2
    assert found == sorted(entries(500, 50))


def test_a_bin_that_outgrows_the_memory_is_sorted_within_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sorting, "_FETCH_BYTES", 50_000)
    files, total = spilled(tmp_path, entries(2000, 20_000, start=b"\0\0"), 1_000_000)
    tracemalloc.start()
    try:
        heads = [entry[:8] for entry in sorting.gather(Storage(), files, (0, 1), FRAMING, 500_000)]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(heads) == 2000 and heads == sorted(heads)
    assert peak < total / 3  # The decompressor has a few MB of its own.


def test_a_temporary_folder_that_cannot_be_used_is_named(tmp_path, monkeypatch):
    files, _ = spilled(tmp_path, entries(5, 50), 10_000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(ts.StorageError, match=r"absent.*TMPDIR"):
        list(sorting.gather(Storage(), files, (0, sorting.BINS), FRAMING, 1))
