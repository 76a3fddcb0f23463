import random
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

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


@pytest.fixture(scope="session")
def noise():
    """`noise(n)` is n repeatable random bytes."""
    return lambda size, seed=0: random.Random(seed).randbytes(size)


class _QuietServer(ThreadingHTTPServer):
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
