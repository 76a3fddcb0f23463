import math
import re

import pytest

import tokenstream as ts
from tests.support import ROOT


@pytest.fixture
def train(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from train_speech_lm import main

    def run(*arguments):
        main([*map(str, arguments), "--seq-len", "32", "--batch-size", "4"])
        output = capsys.readouterr().out
        return [float(loss) for loss in re.findall(r"step +\d+ +loss (\S+)", output)], output

    return run


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_the_speech_model_learns_and_resumes_to_the_same_losses(train, tmp_path):
    whole, output = train("--out", tmp_path / "a", "--steps", 31, "--language", "hi")
    assert whole[-1] < whole[0] - 2 and "held-out loss" in output
    options = [tmp_path / "a/shards", "--codes", 64, "--out", tmp_path / "b", "--language", "hi"]
    broken = train(*options, "--steps", 10)[0] + train(*options, "--steps", 31, "--resume")[0]
    assert broken == whole


def test_the_speech_model_takes_a_full_codebook_from_a_bucket(train, bucket, tmp_path):
    with ts.CodecShardWriter(f"{bucket}/speech", one_frame=True) as writer:
        writer.add_video("only", [[0, 65_535] * 20])
    (loss,), _ = train(f"{bucket}/speech", "--out", tmp_path, "--steps", 2)
    assert loss == pytest.approx(math.log(65_538), abs=1.5)
