"""Keys that expire, or that are not there yet."""

import json
from datetime import datetime, timedelta, timezone

import pytest

from tests.support.daemons import KEY, SECRET
from tests.support.servers import answering
from tokenstream.errors import StorageError
from tokenstream.storage import Storage


def expiring_keys(seconds=300):
    """botocore renews keys on every use in their last ten minutes."""
    expiry = (datetime.now(timezone.utc) + timedelta(seconds=seconds)).isoformat()
    keys = {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "Token": "", "Expiration": expiry}
    return json.dumps({"Version": 1, **keys})


@pytest.fixture
def keyless(bucket, monkeypatch):
    """A folder that holds the file "a", with no keys left in the environment."""
    Storage().write(f"{bucket}/a", b"data")
    monkeypatch.delenv("R2_ACCESS_KEY_ID")
    monkeypatch.delenv("R2_SECRET_ACCESS_KEY")
    return bucket


@pytest.mark.parametrize("failure", ["exit 1", "echo busy", "cat expired"])
def test_a_credential_process_that_fails_once_is_run_again(keyless, tmp_path, monkeypatch, failure):
    (tmp_path / "keys").write_text(expiring_keys())
    (tmp_path / "expired").write_text(expiring_keys(-5))
    script = f"cd {tmp_path}; if rm fail; then {failure}; else cat keys; fi"
    (tmp_path / "config").write_text(f"[default]\ncredential_process = sh -c '{script}'\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    storage = Storage()
    for name in "bc":
        (tmp_path / "fail").touch()
        storage.write(f"{keyless}/{name}", b"more")
        (tmp_path / "fail").touch()
        assert storage.read(f"{keyless}/{name}") == b"more"
        assert not (tmp_path / "fail").exists()


def test_an_instance_role_that_fails_once_is_asked_again(keyless, s3_server, serve, monkeypatch):
    failures = []

    def metadata(request):
        if not request.path.endswith("/role"):
            return 200, {}, b"role"
        return (failures.pop(), {}, b"") if failures else (200, {}, expiring_keys().encode())

    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", serve(answering(metadata)) + "/")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    storage = Storage({"endpoint_url": s3_server.url})
    for _ in ("first keys", "renewed keys"):
        failures.append(500)
        assert storage.stat(f"s3://{keyless[5:]}/a").size == 4
        assert not failures


def test_keys_that_appear_later_are_found(keyless, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("TOKENSTREAM_RETRY_SECONDS", "0")
    storage = Storage()
    with pytest.raises(StorageError, match=r"no keys.*R2_ACCESS_KEY_ID"):
        storage.read(f"{keyless}/a")
    keys = f"[default]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    (tmp_path / "keys").write_text(keys)
    assert storage.read(f"{keyless}/a") == b"data"
