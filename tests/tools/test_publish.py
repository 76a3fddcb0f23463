import email
import json
import os
import shutil
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import pytest

import tokenstream as ts
from tests.support.daemons import Kubo
from tokenstream.storage import Storage, urls

FILES = {"tokenstream.json": 20, "shard 0+é.tar": 600_000, "_index/a.idx": 5, "_index.txt": 0}
# Published URLs are kept for years, so the same files must always get this one.
GOLDEN = "ipfs://bafybeigkhey6tqn4fp6oustus3kzfy77owiuynkamgxoaurrk5zhd4i67a"


@pytest.fixture
def folder(tmp_path, noise):
    for name, size in FILES.items():
        Storage().write(f"{tmp_path}/set/{name}", noise(size))
    return tmp_path / "set"


@pytest.fixture
def lighthouse(serve, monkeypatch):
    """A stand-in that follows Lighthouse's JavaScript SDK."""

    class Lighthouse(BaseHTTPRequestHandler):
        answer = json.dumps({"Name": "dataset", "Hash": GOLDEN[7:], "Size": "1"})
        busy = 1

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            head = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
            Lighthouse.parts = email.message_from_bytes(head + body).get_payload()
            Lighthouse.target = self.path
            allowed = self.headers["Authorization"] == "Bearer right-key-0123456"
            self.send_response(503 if self.busy else 200 if allowed else 401)
            Lighthouse.busy = 0
            self.end_headers()
            self.wfile.write((self.answer if allowed else self.headers["Authorization"]).encode())

    monkeypatch.setenv("LIGHTHOUSE_API_KEY", "right-key-0123456")
    Lighthouse.url = serve(Lighthouse)
    return Lighthouse


def test_the_command_pins_and_prints_the_url_last(ipfs, folder):
    command = [sys.executable, "-m", "tokenstream", "publish", folder]
    url = subprocess.check_output(command, text=True).splitlines()[-1]
    assert url == GOLDEN == f"ipfs://{ipfs.run('add', '-rQn', '--cid-version=1', folder)}"
    assert ipfs.run("pin", "ls", "--type=recursive", url[7:]).endswith("recursive")


def test_the_cid_depends_on_the_data_alone(folder, bucket, ipfs, tmp_path, noise):
    moved = shutil.copytree(folder, tmp_path / "another name")
    os.utime(moved / "tokenstream.json", (0, 0))
    (moved / ".shard.0123abcd.partial").write_text("half")
    (moved / ".DS_Store").write_text("clutter")
    (moved / "tokenstream.unfinished").write_text("left by a writer killed at the very end")
    settings = {"UnixFSChunker": "size-1024", "HashFunction": "sha2-512"}
    settings |= {"CidVersion": 1, "UnixFSRawLeaves": False, "UnixFSFileMaxLinks": 2}
    settings |= {"UnixFSDirectoryMaxLinks": 2, "UnixFSDAGLayout": "trickle"}
    with Kubo(tmp_path / "node", settings={"Import": settings}) as other:
        assert ts.publish(moved, api=other.api) == GOLDEN
    for name, size in FILES.items():
        Storage().write(f"{bucket}/{name}", noise(size))
    assert ts.publish(bucket) == GOLDEN


def test_a_folder_large_enough_to_be_sharded_is_published_whole(ipfs, tmp_path):
    names = [f"{number:04d}{'x' * 220}.tar" for number in range(1100)]
    for name in names:
        (tmp_path / name).write_bytes(b"same")
    url, storage = ts.publish(tmp_path), Storage()
    assert [urls.name(file.url) for file in storage.list(url)] == names
    assert storage.counters.totals()["requests"] > 100
    assert storage.read(f"{url}/{names[777]}") == b"same"


def test_what_is_no_finished_data_set_is_refused(folder):
    with pytest.raises(ValueError, match="is a file"):
        ts.publish(folder / "tokenstream.json")
    with pytest.raises(ts.NotFoundError, match="nothing to publish"):
        ts.publish(folder / "absent")
    (folder / "tokenstream.json").rename(folder / "tokenstream.unfinished")
    for source in (folder, folder.parent):
        with pytest.raises(ts.DataError, match="set is unfinished"):
            ts.publish(source)


def test_a_missing_node_or_key_or_a_wrong_port_is_explained(folder, kubo):
    with pytest.raises(ts.StorageError, match=r"ipfs daemon.*--api"):
        ts.publish(folder)
    with pytest.raises(ts.StorageError, match="LIGHTHOUSE_API_KEY"):
        ts.publish(folder, lighthouse=True, api=kubo.api)
    with pytest.raises(ts.StorageError, match="not its gateway"):
        ts.publish(folder, api=kubo.url)


def test_lighthouse_gets_every_file_and_the_key(folder, lighthouse, noise):
    assert ts.publish(folder, lighthouse=True, api=lighthouse.url) == GOLDEN
    assert lighthouse.target == "/api/v0/add?wrap-with-directory=false&cid-version=1"
    sent = {part.get_filename(): part.get_payload(decode=True) for part in lighthouse.parts}
    assert sent.pop("dataset/shard%200%2B%C3%A9.tar") == noise(600_000)
    assert sent == {f"dataset/{n}": noise(size) for n, size in FILES.items() if size < 100}


def test_a_refused_key_is_not_repeated_in_the_error(folder, lighthouse, monkeypatch):
    monkeypatch.setenv("LIGHTHOUSE_API_KEY", "wrong-key-0123456")
    with pytest.raises(ts.StorageError, match=r"401.*LIGHTHOUSE_API_KEY") as caught:
        ts.publish(folder, lighthouse=True, api=lighthouse.url)
    assert "wrong-key" not in str(caught.value)


def test_an_answer_that_stops_before_the_root_is_a_failure(folder, lighthouse):
    lighthouse.answer = json.dumps({"Name": "dataset/_index", "Hash": GOLDEN[7:]}) + "\n"
    with pytest.raises(ts.StorageError, match="names no CID"):
        ts.publish(folder, lighthouse=True, api=lighthouse.url)
