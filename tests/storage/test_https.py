import base64
import ssl
import subprocess
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler

import pytest

from tokenstream.errors import NotFoundError, StorageError
from tokenstream.storage import Storage


def answering(reply):
    """A handler from a function that takes the request and gives (status, headers, body)."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = reply(self)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    return Handler


def test_a_server_that_ignores_range_gives_the_right_bytes_and_a_warning(website, noise, caplog):
    folder, url = website
    (folder / "a.tar").write_bytes(data := noise(900_000))
    for start in (300_000, 600_000):
        assert Storage().read_range(f"{url}/a.tar", start, start + 9) == data[start : start + 9]
    assert caplog.text.count("ignores Range") == 1


def test_a_wrong_range_is_never_passed_on(serve, monkeypatch):
    monkeypatch.setenv("TOKENSTREAM_RETRY_SECONDS", "0")
    url = serve(answering(lambda request: (206, {"Content-Range": "bytes 5-9/10"}, b"56789")))
    assert Storage().read_range(f"{url}/a", 6, 8) == b"67"
    with pytest.raises(StorageError, match="another range"):
        Storage().read_range(f"{url}/a", 0, 5)


def test_a_server_that_shortens_ranges_is_asked_for_the_rest(serve):
    def two_bytes(request):
        start = int(request.headers["Range"][6:].split("-")[0])
        span = {"Content-Range": f"bytes {start}-{start + 1}/10"}
        return 206, span, b"0123456789"[start : start + 2]

    assert Storage().read_range(f"{serve(answering(two_bytes))}/a", 1, 8) == b"1234567"


def test_a_body_of_unknown_length_is_read_to_its_end(serve):
    url = serve(answering(lambda request: (200, {"Content-Length": None}, b"0123456789")))
    assert Storage().stat(f"{url}/a").size == 10
    assert b"".join(Storage().stream(f"{url}/a", 4)) == b"456789"


def test_a_page_in_place_of_a_missing_file_is_not_found(serve):
    def site(request):
        body = b"{}" if request.path == "/a.json" else b"\n<!DOCTYPE html><title>Welcome</title>"
        return 200, {"Content-Type": "text/html"}, body

    url = serve(answering(site))
    assert Storage().read(f"{url}/a.json") == b"{}"
    assert Storage().stat(f"{url}/tokenstream.unfinished") is None
    with pytest.raises(NotFoundError, match="web page"):
        Storage().read(f"{url}/tokenstream.json")


def test_logins_are_sent_to_their_own_host_only(serve):
    seen = []

    def record(request, reply):
        seen.append((request.path, request.headers["Authorization"]))
        return reply

    cdn = serve(answering(partial(record, reply=(200, {}, b"data"))))
    url = serve(answering(partial(record, reply=(302, {"Location": f"{cdn}/b?s=2"}, b""))))
    assert Storage({"headers": {"Authorization": "Bearer t"}}).read(f"{url}/a?s=%2B") == b"data"
    assert Storage().read(url.replace("://", "://me:p%40@") + "/a") == b"data"
    basic = f"Basic {base64.b64encode(b'me:p@').decode()}"
    assert seen == [("/a?s=%2B", "Bearer t"), ("/b?s=2", None), ("/a", basic), ("/b?s=2", None)]


def test_certificates_are_checked(serve, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext".split()  # noqa: SIM905
    make += ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(make, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    (tmp_path / "a").write_bytes(b"data")
    url = serve(partial(SimpleHTTPRequestHandler, directory=tmp_path), tls)
    with pytest.raises(StorageError, match="not trusted"):
        Storage().read(f"{url}/a")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
    (tmp_path / "bucket").symlink_to(tmp_path)
    keys = {"endpoint_url": url, "key": "k", "secret": "s"}
    assert Storage(keys).read("r2://bucket/a") == Storage(keys).read("s3://bucket/a") == b"data"
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert Storage().read(f"{url}/a") == b"data"
