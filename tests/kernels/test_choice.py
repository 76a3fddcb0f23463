import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tokenstream import kernels
from tokenstream.kernels import choice


def test_the_suite_runs_on_fresh_kernels_unless_it_is_told_not_to(pytestconfig):
    assert choice.fault() is None
    assert pytestconfig.getoption("twins") != kernels.ARE_COMPILED
    assert ("compiled" if kernels.ARE_COMPILED else "twins") in kernels.shuffle.__name__
    if "libasan" in os.environ.get("LD_PRELOAD", ""):
        assert b"__asan_init" in Path(kernels.shuffle.__file__).read_bytes()


@pytest.mark.parametrize("edited", ["shuffle.pyx", "arrays.pxd"])
def test_a_binary_older_than_its_source_does_not_run_and_only_the_parent_warns(tmp_path, edited):
    copy = tmp_path / "tokenstream" / "kernels"
    shutil.copytree(Path(kernels.__file__).parent, copy)
    (copy.parent / "__init__.py").touch()
    (copy / "compiled" / edited).touch()
    for binary in copy.glob("compiled/*.so"):
        os.utime(binary, (0, (copy / "compiled" / edited).stat().st_mtime - 2))
    for source in copy.glob("compiled/*.p[xy][dx]"):
        if source.name != edited:
            os.utime(source, (0, 0))
    (tmp_path / "use.py").write_text("""
import multiprocessing
from tokenstream import kernels
print(kernels.shuffle.__name__, flush=True)
if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process().start()
""")
    environment = os.environ | {"TOKENSTREAM_NO_KERNELS": ""}
    command = [sys.executable, tmp_path / "use.py"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["tokenstream.kernels.twins.shuffle"] * 2
    (warning,) = result.stderr.splitlines()
    assert warning.endswith(f"{edited} has changed since it was compiled. Run `make`.")


def test_a_binary_for_another_numpy_gives_way_to_the_twins(monkeypatch):
    def load(name):
        raise ValueError("numpy.dtype size changed, may indicate binary incompatibility")

    monkeypatch.setattr(choice, "import_module", load)
    assert "numpy.dtype size changed" in choice.fault()


@pytest.mark.parametrize("is_clone", [True, False])
def test_a_clone_that_hides_the_installed_package_is_told_so(tmp_path, monkeypatch, is_clone):
    def load(name):
        raise ModuleNotFoundError(name)

    for name in ["twins/batch.py", "compiled/batch.pyx" if is_clone else "compiled/batch.pyi"]:
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    monkeypatch.setattr(choice, "_FOLDER", tmp_path)
    monkeypatch.setattr(choice, "import_module", load)
    assert ("outside the clone" in choice.fault()) == is_clone
