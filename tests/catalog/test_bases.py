"""Manifests whose shards are somewhere else."""

from functools import partial
from http.server import SimpleHTTPRequestHandler

import pytest

import tokenstream as ts
from tests.support.layouts import add_shard, packed, rewrite_manifest, sampled

LOGIN = {"storage_options": {"headers": {"Authorization": "Bearer for-one-host-only"}}}


@pytest.fixture
def host(tmp_path, serve):
    """Starts a server of `tmp_path`, and gives its URL and the logins that it is sent."""

    def start():
        logins = set()

        class Handler(SimpleHTTPRequestHandler):
            def log_message(self, *arguments):
                logins.add(self.headers.get("Authorization"))

        return serve(partial(Handler, directory=tmp_path)), logins

    return start


@pytest.fixture
def documents(tmp_path):
    documents = add_shard(tmp_path / "data", "a")
    ts.index(tmp_path / "data", out=tmp_path / "index")
    return documents


def set_base(tmp_path, base):
    rewrite_manifest(tmp_path / "index", lambda manifest: manifest.info.update(base=base))


def test_a_login_goes_only_to_the_host_that_was_named(tmp_path, host, documents):
    (named, named_logins), (other, other_logins) = host(), host()
    set_base(tmp_path, f"{other}/data")
    url = f"{named}/index"
    assert ts.verify(url, workers=2, **LOGIN).ok and ts.inspect(url, **LOGIN).samples == 6
    assert packed(url, **LOGIN) == sampled(url, **LOGIN) == documents
    assert named_logins == {"Bearer for-one-host-only"} and other_logins == {None}


@pytest.mark.parametrize("index", ["local", "on the same host", "trusted"])
def test_an_index_elsewhere_still_opens_private_shards(
    tmp_path, host, documents, monkeypatch, index
):
    url, logins = host()
    set_base(tmp_path, f"{url}/data")
    folder = {"local": tmp_path, "on the same host": url, "trusted": host()[0]}[index]
    if index == "trusted":
        monkeypatch.setenv("TOKENSTREAM_TRUSTED_BASES", f"{url}/data")
    assert sampled(f"{folder}/index", **LOGIN) == documents
    assert logins == {"Bearer for-one-host-only"}


@pytest.mark.parametrize("form", ["{}", "file://{}", "simplecache::file://{}", "s3://b::file://{}"])
def test_a_remote_manifest_does_not_lead_to_local_files(tmp_path, host, documents, form):
    set_base(tmp_path, form.format(tmp_path / "data"))
    url = host()[0]
    for read in (packed, sampled, ts.verify, ts.inspect):
        with pytest.raises(ts.DataError, match="a remote manifest may not lead"):
            read(f"{url}/index")


def test_a_remote_index_of_local_shards_says_how_to_read_it(tmp_path, bucket, monkeypatch, caplog):
    documents = add_shard(tmp_path, "a")
    ts.index(tmp_path, out=f"{bucket}/index")
    assert f"TOKENSTREAM_TRUSTED_BASES={tmp_path}" in caplog.text
    monkeypatch.setenv("TOKENSTREAM_TRUSTED_BASES", str(tmp_path))
    assert packed(f"{bucket}/index") == documents
