"""A long recording is checked once, and from then on read in place."""

import io
import tarfile

import numpy as np
import soundfile

import tokenstream as ts
from tokenstream.audio import fetch


def test_a_large_file_gives_the_same_audio_when_it_is_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr(fetch, "_LARGE_FILE_BYTES", 1000)
    waves = np.random.default_rng(0).uniform(-1, 1, (3, 48_000)).astype("f4")
    with tarfile.open(tmp_path / "audio_0.tar", "w") as tar:
        for number, wave in enumerate(waves):
            soundfile.write(file := io.BytesIO(), wave, 16_000, "FLOAT", format="WAV")
            member = tarfile.TarInfo(f"{number}.wav")
            member.size = len(file.getvalue())
            tar.addfile(member, io.BytesIO(file.getvalue()))
    lines = [
        f'{{"audio_filepath": "{number}.wav", "offset": {second}, "duration": 1, '
        f'"text": "{number} {second}"}}\n'
        for number in range(3)
        for second in range(3)
    ]
    (tmp_path / "tarred_audio_manifest.json").write_text("".join(lines))
    found = {}
    for batch in ts.AudioDataset(tmp_path, batch_seconds=1):
        found[batch.text[0]] = batch.audio[0].numpy()
    assert len(found) == 9
    for text, audio in found.items():
        number, second = map(int, text.split())
        np.testing.assert_array_equal(audio, waves[number].reshape(3, -1)[second])
