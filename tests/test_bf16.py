import json
import os
import sys
import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download

import tokenstream as ts
from tests.support.bf16 import PROFILE, fit, weights
from tokenstream import bf16, cli
from tokenstream.formats.bf16.container import CHUNK_SIZE, compress_bytes

both_modes = pytest.mark.parametrize("pretrained", [None, "profile.json"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "profile.json").write_bytes(PROFILE.to_json())
    (tmp_path / "corpus").mkdir()
    return tmp_path


def tensor(data):
    return torch.frombuffer(bytearray(data), dtype=torch.bfloat16)


def command(monkeypatch, line):
    monkeypatch.setattr(sys, "argv", ["tokenstream", "bf16", *line.split()])
    monkeypatch.setattr(cli.logging.getLogger("tokenstream"), "handlers", [])
    with pytest.raises(SystemExit) as stopped:
        cli.main()
    return stopped.value.code


@both_modes
@pytest.mark.parametrize("size", [0, 1, 2001, 2 * CHUNK_SIZE + 1])
def test_a_file_round_trips_and_the_sizes_are_true(folder, pretrained, size):
    data = weights(size // 2 + 1)[:size]
    (folder / "in").write_bytes(data)
    sizes = bf16.compress("in", "packed", pretrained=pretrained, threads=3)
    assert (folder / "packed").read_bytes() == compress_bytes(data, pretrained and PROFILE)
    profile_bytes = os.path.getsize(pretrained) if pretrained else 0
    assert sizes == bf16.Sizes(size, os.path.getsize("packed"), profile_bytes)
    assert bf16.decompress(folder / "packed", folder / "out", pretrained=pretrained) == sizes
    assert (folder / "out").read_bytes() == data


def test_everything_works_on_a_bucket(bucket):
    storage, data = bf16.Storage(), weights(CHUNK_SIZE // 2 + 5000) + b"!"
    storage.write(f"{bucket}/corpus/a.bf16", data)
    bf16.train(f"{bucket}/corpus", f"{bucket}/p.json")
    for name, profile in (("fast", None), ("small", f"{bucket}/p.json")):
        bf16.compress(f"{bucket}/corpus/a.bf16", f"{bucket}/{name}", pretrained=profile)
        bf16.decompress(f"{bucket}/{name}", f"{bucket}/{name}.out", pretrained=profile)
        assert storage.read(f"{bucket}/{name}.out") == data
    storage.write(f"{bucket}/cut", storage.read(f"{bucket}/fast")[:-5])
    with pytest.raises(ts.DamagedError, match=f"{bucket}/cut"):
        bf16.decompress(f"{bucket}/cut", f"{bucket}/cut.out")
    assert storage.stat(f"{bucket}/cut.out") is None


def test_memory_does_not_grow_with_the_file(folder):
    (folder / "in").write_bytes(weights(CHUNK_SIZE // 2) * 24)
    tracemalloc.start()
    try:
        bf16.compress("in", "packed", threads=1)
        bf16.decompress("packed", "out", threads=1)
        bf16.train("in", "new.json", cap_bytes="1GB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 * CHUNK_SIZE


@pytest.mark.parametrize(
    ("pretrained", "damage", "message"),
    [
        (None, bytes, "no profile was given"),
        ("other.json", bytes, "the profile given is"),
        ("absent.json", bytes, "profile .*absent.json does not exist"),
        ("packed", bytes, "packed is not a bf16 profile"),
        ("profile.json", lambda data: data[:-1], "packed is damaged: it is cut short"),
        ("profile.json", lambda data: data + b"\0", "after its last chunk"),
        ("profile.json", lambda data: data[:-9] + bytes(9), "4,194,304 fails its checksum"),
        ("profile.json", lambda data: weights(50), "packed is not a bf16 container"),
    ],
)
def test_a_failed_decompression_leaves_no_file(folder, pretrained, damage, message):
    (folder / "other.json").write_bytes(fit(weights(100, scale=9)).to_json())
    container = compress_bytes(weights(CHUNK_SIZE // 2 + 500), PROFILE)
    (folder / "packed").write_bytes(damage(container))
    before = sorted(os.listdir())
    with pytest.raises(ts.TokenstreamError, match=message):
        bf16.decompress("packed", "out", pretrained=pretrained)
    assert sorted(os.listdir()) == before


def test_an_output_is_replaced_only_when_asked_and_only_by_a_whole_file(folder):
    (folder / "in").write_bytes(weights(100))
    (folder / "out").write_bytes(b"precious")
    for verb in (bf16.train, bf16.compress, bf16.decompress):
        with pytest.raises(ts.ExistsError, match="--overwrite"):
            verb("in", "out")
    (folder / "cut").write_bytes(compress_bytes(weights(100))[:-1])
    with pytest.raises(ts.DamagedError):
        bf16.decompress("cut", "out", overwrite=True)
    assert (folder / "out").read_bytes() == b"precious"
    bf16.compress("in", "out", overwrite=True)
    assert (folder / "out").read_bytes() == compress_bytes(weights(100))


@pytest.mark.parametrize("error", [-2, 2])
def test_an_input_that_is_not_its_reported_size_is_refused(folder, monkeypatch, error):
    (folder / "in").write_bytes(weights(100))
    stat = bf16.Storage.stat
    monkeypatch.setattr(
        bf16.Storage, "stat", lambda *args: (i := stat(*args)) and i._replace(size=i.size + error)
    )
    with pytest.raises(ts.DamagedError, match="finished file"):
        bf16.compress("in", "out")
    assert not (folder / "out").exists()


def test_training_counts_the_bf16_values_and_nothing_else(folder, caplog):
    corpus = folder / "corpus"
    first, second, third = weights(3001, 1), weights(2000, 2, scale=4), weights(500, 3)
    tensors = {"a": tensor(first), "wide": torch.rand(999), "odd": torch.ones(3, dtype=torch.int8)}
    safetensors.torch.save_file(tensors, corpus / "model.safetensors", {"format": "pt"})
    (corpus / "deep").mkdir()
    (corpus / "deep" / "features.bin").write_bytes(second + b"!")
    safetensors.torch.save_file({"b": tensor(third)}, corpus / "no-suffix")
    (corpus / "empty").touch()
    (corpus / "config.json").write_text("{}" * 500)
    (corpus / ".DS_Store").write_bytes(bytes(500))
    torch.save(tensors, corpus / "training_args.bin")

    done = bf16.train(corpus, "new.json")
    expected = fit(first + second + third)
    assert (folder / "new.json").read_bytes() == expected.to_json()
    assert done == bf16.Training(3, 11_002, len(expected.to_json()), expected.digest)
    assert "config.json, training_args.bin" in caplog.text
    listed = ["corpus/*.safetensors", corpus / "deep", "corpus/no-suffix"]
    assert bf16.train(listed, "new.json", overwrite=True) == done


def test_the_cap_is_spread_over_the_corpus(folder):
    for number in range(20):
        head = 100 if number < 10 else 200
        (folder / "corpus" / f"{number:02d}").write_bytes(np.full(500, head << 6, "<u2").tobytes())
    assert bf16.train("corpus", "new.json", cap_bytes=4001).corpus_bytes == 4000
    profile = json.loads((folder / "new.json").read_text())
    assert profile["common"][:2] == [100, 200]
    assert abs(profile["rank_cdf"][1] - 2048) < 32


def test_a_corpus_without_bf16_is_refused(folder):
    with pytest.raises(ts.NotFoundError, match="corpus"):
        bf16.train("corpus", "new.json")
    safetensors.torch.save_file({"a": torch.rand(9)}, folder / "corpus" / "fp32.safetensors")
    with pytest.raises(ts.DataError, match="no bf16 values"):
        bf16.train("corpus", "new.json")
    assert not (folder / "new.json").exists()


def test_damaged_safetensors_give_an_error_that_names_them(folder):
    whole = safetensors.torch.save({"a": tensor(weights(8)), "b": torch.ones(2)})
    path, rng = folder / "m.safetensors", np.random.default_rng(0)
    for at in range(len(whole)):
        path.write_bytes(whole[:at])
        with pytest.raises(ts.DamagedError, match=r"m\.safetensors"):
            bf16.train(path, "new.json", overwrite=True)
        path.write_bytes(whole[:at] + bytes([rng.choice(list(b'\0\xff9-"[{ '))]) + whole[at + 1 :])
        try:  # The format has no checksum, so some changes pass.
            assert bf16.train(path, "new.json", overwrite=True).corpus_bytes <= 24
        except ts.DataError as error:
            assert "m.safetensors" in str(error)


def test_the_three_commands(folder, monkeypatch, capsys):
    (folder / "corpus" / "a").write_bytes(weights(50_000))
    assert not command(monkeypatch, "train --corpus corpus --output p.json --cap-bytes 60kB")
    assert "60,000 bytes from 1 file." in capsys.readouterr().out
    assert not command(monkeypatch, "compress --input corpus/a --output z --pretrained p.json")
    printed = capsys.readouterr().out
    assert f"100,000 bytes to {os.path.getsize('z'):,}" in printed
    assert f"profile of {os.path.getsize('p.json'):,} bytes" in printed
    assert "no profile was given" in command(monkeypatch, "decompress --input z --output back")
    assert not command(monkeypatch, "decompress --input z --output back --pretrained p.json")
    assert (folder / "back").read_bytes() == weights(50_000)


def test_held_out_layers_of_a_real_model_meet_the_size_targets(folder):
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    model = safetensors.torch.load_file(path)

    def layers(*numbers):
        prefixes = tuple(f"model.layers.{number}." for number in numbers)
        return {name: value for name, value in model.items() if name.startswith(prefixes)}

    safetensors.torch.save_file(layers(0, 6, 12, 18, 24), "corpus/train.safetensors")
    held_out = torch.cat([value.ravel() for value in layers(3, 9, 15, 21, 27).values()])
    held_out.view(torch.int16).numpy().tofile("test.bf16")
    bf16.train("corpus", "model.json")
    assert bf16.compress("test.bf16", "fast").ratio <= 0.685
    assert bf16.compress("test.bf16", "small", pretrained="model.json").ratio <= 0.662
    bf16.decompress("small", "back", pretrained="model.json")
    assert (folder / "back").read_bytes() == (folder / "test.bf16").read_bytes()


def test_a_corpus_folder_may_have_a_name_that_looks_like_a_glob(folder):
    (folder / "set [v2]").mkdir()
    (folder / "set [v2]/a.bf16").write_bytes(weights(1000))
    bf16.train("set [v2]", "new.json")
    assert (folder / "new.json").read_bytes() == fit(weights(1000)).to_json()
