"""Small inputs that ask for no end of time or memory."""

import gzip
import struct
import tracemalloc
from itertools import chain, repeat

import numpy as np
import pytest
import zstandard

import tokenstream as ts
from tests.support.layouts import npz, tar
from tokenstream.formats import compression, npy
from tokenstream.formats import tar as tar_format
from tokenstream.formats.bf16 import arrays as bf16_arrays
from tokenstream.formats.bf16.container import Header, compress_bytes, decompress_bytes
from tokenstream.formats.chunks import ChunkReader, SeekableChunks
from tokenstream.formats.samples.decode import decode_sample
from tokenstream.formats.samples.encode import encode_sample
from tokenstream.formats.samples.keys import Grouper

MEGABYTE = bytes(1 << 20)


def members_of_zeros(names, megabytes):
    for name in names:
        yield tar_format.header(name, megabytes * len(MEGABYTE))
        yield from repeat(MEGABYTE, megabytes)
    yield tar_format.END


def test_a_sample_that_is_too_large_is_refused_before_it_is_held():
    def plain():
        return members_of_zeros([f"a.{number}" for number in range(8)], 860)

    tracemalloc.start()
    try:
        with pytest.raises(ts.DamagedError, match=r"sample 'a'.*TOKENSTREAM_MAX_BLOCK_SIZE"):
            list(Grouper("a.tar").read(plain(), plain))
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def test_a_seekable_stream_skips_without_reading_and_still_finds_its_end():
    def open_at(offset):
        return (b"x" for _ in range(offset, 10**12))

    stream = ChunkReader(SeekableChunks(open_at))
    assert stream.skip(10**12 - 2) and stream.read(5) == b"xx"
    assert ChunkReader(SeekableChunks(open_at)).skip(10**12)
    assert not ChunkReader(SeekableChunks(open_at)).skip(10**12 + 1)


def test_a_large_sample_within_the_limit_is_read():
    def plain():
        return members_of_zeros(["a.x", "a.y"], 65)

    ((key, members),) = Grouper("a.tar").read(plain(), plain)
    assert (key, [len(member.data) for member in members.values()]) == ("a", [65 << 20] * 2)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_zeros_after_the_end_have_a_limit(monkeypatch, compress):
    def read(megabytes):
        stored = chain([compress(tar({"a.txt": b"x"}))], repeat(MEGABYTE, megabytes))
        return list(tar_format.read_members(compression.decompressed(stored, "a"), "a"))

    monkeypatch.setenv("TOKENSTREAM_MAX_PADDING_SIZE", "2MB")
    assert len(read(1)) == 1
    with pytest.raises(ts.DamagedError, match=r"zeros.*TOKENSTREAM_MAX_PADDING_SIZE"):
        read(3)


def test_zeros_in_place_of_a_zstd_frames_blocks_are_refused():
    frame = zstandard.compress(MEGABYTE)
    stored = [frame[: zstandard.frame_header_size(frame)], MEGABYTE]
    with pytest.raises(ts.DamagedError, match="zeros in a zstd frame"):
        list(compression.decompressed(stored, "a"))


def test_extended_headers_in_a_row_count_together():
    extended = tar({"é" * 200 + ".txt": b""})[:1024]
    with pytest.raises(ts.DamagedError, match="TOKENSTREAM_MAX_HEADER_SIZE"):
        list(tar_format.read_members(repeat(extended, 3000), "a"))


@pytest.mark.parametrize("shape", [(10**11, 0), (10**5, 10**5, 0), (0, 10**11)])
def test_an_array_without_values_has_a_limit_on_its_rows(shape):
    coded = struct.pack(f"<B{len(shape)}Q", len(shape), *shape) + compress_bytes(b"")
    for array in (np.empty(shape, "u2"), np.frombuffer(coded, bf16_arrays.CODED)):
        with pytest.raises(ts.DamagedError, match=r"1,000,000 rows.*TOKENSTREAM_MAX_EMPTY_ROWS"):
            decode_sample("a", {"npy": npy.write_npy(array)}, "a.tar", None)


def test_the_rows_of_empty_arrays_count_together_in_a_run(tmp_path):
    empty = npy.write_npy(np.empty((900_000, 0), "u2"))
    (tmp_path / "a.tar").write_bytes(tar({"a.npy": empty, "b.npy": empty}))
    with pytest.raises(ts.DamagedError, match="TOKENSTREAM_MAX_EMPTY_ROWS"):
        ts.index(tmp_path)


def test_a_samples_npz_members_count_together_once_inflated(monkeypatch):
    monkeypatch.setenv("TOKENSTREAM_MAX_BLOCK_SIZE", "1.5MB")
    data = npz(a=np.zeros(10**6, "u1"), deflate=True)
    members = tar_format.read_members([tar({"a.x.npz": data, "a.y.npz": data})], "a")
    with pytest.raises(ts.DamagedError, match="'a', once inflated"):
        list(Grouper("a").samples(members))


def test_a_sample_that_readers_would_refuse_is_not_written(monkeypatch):
    monkeypatch.setenv("TOKENSTREAM_MAX_BLOCK_SIZE", "1.5MB")
    with pytest.raises(ts.DamagedError, match="TOKENSTREAM_MAX_BLOCK_SIZE"):
        encode_sample({"__key__": "a", "x": MEGABYTE, "y": MEGABYTE})


def test_a_bf16_container_cannot_claim_more_than_its_chunks_could_hold():
    chunk = struct.pack("<BQ2I", 1, 0, 0, 0)
    data = Header(10**4 << 26, None, 1 << 26).to_bytes() + chunk * 10**4
    with pytest.raises(ts.DamagedError, match="too small for its contents"):
        decompress_bytes(data, None, "a")
    assert decompress_bytes(compress_bytes(MEGABYTE * 4), None, "a") == MEGABYTE * 4


@pytest.mark.parametrize("shape", [(2**63, 0), (1,) * 100])
def test_a_bf16_shape_that_numpy_cannot_hold_is_refused(shape):
    data = struct.pack(f"<B{len(shape)}Q", len(shape), *shape) + compress_bytes(
        bytes(2 * shape[-1])
    )
    with pytest.raises(ts.DamagedError, match="bf16 shape"):
        bf16_arrays.decode(memoryview(data), None, "a")
