import base64
import os
import pickle
import socket
import ssl
import subprocess
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler
from urllib.parse import urlsplit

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


def test_options_can_be_withheld_from_one_server(serve):
    echo = answering(lambda request: (200, {}, str(request.headers["Authorization"]).encode()))
    named, stranger = serve(echo), serve(echo)
    storage = Storage({"https": {"headers": {"Authorization": "t"}}})
    storage.withhold_options(f"{stranger}/set")
    for copy in (storage, pickle.loads(pickle.dumps(storage))):
        assert [copy.read(f"{url}/a") for url in (named, stranger)] == [b"t", b"None"]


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
    (tmp_path / "bucket").symlink_to(tmp_path)
    keys = {"endpoint_url": url, "key": "k", "secret": "s"}
    for variable in ("REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE"):
        with monkeypatch.context() as patch:
            patch.setenv(variable, str(certificate))
            for file in ("r2://bucket/a", "s3://bucket/a"):
                assert Storage(keys).read(file) == b"data"
                assert Storage(keys).stat(file).size == 4
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert Storage().read(f"{url}/a") == b"data"


def test_the_proxy_variables_are_honoured(serve, monkeypatch):
    seen = []

    class Recorder(answering(lambda request: (200, {}, b"data"))):
        def do_GET(self):
            seen.append((self.server.server_port, self.path, self.headers["Proxy-Authorization"]))
            super().do_GET()

        def do_CONNECT(self):
            seen.append((self.server.server_port, self.path, self.headers["Proxy-Authorization"]))
            self.send_error(403)

    http_proxy, https_proxy, site = (urlsplit(serve(Recorder)).port for _ in range(3))

    def loopback_only(host, port, *args, **kwargs):
        """No name is looked up, and nothing but these three servers can be reached."""
        assert port in (http_proxy, https_proxy, site), f"a connection to {host}:{port}"
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port))]

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HTTP_PROXY", f"me:p%40@127.0.0.1:{http_proxy}")
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{https_proxy}")
    monkeypatch.setenv("NO_PROXY", "other.invalid,.inside.invalid")
    monkeypatch.setenv("TOKENSTREAM_RETRY_SECONDS", "0")

    assert Storage().read(f"http://outside.invalid:{site}/a") == b"data"
    with pytest.raises(StorageError, match=r"outside\.invalid"):
        Storage().read(f"https://outside.invalid:{site}/b")
    assert Storage().read(f"http://files.inside.invalid:{site}/exempt") == b"data"
    assert Storage().read(f"http://127.0.0.1:{site}/loopback") == b"data"
    login = f"Basic {base64.b64encode(b'me:p@').decode()}"
    assert seen == [
        (http_proxy, f"http://outside.invalid:{site}/a", login),
        (https_proxy, f"outside.invalid:{site}", None),
        (site, "/exempt", None),
        (site, "/loopback", None),
    ]
