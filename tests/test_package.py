import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tokenstream as ts
from tests.support import ROOT
from tests.support.manual import blocks


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_importing_writing_and_the_help_load_no_torch(tmp_path):
    script = """
import sys, tokenstream as ts
from tokenstream.cli import app
app(["--help"], standalone_mode=False)
ts.tokenize([{"text": "hello"}], sys.argv[1], tokenizer="bytes")
ts.Source(sys.argv[1]), ts.inspect(sys.argv[1]), ts.verify(sys.argv[1])
assert "torch" not in sys.modules
"""
    assert "bench" in python("-c", script, tmp_path)


def test_every_public_name_exists_and_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text()
    for name in ts.__all__:
        assert getattr(ts, name).__doc__ and re.search(rf"\b{name}\b", reference), name


def test_the_cli_prints_one_plain_message_for_a_fault(tmp_path):
    command = [sys.executable, "-m", "tokenstream", "index", tmp_path / "no\x1b[31mwhere"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1
    assert (
        result.stderr.startswith("error: ") and r"no\x1b[31mwhere does not exist" in result.stderr
    )


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_the_readmes_example_outside_the_checkout(tmp_path, origin):
    if origin == "wheel":
        python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    python("-m", "pip", "install", *offline, "--target", site, package)
    assert (site / "tokenstream" / "py.typed").exists()
    assert {path.name.split("-")[0] for path in site.iterdir()} == {
        "bin",
        "tokenstream",
        "tokenstream_loader",
    }
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in python("-c", "import tokenstream; print(tokenstream.__file__)", **outside)
    (tmp_path / "a.txt").write_text("0123456789" * 99)
    command = site / "bin" / "tokenstream"
    python(command, "write", "a.txt", "--out", "data", "--tokenizer", "bytes", **outside)
    report = python(command, "bench", "data", "--seq-len", "125", **outside)
    assert re.search(r"tokens/s\npadding +0.90%\nfirst batch .* s\nread +991 tokens", report)

    outside["env"]["PATH"] = os.pathsep.join(
        [str(site / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
    )
    (_, commands), (_, example), *_ = blocks(ROOT / "README.md")
    subprocess.run(["bash", "-euc", commands], check=True, capture_output=True, **outside)
    assert "torch.Size([4, 64])" in python("-c", example, **outside)
