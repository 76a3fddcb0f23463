import uuid

import pytest

from tokenstream.storage import retry


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_WAIT_SECONDS", 0.005)
    monkeypatch.setenv("TOKENSTREAM_RETRY_SECONDS", "120")


@pytest.fixture(autouse=True)
def no_remembered_blocks(monkeypatch):
    """A change to any IPFS variable gives a new backend, which has fetched nothing yet."""
    monkeypatch.setenv("IPFS_TEST_ID", uuid.uuid4().hex)
