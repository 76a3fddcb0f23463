"""What we write reads back, field for field, with tarfile, zstandard, json and np.load alone."""

import itertools
import json
import random
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import zstandard

import tokenstream as ts
from tests.support.layouts import (
    arrays,
    files,
    make_documents,
    npz,
    packed,
    pieces,
    plain_members,
    put,
    sampled,
)
from tokenstream.storage import Storage

both_framings = pytest.mark.parametrize("one_frame", [False, True], ids=["blocks", "one_frame"])


def manifests(folder):
    return [json.loads(plain_members(data)["manifest.json"]) for data in files(folder).values()]


@both_framings
def test_a_codec_shard_reads_back_field_for_field(tmp_path, one_frame):
    second = {"tokens": [70_000] * 25, "start_s": 3, "num_chunks": 2, "speaker": "ā"}
    with ts.CodecShardWriter(tmp_path, one_frame=one_frame) as writer:
        segments = [torch.full((1, 1, 100), 65_535), second, []]
        writer.add_video("clip.v2", segments, language="hi", duration_s=9)
        writer.add_video("-b", [{"xcodec2": [1], "segment_idx": 7, "end_s": 2}], usable_audio_s=1)
    (path,) = tmp_path.iterdir()
    assert re.fullmatch(r"shard_\d{10}_[0-9a-f]{8}\.tar\.zst", path.name)
    *members, (last, manifest) = plain_members(path.read_bytes()).items()
    names = ["clip.v2/000000", "clip.v2/000001", "clip.v2/000002", "-b/000007"]
    assert [name for name, _ in members] == [f"segments/{name}.npz" for name in names]
    stored = [arrays(data) for _, data in members]
    assert all(list(found) == ["xcodec2", "_meta"] for found in stored)
    assert [(s["xcodec2"].dtype, s["xcodec2"].tolist()) for s in stored] == [
        (np.uint16, [[[65_535] * 100]]),
        (np.int32, [70_000] * 25),
        (np.uint16, []),
        (np.uint16, [1]),
    ]
    columns = (
        "segment_idx start_s end_s duration_s num_chunks xcodec2_token_count video_id language"
    )
    assert [json.loads(s["_meta"].tobytes()) for s in stored] == [
        dict(zip([*columns.split(), "speaker"], values, strict=False))
        for values in [
            (0, 0, 2, 2, 1, 100, "clip.v2", "hi"),
            (1, 3, 3.5, 0.5, 2, 25, "clip.v2", "hi", "ā"),
            (2, 3.5, 3.5, 0, 1, 0, "clip.v2", "hi"),
            (7, 0, 2, 2, 1, 1, "-b", "und"),
        ]
    ]
    columns = ["video_id", "language", "duration_s", "usable_audio_s", "num_segments"]
    assert last == "manifest.json"
    assert json.loads(manifest) == {
        "shard_id": path.name.removesuffix(".tar.zst"),
        "codecs": ["xcodec2_fast"],
        "sample_rate": 16_000,
        "video_count": 2,
        "total_segments": 4,
        "total_audio_s": 3.5,
        "videos": [
            dict(zip(columns, values, strict=True))
            for values in [("clip.v2", "hi", 9, 2.5, 3), ("-b", "und", 2, 1, 1)]
        ],
    }
    assert [len(ids) for _, ids in sorted(packed(tmp_path, 128).items())] == [1, 100, 25]


@both_framings
def test_shards_roll_after_whole_videos_however_large(tmp_path, one_frame):
    told, codes = [], np.random.default_rng(0).integers(65_536, size=(3, 200_000))
    with ts.CodecShardWriter(
        tmp_path, videos_per_shard=2, one_frame=one_frame, on_shard=told.append
    ) as writer:
        for number in range(5):
            writer.add_video(f"v{number}", codes)
    assert [len(shard.keys) for shard in told] == [6, 6, 3]
    assert {s.url: s.size for s in told} == {str(p): p.stat().st_size for p in tmp_path.iterdir()}
    videos = sorted([v["video_id"] for v in found["videos"]] for found in manifests(tmp_path))
    assert videos == [["v0", "v1"], ["v2", "v3"], ["v4"]]
    data = max(files(tmp_path).values(), key=len)
    assert (zstandard.frame_content_size(data) > 2_400_000) == one_frame
    if one_frame:
        whole = zstandard.ZstdDecompressor().decompress(data, allow_extra_data=False)
        assert plain_members(whole) == plain_members(data)


