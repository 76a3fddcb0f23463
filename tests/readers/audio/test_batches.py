"""What a batch holds, and the options that shape it."""

import numpy as np
import pytest
import tokenizers
import torch

import tokenstream as ts
from tests.support import audio_sets
from tests.support.audio_sets import RATE


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    audio_sets.nemo_set(folder)
    return folder


def only_batch(folder, **options):
    (batch,) = ts.AudioDataset(folder, shuffle=False, **options)
    return batch


def test_a_batch_holds_padded_audio_and_each_clips_fields(folder):
    batch = only_batch(folder)
    lines = audio_sets.read_lines(folder / "tarred_audio_manifest.json")
    assert (batch.audio.dtype, batch.audio.shape) == (torch.float32, (12, 16_000))
    assert batch.audio_lengths.tolist() == [round(line["duration"] * 16_000) for line in lines]
    assert not any(a[n:].any() for a, n in zip(batch.audio, batch.audio_lengths, strict=True))
    assert batch.sample_keys == [line.pop("audio_filepath") for line in lines]
    assert batch.text == [line.pop("text") for line in lines]
    assert batch.meta == lines
    assert batch.weights.tolist() == [1] * 12
    assert batch.tokens is None
    with pytest.raises(ValueError, match="tokenizer"):
        batch.as_nemo()


class NemoTokenizer:
    def text_to_ids(self, text):
        return list(text.encode())


def character_tokenizer():
    vocabulary = {chr(code): code for code in range(128)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("\1 $A", None, [("\1", 1)])
    return tokenizer


@pytest.mark.parametrize(
    "tokenizer", ["bytes", NemoTokenizer(), character_tokenizer(), lambda t: list(t.encode())]
)
def test_a_batch_unpacks_as_nemo_models_expect(folder, tokenizer):
    batch = only_batch(folder, tokenizer=tokenizer, pad_id=-1)
    audio, audio_lengths, tokens, token_lengths = batch
    assert all(a is b for a, b in zip(batch, batch.as_nemo(), strict=True))
    assert audio is batch.audio
    assert audio_lengths.dtype == tokens.dtype == token_lengths.dtype == torch.int64
    assert token_lengths.tolist() == [6] * 10 + [7] * 2
    assert tokens[0].tolist() == [*b"clip 0", -1]


def test_filler_has_no_weight_and_no_empty_axis(folder):
    filler = only_batch(folder, tokenizer="bytes", rank=1, world_size=2)
    assert (filler.weights.tolist(), filler.text, filler.token_lengths.tolist()) == ([0], [""], [0])
    assert filler.audio_lengths.tolist() == [filler.audio.numel()] == [16_000]
    assert filler.tokens.shape == (1, 1)


def test_a_batch_survives_moves_and_precision_changes(folder, monkeypatch):
    from lightning.fabric.utilities import move_data_to_device
    from lightning.pytorch.plugins import DoublePrecision, HalfPrecision
    from lightning.pytorch.utilities.data import extract_batch_size
    from torch.distributed.utils import _recursive_to
    from torch.utils.data._utils.pin_memory import pin_memory

    batch, pinned = only_batch(folder, tokenizer="bytes"), []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: pinned.append(self) or self)
    for changed, dtype in (
        (torch.utils.data.default_convert(batch), torch.float32),
        (pin_memory(batch), torch.float32),
        (_recursive_to((batch,), torch.device("cpu"), False)[0][0], torch.float32),
        (HalfPrecision("bf16-true").convert_input((batch, 0))[0], torch.bfloat16),
        (DoublePrecision().convert_input((batch, 0))[0], torch.float64),
    ):
        assert type(changed) is ts.AudioBatch
        assert (changed.audio.dtype, changed.tokens.dtype) == (dtype, torch.int64)
        assert (changed.text, changed.meta) == (batch.text, batch.meta)
    assert len(pinned) == 5
    moved = move_data_to_device(batch, torch.device("meta"))
    assert all(tensor.is_meta for tensor in (*moved, moved.weights))
    assert extract_batch_size(batch) == extract_batch_size(only_batch(folder)) == 12


def test_durations_are_filtered_and_counted(folder):
    data = ts.AudioDataset(folder, min_duration=0.3, max_duration=0.8, batch_seconds=2)
    loader = ts.DataLoader(data)
    batches = list(loader)
    seconds = sorted(meta["duration"] for batch in batches for meta in batch.meta)
    assert seconds == [0.3, 0.4, 0.5, 0.6, 0.7, 0.7, 0.8]
    stats, padded = loader.stats(), sum(batch.audio.numel() for batch in batches) / 16_000
    assert (stats["clips"], stats["clips_filtered"]) == (7, 5)
    assert stats["padding"] == pytest.approx(1 - 4.0 / padded)
    assert all(batch.audio.numel() <= 2 * 16_000 for batch in batches)


def test_a_clip_over_the_budget_is_an_error_before_the_first_batch(folder):
    with pytest.raises(ts.DataError, match=r"3 clips .* longer than .*0.85.* 1 s.*max_duration"):
        ts.AudioDataset(folder, batch_seconds=0.85)
    with pytest.raises(ts.DataError, match=r"No clip .* from 0.2 to 1 s"):
        ts.AudioDataset(folder, min_duration=5)


def test_a_transform_may_change_the_length_but_not_the_axes(folder):
    batch = only_batch(folder, sample_rate=RATE, transform=lambda samples, seed: samples[::2])
    assert np.array_equal(
        audio_sets.clips_of([batch])[0][1], audio_sets.samples_of("clip 0", 0.2)[::2]
    )
    with pytest.raises(TypeError, match=r"'clip_0.flac'.*shape \(1, 3200\)"):
        only_batch(folder, transform=lambda samples, seed: samples[None])


@pytest.mark.parametrize(
    "options",
    [
        {"batch_seconds": 0},
        {"batch_seconds": "300"},
        {"sample_rate": 16e3},
        {"max_duration": -1},
        {"on_error": "ignore"},
        {"tokenizer": 5},
        {"transform": "speed"},
        {"epoch_clips": 0},
        {"manifest": "also.json"},
    ],
    ids=str,
)
def test_wrong_arguments_are_named(folder, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        ts.AudioDataset(folder, **options)


def test_kept_audio_never_changes_and_reused_memory_leaves_nothing_in_the_padding(tmp_path):
    clips = [audio_sets.clip(f"{n}.flac", f"clip {n}", 1 + n / 400) for n in range(40)]
    audio_sets.write_tar(tmp_path / "a.tar", {line["audio_filepath"]: data for line, data in clips})
    manifest = audio_sets.write_lines(tmp_path / "manifest.json", [line for line, _ in clips])
    data = ts.AudioDataset(
        manifest=manifest, tars=tmp_path / "a.tar", batch_seconds=2.3, sample_rate=RATE * 2
    )
    kept, places = [], []
    for number, batch in enumerate(data):
        assert not any(a[n:].any() for a, n in zip(batch.audio, batch.audio_lengths, strict=True))
        places.append(batch.audio.data_ptr())
        if number % 5 == 0:
            kept.append((batch.audio[1:], batch.audio[1:].clone()))
        else:
            batch.audio.fill_(1)
    assert len(set(places)) < len(places)
    assert all(torch.equal(view, copy) for view, copy in kept)
