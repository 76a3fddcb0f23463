"""A program written against a release keeps working: its names, arguments, flags and variables."""

import copy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

import tokenstream as ts
from tests.support import GOLDEN, interface

RELEASES = sorted((GOLDEN / "interface").glob("*.json"))
CID = "bafybeigdyrzt5sfp7udm7hu76uh7y26nf3efuylqabf3oclgtqy55fbzdi"


@pytest.fixture(scope="module")
def current():
    return json.loads(json.dumps(interface.describe()))


def test_nothing_that_was_released_has_gone_or_changed(current):
    assert RELEASES
    for release in RELEASES:
        assert list(interface.breaks(json.loads(release.read_text()), current)) == []


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (["names", "tokenstream.Mix"], None),
        (["names", "tokenstream.StateError", "bases"], []),
        (["names", "tokenstream.PackedDataset", "parameters", "pad_id"], None),
        (["names", "tokenstream.PackedDataset", "parameters", "seed"], ["KEYWORD_ONLY", "1"]),
        (["names", "tokenstream.Source", "parameters", "new"], ["KEYWORD_ONLY", "<required>"]),
        (["names", "tokenstream.Source", "parameters", "url"], ["KEYWORD_ONLY", "<required>"]),
        (["names", "tokenstream.DataLoader", "members", "seek"], None),
        (["names", "tokenstream.Source", "members", "split", "parameters", "by"], None),
        (["names", "tokenstream.verify", "members", "ok"], None),
        (["commands", "tokenstream cache clear"], None),
        (["commands", "tokenstream write", "-q"], None),
        (["commands", "tokenstream bench", "--seconds", "default"], "1"),
        (["names", "tokenstream.DataLoader", "members", "rows"], {"parameters": {}}),
        (["names", "tokenstream.DataLoader", "members", "stats"], {}),
        (["choices", "tokenstream.PackedDataset(packing)"], ["auto", "concat"]),
        (["choices", "tokenstream write --split"], None),
        (["stats", "packed"], ["tokens"]),
    ],
)
def test_each_kind_of_break_is_noticed(current, path, value):
    changed = parent = copy.deepcopy(current)
    for name in path[:-1]:
        parent = parent[name]
    if value is None:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    assert list(interface.breaks(current, changed))


def test_attributes_that_instances_set(shards):
    assert ts.Source(shards, name="web").name == "web"
    assert ts.__version__


@pytest.fixture
def shards(tmp_path):
    with ts.ShardWriter(tmp_path / "shards") as writer:
        writer.write_tokens(range(40), key="k" * 200)  # A long name needs an extended header.
    return tmp_path / "shards"


@pytest.fixture
def refuser():
    """A server that refuses every request, and keeps each one's text in `seen`."""

    class Handler(BaseHTTPRequestHandler):
        def refuse(self):
            server.seen.append(f"{self.path}\n{self.headers}")
            self.send_error(server.status)

        do_GET = do_HEAD = do_POST = refuse

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.status = [], 403
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("limit", ["MEMBER", "BLOCK", "HEADER", "INDEX"])
def test_the_size_limits(shards, monkeypatch, limit):
    monkeypatch.setenv(f"TOKENSTREAM_MAX_{limit}_SIZE", "10")
    with pytest.raises(ts.DataError, match=f"TOKENSTREAM_MAX_{limit}_SIZE"):
        list(ts.PackedDataset(shards, seq_len=8))
        (shards / "tokenstream.json").unlink()
        list(ts.SampleDataset(shards))


@pytest.mark.parametrize("name", ["TIMEOUT", "CACHE_SIZE"])
def test_the_variables_of_remote_reads(shards, bucket, monkeypatch, name):
    ts.convert(shards, f"{bucket}/set", progress=False)
    monkeypatch.setenv(f"TOKENSTREAM_{name}", "plenty")
    with pytest.raises(ValueError, match=f"TOKENSTREAM_{name}"):
        list(ts.PackedDataset(f"{bucket}/set", seq_len=8))