@both_framings
def test_a_large_codec_shard_is_written_in_bounded_memory(tmp_path, one_frame):
    codes = np.arange(250_000).astype(np.uint16)
    tracemalloc.start()
    try:
        with ts.CodecShardWriter(tmp_path, videos_per_shard=200, one_frame=one_frame) as writer:
            for number in range(200):
                writer.add_video(f"v{number}", [codes])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 35e6 < 200 * codes.nbytes / 2
    assert ts.verify(tmp_path).samples == 200


def test_many_writers_share_a_bucket_prefix_and_each_shard_is_usable_once_stored(bucket):
    def encode(machine):
        random.seed(0)
        with ts.CodecShardWriter(f"{bucket}/s", videos_per_shard=1, one_frame=machine % 2) as w:
            for video in range(3):
                w.add_video(f"m{machine}v{video}", [[machine + 1, video + 1]])
                w.flush()
                assert f"segments/m{machine}v{video}/000000" in sampled(f"{bucket}/s", "xcodec2")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(encode, range(3)))
    assert len(Storage().list(f"{bucket}/s")) == 9
    assert sorted(packed(f"{bucket}/s").values()) == [[m, v] for m in (1, 2, 3) for v in (1, 2, 3)]


@both_framings
def test_no_partial_shard_ever_has_its_final_name(tmp_path, one_frame):
    codes = np.random.default_rng(0).integers(65_536, size=(12, 300_000))
    with (
        pytest.raises(KeyboardInterrupt),
        ts.CodecShardWriter(tmp_path, one_frame=one_frame) as writer,
    ):
        writer.add_video("a", codes)
        assert not list(tmp_path.glob("shard*"))
        raise KeyboardInterrupt
    assert not files(tmp_path)


@both_framings
def test_an_encoder_that_fails_keeps_its_finished_videos_and_no_part_of_the_last(
    tmp_path, one_frame
):
    def failing():
        yield [2]
        raise RuntimeError("out of memory")

    with pytest.raises(RuntimeError), ts.CodecShardWriter(tmp_path, one_frame=one_frame) as writer:
        writer.add_video("a", [[1]])
        writer.add_video("b", failing())
    assert sampled(tmp_path, "xcodec2") == {"segments/a/000000": [1]}


@both_framings
def test_a_video_without_segments_is_recorded(tmp_path, one_frame):
    with ts.CodecShardWriter(tmp_path, videos_per_shard=1, one_frame=one_frame) as writer:
        writer.add_video("silent", [], duration_s=5)
        writer.add_video("a", [[1]])
    assert sorted(found["total_segments"] for found in manifests(tmp_path)) == [0, 1]
    assert packed(tmp_path) == {"segments/a/000000": [1]}


@pytest.mark.parametrize(
    ("video_id", "segments", "message"),
    [
        ("first", [[1]], "already in this shard"),
        ("a/b", [[1]], "no '/'"),
        ("..", [[1]], "would not read back"),
        ("a", [[1], [0.5]], "integers"),
        ("a", [1, 2], "integers"),
        ("a", np.array([1, 2]), "must be a list"),
        ("a", [{"codes": [1]}], "needs its codes"),
        ("a", [{"tokens": [1], "start_s": 2, "end_s": 1}], "before its start_s"),
        ("a", [{"tokens": [1], "start_s": float("nan")}], "number of seconds"),
        ("a", [[1], {"tokens": [1], "segment_idx": 0}], "two segments 0"),
        ("a", [{"tokens": [1], "note": object()}], "JSON cannot hold"),
    ],
)
def test_a_refused_video_leaves_the_writer_usable(tmp_path, video_id, segments, message):
    with ts.CodecShardWriter(tmp_path) as writer:
        writer.add_video("first", [[1]])
        with pytest.raises((ValueError, TypeError), match=message):
            writer.add_video(video_id, segments)
        writer.add_video("last", [[2]])
    assert list(sampled(tmp_path, "xcodec2").values()) == [[1], [2]]
    with pytest.raises(ValueError, match="has closed"):
        writer.add_video("late", [[3]])


