"""Puts a finished data set on IPFS, through a Kubo node or Lighthouse."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from typing import Any
from urllib.parse import quote, urlencode

from tokenstream.errors import DamagedError, DataError, NotFoundError, StorageError, printable
from tokenstream.formats.index.manifest import MANIFEST_NAME, MARKER_NAME
from tokenstream.runtime.progress import progress_bar
from tokenstream.storage import urls
from tokenstream.storage.backend import FileInfo
from tokenstream.storage.http.client import HTTPClient, Response
from tokenstream.storage.ipfs.cid import CID
from tokenstream.storage.ipfs.discovery import find_node, web_address
from tokenstream.storage.retry import Retrier
from tokenstream.storage.storage import Storage

_LIGHTHOUSE = "https://upload.lighthouse.storage"
_LIGHTHOUSE_QUERY = {"wrap-with-directory": "false", "cid-version": "1"}
# All that shapes a CID is spelled out, so that a node's own settings do not change it.
_KUBO_QUERY = {
    "cid-version": "1",
    "hash": "sha2-256",
    "chunker": "size-262144",
    "raw-leaves": "true",
    "trickle": "false",
    "inline": "false",
    "max-file-links": "174",
    "max-directory-links": "0",
    "max-hamt-fanout": "256",
    "wrap-with-directory": "false",
    "pin": "true",
    "progress": "false",
    "silent": "true",  # A line for each file would fill the socket while we are still sending.
}
_ROOT = "dataset"  # The folder's own name is no part of its CID.
_ANSWER_SECONDS = 3600  # A node answers only when it has pinned everything.


def publish(
    source: "str | os.PathLike[str]",
    *,
    api: str | None = None,
    lighthouse: bool = False,
    progress: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> str:
    """Add a folder to IPFS, pin it, and return its `ipfs://CID`. Equal data gets an equal CID.

    `api` is the address of a Kubo node's RPC API, by default the local node's. `lighthouse`
    uploads to Lighthouse instead, with the key in LIGHTHOUSE_API_KEY. Hidden files are left out.
    """
    storage, folder = Storage(storage_options), urls.normalize(source)
    files = _files_to_publish(storage, folder)
    headers = {"Authorization": f"Bearer {_lighthouse_key()}"} if lighthouse else {}
    if api:
        address = web_address(api)
    elif lighthouse:
        address = _LIGHTHOUSE
    else:
        address = find_node()
    query = urlencode(_LIGHTHOUSE_QUERY if lighthouse else _KUBO_QUERY)
    url = f"{address.removesuffix('/api/v0')}/api/v0/add?{query}"
    client = HTTPClient(headers)
    form = _Form(storage, files, with_folders=not lighthouse)
    retrier = Retrier(f"publish {urls.redact(folder)}", storage.counters)

    def attempt() -> str:
        with progress_bar("Publishing", form.length, show=progress) as advance:
            response = client.request(
                url, retrier, form.headers, body=form.body(advance), timeout=_ANSWER_SECONDS
            )
        if response.status != 200:
            raise _refusal(response, retrier, lighthouse)
        with closing(response):
            return _root_cid(b"".join(response.chunks()).decode(errors="replace"), retrier)

    try:
        return f"ipfs://{retrier.run(attempt)}"
    except StorageError as error:
        urls.cut_chain(error)
        raise


def _files_to_publish(storage: Storage, folder: str) -> dict[str, FileInfo]:
    label = urls.redact(folder)
    named = ((urls.relative(file.url, folder), file) for file in storage.list(folder))
    files = {name: file for name, file in named if not _is_hidden(name)}
    markers = [name for name in files if name.rpartition("/")[2] == MARKER_NAME]
    for name in markers:
        if name.removesuffix(MARKER_NAME) + MANIFEST_NAME not in files:
            raise DataError(
                f"{urls.redact(urls.parent(files[name].url))} is unfinished: it is being written, "
                "or its writer was interrupted. Let it finish or write it again, then publish it."
            )
        del files[name]
    if files:
        return files
    if storage.stat(folder):
        raise ValueError(
            f"{printable(label)} is a file. Publish the folder that holds the data set."
        )
    raise NotFoundError(
        f"{label} does not exist or holds no files, so there is nothing to publish."
    )


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in name.split("/"))


class _Form:
    """A multipart body that is streamed, and can be sent again."""

    def __init__(self, storage: Storage, files: dict[str, FileInfo], *, with_folders: bool) -> None:
        self._storage, self._boundary = storage, os.urandom(16).hex()
        entries: dict[tuple[str, ...], FileInfo | None] = {}
        for name, file in files.items():
            path = (_ROOT, *name.split("/"))
            if with_folders:
                entries.update(dict.fromkeys(path[:depth] for depth in range(1, len(path))))
            entries[path] = file
        # Kubo needs each folder's entries to follow it without a break.
        self._parts = [(self._head(path, entries[path]), entries[path]) for path in sorted(entries)]
        self._tail = f"--{self._boundary}--\r\n".encode()
        self.length = len(self._tail) + sum(
            len(head) + (file.size if file else 0) + len(b"\r\n") for head, file in self._parts
        )
        self.headers = {
            "Content-Type": f"multipart/form-data; boundary={self._boundary}",
            "Content-Length": str(self.length),
        }

    def body(self, advance: Callable[[float], None]) -> Iterator[bytes]:
        for head, file in self._parts:
            yield head
            advance(len(head))
            if file:
                for chunk in self._content(file):
                    yield chunk
                    advance(len(chunk))
            yield b"\r\n"
        yield self._tail

    def _content(self, file: FileInfo) -> Iterator[bytes]:
        """Exactly the bytes that Content-Length announced for `file`, or an error."""
        size = 0
        for chunk in self._storage.stream(file.url):
            size += len(chunk)
            if size > file.size:
                break
            yield chunk
        if size != file.size:
            raise DamagedError(
                f"{urls.redact(file.url)} changed while it was being published. Publish again."
            )

    def _head(self, path: tuple[str, ...], file: FileInfo | None) -> bytes:
        name = quote("/".join(path), errors="surrogateescape")
        return (
            f"--{self._boundary}\r\n"
            f'Content-Disposition: form-data; name="file"; filename="{name}"\r\n'
            f"Content-Type: application/{'octet-stream' if file else 'x-directory'}\r\n\r\n"
        ).encode()


def _lighthouse_key() -> str:
    if key := os.environ.get("LIGHTHOUSE_API_KEY", "").strip():
        return key
    raise StorageError("Cannot publish to Lighthouse: set LIGHTHOUSE_API_KEY to your API key.")


def _root_cid(answer: str, retrier: Retrier) -> str:
    """The root's entry comes last, and only on success. Every other has a slash in its name."""
    last = _last_entry(answer)
    if isinstance(last, dict) and "/" not in str(last.get("Name")):
        cid = str(last.get("Hash"))
        with suppress(ValueError):
            CID.parse(cid)
            return cid
    ending = urls.scrub(answer)[-300:]
    raise StorageError(
        f"Cannot {retrier.action}: the answer names no CID for the folder, so it may not be "
        f"stored. Look at the node's log and its free space. It ended: {ending!r}"
    )


def _last_entry(answer: str) -> Any:
    """An answer is one entry in JSON, a list of them, or one on each line. None if it is not."""
    with suppress(ValueError, IndexError):
        whole = json.loads(answer)
        return whole[-1] if isinstance(whole, list) else whole
    with suppress(ValueError, IndexError):
        return json.loads(answer.splitlines()[-1])
    return None


def _refusal(response: Response, retrier: Retrier, lighthouse: bool) -> StorageError:
    remedy = (
        "Check LIGHTHOUSE_API_KEY and the account's balance."
        if lighthouse
        else "Check that this is the node's API (usually port 5001), not its gateway."
    )
    detail = urls.scrub(response.text()).strip()[:300]
    return StorageError(f"Cannot {retrier.action}: {response.describe()} ({detail}). {remedy}")
