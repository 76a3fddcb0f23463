import io

import numpy as np
import pytest
import soundfile

import tokenstream as ts
from tests.support.audio_sets import RATE, encode, samples_of
from tokenstream.audio.decode import decode, measure, shortfall
from tokenstream.formats.audio import header_duration, true_extension


def tone(rate, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


@pytest.mark.parametrize(
    ("extension", "kind", "subtype", "rate"),
    [
        ("wav", "WAV", "PCM_16", 8000),
        ("wav", "WAV", "FLOAT", 44_100),
        ("wav", "WAV", "ULAW", 8000),
        ("flac", "FLAC", "PCM_24", 22_050),
        ("mp3", "MP3", None, 44_100),
        ("ogg", "OGG", "VORBIS", 16_000),
        ("opus", "OGG", "OPUS", 48_000),
        ("sph", "NIST", "PCM_16", 16_000),
        ("aiff", "AIFF", "PCM_16", 16_000),
    ],
)
def test_each_codec_is_recognised_decoded_resampled_and_mixed_down(extension, kind, subtype, rate):
    data = encode(np.stack([tone(rate), 0 * tone(rate)], axis=1), kind, rate, subtype=subtype)
    assert true_extension(io.BytesIO(data)) == extension
    assert header_duration(data) == pytest.approx(1, abs=0.05)
    samples = decode(data, 16_000, 0, 1.0)
    assert samples.dtype == np.float32
    assert samples.shape == (16_000,)
    assert np.abs(samples - tone(16_000) / 2)[500:-500].max() < 0.05
    part = decode(data, 16_000, 0.5, 0.25)
    assert np.abs(part - tone(16_000)[8000:12_000] / 2)[500:-500].max() < 0.05


@pytest.mark.parametrize(
    ("offset", "duration", "start", "end"),
    [
        (0, 2.0, 0, 2.0),
        (0, 1.95, 0, 2.0),  # a rounded duration cuts nothing off
        (0, 2.3, 0, 2.0),
        (0, 1.9, 0, 1.9),
        (0.5, 0.75, 0.5, 1.25),
        (0.1, 1.9, 0.1, 2.0),
        (1.5, 0.6, 1.5, 2.0),
        (60, 2.0, 0, 2.0),  # cut from its recording already, with the offset left in
    ],
)
@pytest.mark.parametrize("kind", ["WAV", "FLAC"])
def test_offset_and_duration_choose_the_samples(kind, offset, duration, start, end):
    whole = samples_of("x", 2.0)
    data = encode(whole, kind)
    expected = whole[round(start * RATE) : round(end * RATE)] / 32768
    assert np.array_equal(decode(data, RATE, offset, duration), expected)
    assert shortfall(2.0, offset, duration) is None


@pytest.mark.parametrize(("offset", "duration"), [(0, 3.0), (1.5, 1.2), (2.0, 0.1), (9, 1)])
def test_a_clip_that_its_file_cannot_hold_is_an_error(offset, duration):
    with pytest.raises(ts.DataError, match=f"not {duration:g} s"):
        decode(encode(samples_of("x", 2.0)), RATE, offset, duration)
    assert shortfall(2.0, offset, duration)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3", "OGG"])
@pytest.mark.parametrize("kept", [0, 0.001, 0.5])
def test_a_file_that_is_cut_short_is_an_error(kind, kept):
    data = encode(samples_of("x", 3.0), kind)
    with pytest.raises(ts.DataError):
        decode(data[: int(len(data) * kept)], RATE, 0, 3.0)


def test_flac_that_was_written_to_a_pipe_and_states_no_length():
    data = bytearray(encode(samples_of("x", 1.0)))
    data[21] &= 0xF0
    data[22:26] = bytes(4)
    assert header_duration(bytes(data)) is None
    for duration in (1.0, 1.05):
        decoded = decode(bytes(data), RATE, 0, duration)
        assert np.array_equal(decoded, samples_of("x", 1.0) / 32768)


@pytest.mark.parametrize(
    ("kind", "subtypes"),
    [
        ("WAV", "PCM_U8 PCM_16 PCM_24 FLOAT ULAW IMA_ADPCM MS_ADPCM GSM610"),
        *((kind, "PCM_16 FLOAT ALAW") for kind in ("WAVEX", "RF64", "W64", "CAF", "AIFF", "AU")),
        ("NIST", "PCM_16 ULAW"),
        ("FLAC", "PCM_16"),
        ("OGG", "VORBIS OPUS"),
        ("MP3", "MPEG_LAYER_III"),
    ],
)
def test_a_header_gives_the_length_that_libsndfile_does(kind, subtypes):
    for subtype in subtypes.split():
        for rate, frames, channels in ((8000, 4001, 1), (16_000, 9000, 2), (48_000, 2345, 1)):
            shape = (frames, 1 if subtype == "GSM610" else channels)
            data = encode(np.full(shape, 0.1), kind, rate, subtype=subtype)
            assert header_duration(data) == soundfile.info(io.BytesIO(data)).frames / rate


def test_a_codec_whose_header_is_not_read_is_measured():
    data = encode(samples_of("x", 1.0), "CAF", subtype="ALAC_16")
    assert header_duration(data) is None
    assert measure(io.BytesIO(data)) == 1


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
@pytest.mark.parametrize("order", [(0, 1), (0, 0, 1)])
def test_ogg_files_that_were_joined_are_all_read(subtype, order):
    files = [encode(tone(RATE, seconds), "OGG", subtype=subtype) for seconds in (1, 0.5)]
    data = b"".join(files[n] for n in order)
    expected = np.concatenate([decode(files[n], RATE, 0, None) for n in order])
    assert header_duration(data) == len(expected) / RATE == len(order) - 0.5
    assert np.array_equal(decode(data, RATE, 0, None), expected)
    assert np.array_equal(decode(data, RATE, 0.75, 0.5), expected[3 * RATE // 4 :][: RATE // 2])
    with pytest.raises(ts.DamagedError, match="several Ogg files"):
        decode(data + encode(tone(2 * RATE), "OGG", 2 * RATE, subtype=subtype), RATE, 0, None)


def test_a_seam_far_into_an_ogg_file_is_found(monkeypatch):
    monkeypatch.setattr("tokenstream.formats.audio.xiph._SEAM_WITHIN_BYTES", 10_000)
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 40 * RATE)
    first, second = (encode(noise, "OGG", subtype="VORBIS") for _ in range(2))
    assert (header_duration(first), header_duration(first + second)) == (40, 80)


def test_a_chunk_or_a_tag_after_a_wav_is_not_audio():
    data = encode(samples_of("x", 0.5), "WAV")
    for after in (b"LIST\0\x10\0\0" + b"x" * 4096, b"ID3" + b"x" * 4096, bytes(4096)):
        assert len(decode(data + after, RATE, 0, None)) == RATE / 2


def test_an_absurd_header_is_refused():
    data = bytearray(encode(samples_of("x", 1.0), "WAV"))
    data[24:28] = (10**9).to_bytes(4, "little")
    with pytest.raises(ts.DamagedError, match="over the limit of 1,000,000"):
        decode(bytes(data), RATE, 0, None)
    data = bytearray(encode(samples_of("x", 1.0)))
    data[21:26] = bytes([data[21] | 0x0F]) + b"\xff" * 4
    with pytest.raises(ts.DataError, match="the audio has 1 s, not"):
        decode(bytes(data), RATE, 0, None)


def test_tags_do_not_hide_the_kind():
    tag = b"ID3\4\0\0\0\0\1\0" + bytes(128)
    assert true_extension(io.BytesIO(tag + encode(samples_of("x", 0.1)))) == "flac"
    assert true_extension(io.BytesIO(b"plain text")) is None


def test_real_speech_files(real_data):
    paths = [path for path in (real_data / "speech").iterdir() if path.suffix]
    assert {path.suffix for path in paths} == {".wav", ".flac", ".mp3", ".opus"}
    for path in paths:
        data, (expected, rate) = path.read_bytes(), soundfile.read(path, always_2d=True)
        seconds = header_duration(data)
        assert true_extension(io.BytesIO(data)) == path.suffix[1:]
        assert np.allclose(decode(data, rate, 0, seconds), expected.mean(axis=1), atol=1e-6)
        assert len(decode(data, 16_000, 0, seconds)) == pytest.approx(
            len(expected) * 16_000 / rate, abs=1
        )
