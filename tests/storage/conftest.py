import pytest

from tokenstream.storage import registry, retry


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_WAIT_SECONDS", 0.005)
    monkeypatch.setenv("TOKENSTREAM_RETRY_SECONDS", "120")


@pytest.fixture(autouse=True)
def no_remembered_blocks():
    for identity in [name for name in registry._backends if name.startswith("('ipfs'")]:
        del registry._backends[identity]