def test_codec_shards_are_not_added_where_a_manifest_would_hide_them(tmp_path):
    with ts.ShardWriter(tmp_path) as writer:
        writer.write_tokens([1])
    with pytest.raises(ts.ExistsError, match="finished data set"):
        ts.CodecShardWriter(tmp_path)


CODEC = {"codec_name": "snac", "sample_rate": 24_000}


def test_a_token_file_reads_back_field_for_field(tmp_path):
    tokens, aux = torch.arange(24).reshape(2, 3, 4), {"kbps": 6.0, "n": torch.tensor([3, 4])}
    ts.save_tokens(tmp_path / "a.npz", tokens, aux=aux | {"deep": {"x": ["ā", None]}}, **CODEC)
    stored = arrays((tmp_path / "a.npz").read_bytes())
    assert list(stored) == ["tokens", "_meta_json"]
    np.testing.assert_array_equal(stored["tokens"], tokens.numpy().astype(np.uint16), strict=True)
    meta = json.loads(stored["_meta_json"].tobytes())
    assert meta == CODEC | {
        "batch_size": 2,
        "shapes_summary": "tokens=(2, 3, 4)",
        "aux": {"kbps": 6.0, "n": [3, 4], "deep": {"x": ["ā", None]}},
    }
    loaded, loaded_meta = ts.load_tokens(tmp_path / "a.npz")
    assert torch.equal(torch.from_numpy(loaded), tokens) and loaded_meta == meta
    assert loaded.dtype == np.int64


@pytest.mark.parametrize(
    ("tokens", "names"),
    [
        ({"semantic": np.ones((2, 5), int), "a_b": np.ones((2, 1), int)}, ["semantic", "a_b"]),
        ([np.full((1, n + 1), n) for n in range(12)], [f"level_{n}" for n in range(12)]),
    ],
)
def test_dicts_and_lists_of_tokens_keep_their_names_and_order(tmp_path, tokens, names):
    ts.save_tokens(tmp_path / "a.npz", tokens, **CODEC)
    stored = arrays((tmp_path / "a.npz").read_bytes())
    assert list(stored) == [*(f"tokens_{name}" for name in names), "_meta_json"]
    loaded = ts.load_tokens(tmp_path / "a.npz")[0]
    assert type(loaded) is type(tokens)
    np.testing.assert_equal(loaded, tokens)


@pytest.mark.parametrize(
    ("value", "dtype"), [(65_535, "u2"), (65_536, "i4"), (-1, "i4"), (2**31, "i8")]
)
def test_token_values_never_wrap(tmp_path, value, dtype):
    ts.save_tokens(tmp_path / "a.npz", [0, value], **CODEC)
    assert arrays((tmp_path / "a.npz").read_bytes())["tokens"].dtype == dtype
    assert ts.load_tokens(tmp_path / "a.npz")[0].tolist() == [[0, value]]


