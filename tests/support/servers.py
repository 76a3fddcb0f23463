"""Fixtures for real servers on loopback.

bucket       "r2://NAME", a new bucket, with R2_* variables set (MinIO, or moto without it)
s3_proxy     a FaultProxy in front of that server, which R2_ENDPOINT_URL then names
ipfs         a Kubo node, with IPFS_PATH set so that its gateway and API are found
ipfs_proxy   a FaultProxy in front of its gateway, which IPFS_GATEWAY then names
proxy_to     makes a FaultProxy in front of any loopback URL
serve        starts a web server with a handler class; `website` serves a folder
"""

import os
import random
import threading
import uuid
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.daemons import INSTALL, Kubo, S3Server, find_program
from tests.support.proxy import FaultProxy


def need_program(name):
    if not find_program(name):
        reason = f"{name} is not installed. Run: {INSTALL}"
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)


@pytest.fixture(scope="session", autouse=True)
def no_real_accounts(tmp_path_factory):
    """A developer's own keys, node and cache settings never reach a test."""
    nowhere = tmp_path_factory.mktemp("no-settings")
    ours = (
        "TOKENSTREAM_CACHE_SIZE",
        "TOKENSTREAM_SHARED_CACHE",
        "TOKENSTREAM_TIMEOUT",
        "TOKENSTREAM_RETRY",
    )
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("R2_", "AWS_", "IPFS", "LIGHTHOUSE_", *ours)):
                patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "IPFS_PATH"):
            patch.setenv(name, str(nowhere / name))
        yield


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if os.environ.get("CI"):
        need_program("minio")
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    name = f"test-{uuid.uuid4().hex[:12]}"
    s3_server.client.create_bucket(Bucket=name)
    for variable, value in s3_server.variables().items():
        monkeypatch.setenv(variable, value)
    return f"r2://{name}"


@pytest.fixture(scope="session")
def kubo(tmp_path_factory):
    need_program("ipfs")
    with Kubo(tmp_path_factory.mktemp("kubo")) as node:
        yield node


@pytest.fixture
def ipfs(kubo, monkeypatch):
    monkeypatch.setenv("IPFS_PATH", str(kubo.repository))
    return kubo


@pytest.fixture
def proxy_to():
    proxies = []

    def start(upstream, **options):
        proxies.append(FaultProxy(upstream, **options))
        return proxies[-1]

    yield start
    for proxy in proxies:
        proxy.close()


@pytest.fixture
def s3_proxy(s3_server, bucket, proxy_to, monkeypatch):
    proxy = proxy_to(s3_server.url)
    monkeypatch.setenv("R2_ENDPOINT_URL", proxy.url)
    return proxy


@pytest.fixture
def ipfs_proxy(ipfs, proxy_to, monkeypatch):
    proxy = proxy_to(ipfs.url)
    monkeypatch.setenv("IPFS_GATEWAY", proxy.url)
    return proxy


@pytest.fixture(scope="session")
def noise():
    """`noise(n)` is n repeatable random bytes."""
    return lambda size, seed=0: random.Random(seed).randbytes(size)


def answering(reply, *, keep_alive=False):
    """A handler from a function that takes the request and gives (status, headers, body)."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1" if keep_alive else "HTTP/1.0"

        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = reply(self)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_PUT = do_POST = do_GET

    return Handler


class _QuietServer(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, address):
        pass


@pytest.fixture
def serve():
    """Starts a loopback server with a handler class, and gives its URL."""
    servers = []

    def start(handler, tls=None):
        servers.append(server := _QuietServer(("127.0.0.1", 0), handler))
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def website(tmp_path, serve):
    """A folder, and its URL on Python's own web server, which ignores Range."""
    folder = tmp_path / "site"
    folder.mkdir()
    return folder, serve(partial(SimpleHTTPRequestHandler, directory=folder))