def test_the_retry_budget(refuser, monkeypatch):
    refuser.status = 503
    monkeypatch.setenv("TOKENSTREAM_RETRY_SECONDS", "0")
    with pytest.raises(ts.StorageError, match="TOKENSTREAM_RETRY_SECONDS"):
        ts.inspect(f"{refuser.url}/set")
    assert len(refuser.seen) == 1


@pytest.mark.parametrize("name", ["TOKENSTREAM_CACHE", "XDG_CACHE_HOME"])
def test_the_caches_folder(shards, tmp_path, monkeypatch, name):
    monkeypatch.delenv("TOKENSTREAM_CACHE")
    monkeypatch.setenv(name, str(tmp_path / "chosen"))
    ts.PackedDataset(shards, seq_len=8, packing="best_fit")
    assert any(path.is_file() for path in (tmp_path / "chosen").rglob("*"))


def test_the_rank_and_the_world_size(shards, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    first = next(iter(ts.PackedDataset(shards, seq_len=8, shuffle=False)))
    assert first["input_ids"].tolist() == [list(range(8, 16))]


@pytest.mark.parametrize("endpoint", ["R2_ENDPOINT_URL", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"])
@pytest.mark.parametrize("maker", ["R2", "AWS"])
def test_a_buckets_address_and_keys(refuser, monkeypatch, endpoint, maker):
    monkeypatch.setenv(endpoint, refuser.url)
    monkeypatch.setenv(f"{maker}_ACCESS_KEY_ID", "chosen-key")
    monkeypatch.setenv(f"{maker}_SECRET_ACCESS_KEY", "chosen-secret")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "chosen-token")
    with pytest.raises(ts.StorageError):
        ts.inspect("r2://bucket/set")
    assert "chosen-key" in refuser.seen[0]
    assert ("chosen-token" in refuser.seen[0]) == (maker == "AWS")


def test_an_aws_profile(refuser, tmp_path, monkeypatch):
    keys = "aws_access_key_id = chosen-key\naws_secret_access_key = chosen-secret"
    (tmp_path / "config").write_text(f"[profile mine]\nendpoint_url = {refuser.url}\n{keys}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "mine")
    with pytest.raises(ts.StorageError):
        ts.inspect("r2://bucket/set")
    assert "chosen-key" in refuser.seen[0]


def test_an_r2_account_and_its_jurisdiction(monkeypatch):
    monkeypatch.setenv("R2_ACCOUNT_ID", "abc")
    monkeypatch.setenv("R2_JURISDICTION", "eu")
    files = fsspec.filesystem("r2", anon=True)  # It connects on first use, and is never used.
    assert files.endpoint_url == "https://abc.eu.r2.cloudflarestorage.com"


@pytest.mark.parametrize(
    "name", ["IPFS_GATEWAY", "IPFSSPEC_GATEWAYS", "IPFS_PATH", "XDG_CONFIG_HOME"]
)
def test_an_ipfs_gateway(refuser, tmp_path, monkeypatch, name):
    (tmp_path / "ipfs").mkdir()
    (tmp_path / "ipfs" / "gateway").write_text(refuser.url)
    folders = {"IPFS_PATH": tmp_path / "ipfs", "XDG_CONFIG_HOME": tmp_path}
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(name, str(folders.get(name, refuser.url)))
    with pytest.raises(ts.StorageError):
        ts.inspect(f"ipfs://{CID}")
    assert CID in refuser.seen[0]


def test_the_lighthouse_key(shards, refuser, monkeypatch):
    monkeypatch.setenv("LIGHTHOUSE_API_KEY", "chosen-key")
    with pytest.raises(ts.StorageError):
        ts.publish(shards, lighthouse=True, api=refuser.url)
    assert "Bearer chosen-key" in refuser.seen[0]
