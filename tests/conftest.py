import os
from pathlib import Path

import pytest

pytest_plugins = ["tests.support.fixtures", "tests.support.servers"]

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Every test gets an empty cache of its own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TOKENSTREAM_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def real_data():
    """The folder of real-world files."""
    folder = os.environ.get("TOKENSTREAM_TEST_DATA")
    if not folder:
        pytest.skip("set TOKENSTREAM_TEST_DATA to the folder of real-world test files")
    return Path(folder)