@pytest.mark.parametrize(
    ("tokens", "aux", "message"),
    [
        ([[1]], {"model": object()}, "JSON cannot hold"),
        ([[0.5]], None, "integers"),
        (np.array([[2**63]], "u8"), None, "beyond int64"),
        ([[1], [1, 2]], None, "different lengths"),
        ({"level_0": [[1]]}, None, "would not read back"),
        ({"a": [[1]], "b": [[1], [2]]}, None, "first axis is the batch"),
    ],
)
def test_what_a_token_file_cannot_hold_is_refused(tmp_path, tokens, aux, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ts.save_tokens(tmp_path / "a.npz", tokens, aux=aux, **CODEC)
    assert not files(tmp_path)


def test_a_token_file_is_replaced_only_when_asked(tmp_path):
    ts.save_tokens(tmp_path / "a.npz", [[1]], **CODEC)
    with pytest.raises(ts.ExistsError, match="overwrite=True"):
        ts.save_tokens(tmp_path / "a.npz", [[2]], **CODEC)
    ts.save_tokens(tmp_path / "a.npz", [[2]], overwrite=True, **CODEC)
    assert ts.load_tokens(tmp_path / "a.npz")[0].tolist() == [[2]]
    with pytest.raises(ts.DataError, match="not a token file"):
        ts.load_tokens(put(tmp_path / "b.npz", npz(weights=[1])))


def test_token_files_are_gathered_by_codec_and_rate_in_one_frame_each(tmp_path, bucket):
    for number, name in enumerate(["a.v1.npz", "x/b.npz", "y/b.npz"], 1):
        ts.save_tokens(tmp_path / name, [[number], [number + 10]], **CODEC)
    ts.save_tokens(tmp_path / "z.npz", [[9]], codec_name="dac", sample_rate=44_100)
    snac, dac = ts.gather_tokens(tmp_path, bucket, shard_id="07")
    assert snac == ts.token_shard_url(bucket, shard_id="07", **CODEC)
    assert dac == f"{bucket}/tokens/codec=dac/sr=44100/shard=07.tar"
    whole = zstandard.ZstdDecompressor().decompress(Storage().read(snac), allow_extra_data=False)
    assert plain_members(whole) == {
        member: (tmp_path / name).read_bytes()
        for member, name in {
            "a_v1.npz": "a.v1.npz",
            "b.npz": "x/b.npz",
            "b-2.npz": "y/b.npz",
        }.items()
    }
    data = ts.PackedDataset(f"{bucket}/tokens/codec=snac", seq_len=8, shuffle=False)
    assert [ids for _, ids in pieces(data)] == [[1], [11], [2], [12], [3], [13]]
    with pytest.raises(ts.ExistsError):
        ts.gather_tokens(tmp_path, bucket, shard_id="07")
    assert ts.gather_tokens(tmp_path, bucket) != ts.gather_tokens(tmp_path, bucket)


def test_gathering_stores_nothing_if_a_file_is_damaged(tmp_path):
    ts.save_tokens(tmp_path / "in/a.npz", [[1]], **CODEC)
    put(tmp_path / "in/b.npz", (tmp_path / "in/a.npz").read_bytes()[:-30])
    with pytest.raises(ts.DamagedError, match=r"b\.npz"):
        ts.gather_tokens(tmp_path / "in", tmp_path / "out")
    assert not files(tmp_path / "out")
    with pytest.raises(ValueError, match="part of a path"):
        ts.token_shard_url(tmp_path, codec_name="../x", sample_rate=1, shard_id=0)


def row_documents(rows):
    for row in rows:
        edges = list(itertools.accumulate(row["lengths"], initial=0))
        yield from (row["input_ids"][start:end] for start, end in itertools.pairwise(edges))


@pytest.mark.parametrize("eos_id", [0, 200_000, None])
def test_pack_sequences_keeps_every_token_and_splits_only_overlong_documents(eos_id):
    documents = [*make_documents(300, longest=150).values(), [], [70_000] * 63, [7] * 64]
    rows = list(ts.pack_sequences(iter(documents), 64, eos_id=eos_id))
    whole = [ids + [eos_id] * (eos_id is not None) for ids in documents]
    wanted = [ids[start : start + 64] for ids in whole for start in range(0, len(ids), 64)]
    assert sorted(row_documents(rows)) == sorted(wanted)
    for row in rows:
        used = sum(row["lengths"])
        assert row["input_ids"][used:] == [eos_id or 0] * (64 - used)
    assert sum(map(len, wanted)) / (64 * len(rows)) > 0.97


def test_pack_sequences_fills_rows_that_next_fit_would_leave_half_empty():
    rows = list(ts.pack_sequences([[1] * 5, [2] * 5, [3] * 3, [4] * 3], 10, eos_id=9))
    assert [row["lengths"] for row in rows] == [[6, 4], [6, 4]]


def test_pack_sequences_streams_an_endless_input_from_a_reused_buffer():
    def endless():
        buffer = np.zeros(1000, np.uint16)
        for drawn in itertools.count(1):
            assert drawn < 10_000
            buffer[:] = drawn
            yield buffer

    rows = itertools.islice(ts.pack_sequences(endless(), 1000, eos_id=None), 5000)
    assert [row["input_ids"][-1] for row in rows] == list(range(1, 5001))


def test_pack_sequences_refuses_wrong_arguments_at_once_and_names_a_bad_document():
    with pytest.raises(ValueError, match="seq_len"):
        ts.pack_sequences([], 0)
    assert list(ts.pack_sequences([], 4)) == []
    with pytest.raises(TypeError, match="Sample '1'"):
        list(ts.pack_sequences([[1], "text"], 4))


def test_packed_json_reads_back_field_for_field(tmp_path):
    rows = list(ts.pack_sequences(([n + 65_000] * 3 for n in range(1030)), 6))
    with ts.PackedJsonWriter(tmp_path) as writer:
        for row in rows:
            writer.write(row)
    shards = {path.name: plain_members(path.read_bytes()) for path in tmp_path.glob("*.tar")}
    assert {name: list(members) for name, members in shards.items()} == {
        "shard-00000.tar": [f"sample-00000-{n:06d}.json" for n in range(1024)],
        "shard-00001.tar": [f"sample-00001-{n:06d}.json" for n in range(6)],
    }
    assert [json.loads(d) for name in sorted(shards) for d in shards[name].values()] == rows


def test_stored_lengths_tell_padding_and_boundaries_from_ids_that_equal_eos(tmp_path):
    with ts.PackedJsonWriter(tmp_path) as writer:
        for row in ts.pack_sequences([[5, 0, 6], [0]], 8):
            writer.write(row)
    (batch,) = ts.PackedDataset(tmp_path, seq_len=8, pad_id=99)
    assert batch["input_ids"].tolist() == [[5, 0, 6, 0, 0, 0, 0, 0]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 3, 0, 1, 0, 1]]
    assert batch["labels"].tolist() == [[-100, 0, 6, 0, -100, 0, -100, -100]]


