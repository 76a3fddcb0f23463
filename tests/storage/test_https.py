import base64
import os
import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import urlsplit

import pytest

from tests.support.servers import answering
from tokenstream.errors import NotFoundError, StorageError
from tokenstream.storage import Storage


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


def test_a_redirect_to_no_address_is_the_fault_of_the_server(serve):
    for location in ("http://[", "file:///a", "http://127.0.0.1:port/"):
        url = serve(answering(lambda request, to=location: (302, {"Location": to}, b"")))
        with pytest.raises(StorageError, match="redirects to an invalid address"):
            Storage().read(f"{url}/a")


def test_a_host_for_each_file_leaves_few_sockets_open(serve, monkeypatch):
    url = serve(answering(lambda request: (200, {}, b"data"), keep_alive=True))
    port, opened, connect = urlsplit(url).port, [], socket.socket.connect
    loopback = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port))]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments: loopback)
    monkeypatch.setattr(socket.socket, "connect", lambda s, to: (opened.append(s), connect(s, to)))
    monkeypatch.setenv("no_proxy", "*")
    storage = Storage()
    for number in range(60):
        assert storage.read(f"http://file-{number}.invalid:{port}/a") == b"data"
    assert len(opened) == 60 and sum(s.fileno() >= 0 for s in opened) <= 20


def test_many_threads_keep_their_connections(serve):
    threads, ports = 64, set()
    together = threading.Barrier(threads)

    def reply(request):
        ports.add(request.client_address[1])
        together.wait(60)
        return 200, {}, b"data"

    url, storage = serve(answering(reply, keep_alive=True)), Storage()
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(2):
            assert set(pool.map(storage.read, [f"{url}/a"] * threads)) == {b"data"}
    assert len(ports) == threads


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
