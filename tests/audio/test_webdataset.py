"""WebDataset clips about which an index is silent or wrong."""

import json
import struct
import sys

import numpy as np
import pytest

import tokenstream as ts
from tests.support import audio_sets
from tests.support.audio_sets import RATE, encode, paired_texts, samples_of, write_tar


def read(source=None, **options):
    return ts.AudioDataset(source, sample_rate=RATE, **options)


def sound(text, seconds=0.5):
    return encode(samples_of(text, seconds), "WAV")


def test_names_with_dots_give_each_clip_its_own_text(tmp_path):
    members = {
        "talk_0.5.wav": sound("first"),
        "talk_0.5.txt": b"first",
        "talk_0.5.meta.json": b'{"n": 5}',
        "talk_0.9.wav": sound("second", 1.5),
        "talk_0.9.json": b'{"text": "second", "n": 9}',
        "talk_0.wav": sound("third"),
        "talk_0.txt": b"third",
        "b.wav": sound("spoken"),
        "b.txt": b"spoken",
        "b.de.txt": b"gesprochen",
        "c.clean.wav": sound("one of two"),
        "c.noisy.wav": sound("noise"),
        "c.txt": b"one of two",
        "c.noisy.json": b'{"snr": 5}',
        "e.audio.wav": sound("named by role"),
        "e.audio.json": b'{"n": 1}',
        "e.words.txt": b"named by role",
        "d.1.wav": sound("alone"),
        "d.1.txt": b"alone",
        "d.2.json": b'{"text": "of a file that is gone"}',
    }
    (batch,) = read(write_tar(tmp_path / "shard.tar", members))
    assert paired_texts([batch]) == sorted(
        ["first", "second", "third", "spoken", "one of two", "named by role", "alone"]
    )
    meta = dict(zip(batch.sample_keys, batch.meta, strict=True))
    assert sorted(meta) == ["b", "c", "d", "e", "talk_0", "talk_0.5", "talk_0.9"]
    assert meta["talk_0.5"] == {"n": 5, "duration": 0.5}
    assert meta["talk_0.9"] == {"n": 9, "duration": 1.5}


def with_size(kind, marker, at, size):
    data = bytearray(encode(samples_of("x", 3), kind))
    start = data.index(marker) + at
    data[start : start + len(size)] = size
    return bytes(data)


def mp3_without_its_first_frame(loud):
    samples = np.sin(np.arange(3 * 44_100) / 20) / 100
    samples[loud] = np.random.default_rng(0).normal(0, 0.2, len(samples[loud]))
    data = encode(samples, "MP3", 44_100, bitrate_mode="VARIABLE", compression_level=0.3)
    return data[data.index(data[:2], data.index(b"LAME")) :]


FROM_A_PIPE = {
    "huge.wav": lambda: with_size("WAV", b"data", 4, b"\xff" * 4),
    "zero.wav": lambda: with_size("WAV", b"data", 4, bytes(4)),
    "first_write.wav": lambda: with_size("WAV", b"data", 4, struct.pack("<I", RATE)),
    "rf64.wav": lambda: with_size("RF64", b"ds64", 8, bytes(24)),
    "a.w64": lambda: with_size("W64", b"riff", 16, b"\xff" * 8).replace(
        struct.pack("<Q", 24 + 6 * RATE), b"\xff" * 7 + b"\x7f", 1
    ),
    "a.caf": lambda: with_size("CAF", b"data", 4, b"\xff" * 8),
    "a.aiff": lambda: with_size("AIFF", b"SSND", 4, bytes(4)),
    "a.au": lambda: with_size("AU", b".snd", 8, bytes(4)),
    "a.flac": lambda: with_size("FLAC", b"fLaC", 22, bytes(4)),
    "loud_start.mp3": lambda: mp3_without_its_first_frame(slice(0, 22_050)),
    "quiet_start.mp3": lambda: mp3_without_its_first_frame(slice(22_050, None)),
}


@pytest.mark.parametrize("name", FROM_A_PIPE)
def test_audio_that_was_written_to_a_pipe_is_read_whole(tmp_path, name):
    data = FROM_A_PIPE[name]()
    tar = write_tar(tmp_path / "shard.tar", {name: data})
    (tmp_path / name).write_bytes(data)
    lines = [{"audio_filepath": name, **more} for more in ({}, {"duration": 3}, {"offset": 2})]
    manifest = audio_sets.write_lines(tmp_path / "lines.json", lines)
    for options, seconds in (
        ({"source": tar}, [3]),
        ({"manifest": manifest}, [1, 3, 3]),
        ({"manifest": manifest, "tars": tar}, [1, 3, 3]),
    ):
        clips = read(**options)
        (batch,) = clips
        assert sorted(batch.audio_lengths.numpy() / RATE) == pytest.approx(seconds, abs=0.05)
        assert clips.summary()[0]["hours"] * 3600 == pytest.approx(sum(seconds), abs=0.1)


def test_no_stored_byte_depends_on_soundfile(tmp_path, monkeypatch):
    kinds = {"wav": "WAV", "flac": "FLAC", "mp3": "MP3", "ogg": "OGG"}
    samples = [{"__key__": e, e: encode(samples_of(e, 1), kind)} for e, kind in kinds.items()]

    def written(folder):
        with ts.ShardWriter(folder) as writer:
            for sample in samples:
                writer.write(sample)
        return {path.name: path.read_bytes() for path in folder.rglob("*.*")}

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "soundfile", None)
        without = written(tmp_path / "without")
    assert without == written(tmp_path / "with")
    assert [batch.audio_lengths.tolist() for batch in read(tmp_path / "without")] == [[RATE] * 4]


@pytest.mark.parametrize("indexed_seconds", [None, 0.25])
def test_an_index_without_true_durations_gives_whole_clips(tmp_path, monkeypatch, indexed_seconds):
    with monkeypatch.context() as patch:  # as release 0.1 wrote without soundfile, or from a pipe
        patch.setattr("tokenstream.formats.audio.header_duration", lambda _: indexed_seconds)
        with ts.ShardWriter(tmp_path / "set") as writer:
            writer.write({"__key__": "a", "wav": sound("a", 2), "txt": "a"})
            stated = {"text": "b", "duration": 2000}
            writer.write({"__key__": "b", "wav": sound("b", 2), "json": stated})
    (batch,) = read(tmp_path / "set")
    assert paired_texts([batch]) == ["a", "b"]
    assert batch.audio_lengths.tolist() == [2 * RATE] * 2


def test_where_matches_an_item_of_a_list(tmp_path):
    members, lines = {}, []
    for text, languages in (("a", ["hi", "en"]), ("b", ["ta"])):
        fields = {"text": text, "languages": languages}
        members |= {f"{text}.wav": sound(text), f"{text}.json": json.dumps(fields).encode()}
        lines.append({"audio_filepath": f"{text}.wav", **fields})
    tar = write_tar(tmp_path / "shard.tar", members)
    for source in (tar, audio_sets.write_lines(tmp_path / "shard.jsonl", lines)):
        assert paired_texts(read(ts.Source(source, where={"languages": "en"}))) == ["a"]