def test_rows_without_lengths_get_their_boundaries_from_a_given_eos(tmp_path):
    with ts.PackedJsonWriter(tmp_path) as writer:
        writer.write([70_000, 9, 6, 7, 9, 9, 9])
    (whole,), (cut,) = (
        ts.PackedDataset(tmp_path, seq_len=7, eos_id=eos_id) for eos_id in ("auto", 9)
    )
    assert whole["input_ids"].tolist() == cut["input_ids"].tolist() == [[70_000, 9, 6, 7, 9, 9, 9]]
    assert whole["position_ids"].tolist() == [list(range(7))]
    assert cut["position_ids"].tolist() == [[0, 1, 0, 1, 2, 0, 1]]
    assert cut["labels"].tolist() == [[-100, 9, -100, 7, 9, -100, -100]]
    with pytest.raises(ts.DataError, match="packed row of 7 tokens, but seq_len is 8"):
        ts.PackedDataset(tmp_path, seq_len=8)


def test_a_row_that_does_not_fit_is_refused_and_an_interrupted_set_is_unfinished(tmp_path):
    with pytest.raises(RuntimeError), ts.PackedJsonWriter(tmp_path, rows_per_shard=1) as writer:
        writer.write([1, 2])
        for row in ([1], {"ids": [1, 2]}, {"input_ids": [1, 2], "lengths": [3]}):
            with pytest.raises(ValueError, match="sample-00001-000000"):
                writer.write(row)
        raise RuntimeError
    with pytest.raises(ts.DataError, match="unfinished"):
        ts.PackedDataset(tmp_path, seq_len=2)
