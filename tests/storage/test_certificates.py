"""Reads and writes trust the same authorities, however those are named."""

import ssl
import subprocess

import pytest

from tests.support.servers import answering
from tokenstream.errors import StorageError
from tokenstream.storage import Storage


@pytest.fixture(scope="module")
def authorities(tmp_path_factory):
    folder = tmp_path_factory.mktemp("authorities")
    for name in ("right", "other"):
        make = ["openssl", "req", "-x509", "-newkey", "ec", "-nodes", "-subj", f"/CN={name}"]
        make += ["-pkeyopt", "ec_paramgen_curve:P-256", "-addext", "subjectAltName=IP:127.0.0.1"]
        make += ["-keyout", folder / f"{name}.key", "-out", folder / name]
        subprocess.run(make, check=True, capture_output=True)
    return folder


@pytest.fixture
def trusting(authorities, serve, tmp_path, monkeypatch):
    """Applies settings, and gives the options for a server with the certificate "right"."""

    def start(settings):
        for variable in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"):
            monkeypatch.delenv(variable, raising=False)
        for setting, name in settings.items():
            if setting == "ca_bundle":
                (tmp_path / "config").write_text(f"[default]\nca_bundle = {authorities / name}\n")
                monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
            else:
                monkeypatch.setenv(setting, str(authorities / name))
        monkeypatch.setenv("TOKENSTREAM_RETRY_SECONDS", "0")
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(authorities / "right", authorities / "right.key")
        bodies = {"GET": b"data", "HEAD": b"data", "PUT": b""}
        bucket = answering(lambda request: (200, {}, bodies[request.command]), keep_alive=True)
        url = serve(bucket, tls)
        return {"endpoint_url": url, "key": "k", "secret": "s"}

    return start


@pytest.mark.parametrize(
    "settings",
    [
        {"SSL_CERT_FILE": "right"},
        {"REQUESTS_CA_BUNDLE": "right", "SSL_CERT_FILE": "absent"},
        {"REQUESTS_CA_BUNDLE": "right", "SSL_CERT_FILE": "other"},
        {"REQUESTS_CA_BUNDLE": "other", "SSL_CERT_FILE": "right"},
        {"AWS_CA_BUNDLE": "right", "ca_bundle": "other"},
        {"ca_bundle": "right", "REQUESTS_CA_BUNDLE": "other"},
    ],
    ids=str,
)
def test_an_authority_serves_reads_and_writes(trusting, settings):
    options = trusting(settings)
    storage = Storage(options)
    for url in ("r2://bucket/a", "s3://bucket/a"):
        storage.write(url, b"data")
        assert storage.read(url) == b"data"
        assert storage.stat(url).size == 4
    if "ca_bundle" not in settings:
        assert Storage().read(f"{options['endpoint_url']}/a") == b"data"


@pytest.mark.parametrize(
    "settings", [{"SSL_CERT_FILE": "other"}, {"AWS_CA_BUNDLE": "other", "SSL_CERT_FILE": "right"}]
)
def test_a_server_that_no_trusted_authority_vouches_for_is_refused(trusting, settings):
    options = trusting(settings)
    storage = Storage(options)
    for operation in (storage.read, lambda url: storage.write(url, b"data")):
        with pytest.raises(StorageError, match="not trusted"):
            operation("r2://bucket/a")
    if "AWS_CA_BUNDLE" not in settings:
        with pytest.raises(StorageError, match="not trusted"):
            Storage().read(f"{options['endpoint_url']}/a")
