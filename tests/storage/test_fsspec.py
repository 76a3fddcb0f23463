"""File systems that fsspec supplies: their errors, and the Hugging Face Hub's ways."""

import errno
import json
import os
import re
import subprocess
import sys
import uuid
import zipfile
from urllib.parse import urlsplit

import fsspec
import pytest
import requests
from fsspec.implementations.memory import MemoryFileSystem

from tests.support.servers import answering
from tokenstream.errors import NotFoundError, StorageError
from tokenstream.storage import Storage

# Azure's library is large, and only the names of its errors matter.
ServiceRequestError = type("ServiceRequestError", (Exception,), {})
ServiceResponseError = type("ServiceResponseError", (Exception,), {})


def wrapped(cause):
    error = RuntimeError("Failed to upload block")
    error.__cause__ = cause
    return error


@pytest.fixture
def flaky():
    """A folder that holds "sub/a", and a list of errors for the next calls on "sub" to raise."""
    errors = []

    class Flaky(MemoryFileSystem):
        protocol, cachable = "flaky", False
        find = fsspec.AbstractFileSystem.find

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("flaky:/"))

        def cat_file(self, path, **span):
            if errors:
                raise errors.pop()
            return super().cat_file(path, **span)

        def ls(self, path, **options):
            if errors and path.endswith("/sub"):
                raise errors.pop()
            return super().ls(path, **options)

    fsspec.register_implementation("flaky", Flaky, clobber=True)
    folder = f"flaky://{uuid.uuid4().hex}"
    Storage().write(f"{folder}/sub/a", b"data")
    return folder, errors


@pytest.mark.parametrize(
    "error", [KeyError("ETag"), FileNotFoundError(errno.ENOENT, "No such file", "/etc/token.json")]
)
def test_only_a_missing_object_is_not_found(flaky, error):
    folder, errors = flaky
    errors.append(error)
    with pytest.raises(StorageError, match=type(error).__name__) as caught:
        Storage().read(f"{folder}/sub/a")
    assert not isinstance(caught.value, NotFoundError)


def test_a_missing_object_is_not_found_whatever_is_raised_for_it(flaky, tmp_path):
    folder, errors = flaky
    errors.append(KeyError("absent"))
    zipfile.ZipFile(tmp_path / "a.zip", "w").close()
    for url in (f"{folder}/absent", *(f"zip://x::file://{tmp_path}/{n}.zip" for n in "ab")):
        with pytest.raises(NotFoundError):
            Storage().read(url)


@pytest.mark.parametrize(
    "error",
    [
        requests.ConnectionError(),
        requests.ReadTimeout(),
        requests.exceptions.ChunkedEncodingError(),
        ServiceRequestError(),
        wrapped(ServiceResponseError()),
    ],
    ids=repr,
)
def test_a_broken_connection_is_retried_and_shortens_no_listing(flaky, error):
    folder, errors = flaky
    errors.append(error)
    assert Storage().read(f"{folder}/sub/a") == b"data"
    errors.append(error)
    assert [file.url for file in Storage().list(folder)] == [f"{folder}/sub/a"]


def test_an_untrusted_certificate_is_not_retried(flaky):
    folder, errors = flaky
    errors.append(requests.exceptions.SSLError("[SSL: CERTIFICATE_VERIFY_FAILED]"))
    with pytest.raises(StorageError, match="CERTIFICATE_VERIFY_FAILED"):
        Storage().read(f"{folder}/sub/a")


HUB_USER = """
from tokenstream import NotFoundError, inspect
from tokenstream.storage import Storage

storage = Storage()
print(storage.read_range("hf://datasets/me/open/a", 10, 14))
print(storage.stat("hf://datasets/me/open/absent"))
calls = [(call, "closed/a") for call in (storage.read, storage.stat, storage.list, inspect)]
for call, path in [(storage.read, "open/absent"), (inspect, "open/absent.tar"), *calls]:
    try:
        print(call(f"hf://datasets/me/{path}"))
    except NotFoundError as error:
        print("not found:", error)
"""


def test_the_hub_is_asked_for_exact_ranges_and_its_hint_is_kept(serve, noise, tmp_path):
    data, ranges = noise(1_000_000), []

    def hub(request):
        path = urlsplit(request.path).path
        if "me/open" not in path:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if "/paths-info/" in path:
            return 200, {}, b"[]"
        if "absent" in path:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if "/resolve/" in path:
            ranges.append(request.headers["Range"])
            first, last = map(int, ranges[-1].removeprefix("bytes=").split("-"))
            return 206, {}, data[first : last + 1]
        tree = [{"type": "file", "path": "a", "size": len(data), "oid": "0" * 40}]
        return 200, {}, json.dumps(tree if "/tree/" in path else {"id": "me/open"}).encode()

    # The library reads HF_ENDPOINT when it is imported, so this takes a new process.
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
    variables |= {"HF_ENDPOINT": serve(answering(hub)), "HF_HOME": str(tmp_path)}
    variables.pop("TRANSFORMERS_OFFLINE", None)
    output = subprocess.check_output([sys.executable, "-c", HUB_USER], env=variables, text=True)
    read, absent, no_file, no_shard, *refusals = output.splitlines()
    assert (read, absent, ranges) == (str(data[10:14]), "None", ["bytes=10-13"])
    assert no_file.startswith("not found:") and no_shard.startswith("not found:")
    assert len(refusals) == 4
    assert all(re.match("not found: .*private.*authenticated", line) for line in refusals)
