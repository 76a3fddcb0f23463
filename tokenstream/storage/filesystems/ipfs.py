"""ipfs:// for other libraries that use fsspec."""

from typing import Any, BinaryIO

from fsspec import AbstractFileSystem

from tokenstream.storage.backend import FileInfo
from tokenstream.storage.ipfs.backend import IPFSBackend
from tokenstream.storage.registry import backend_for
from tokenstream.storage.retry import Retrier
from tokenstream.storage.storage import Storage


class IPFSFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """Read-only, with ranged reads that are verified against the CID."""

    protocol = "ipfs"
    cachable = False  # The environment, which fsspec's cache does not see, chooses the gateway.

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._options = options
        self._storage = Storage(options)
        self.counters = self._storage.counters

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        url = self._url(path)
        info = self._storage.stat(url)
        if info is None and not self._backend(url).is_folder(url, self._retrier(url)):
            raise FileNotFoundError(url)
        return self._entry(url, info)

    def ls(self, path: str, detail: bool = True, **kwargs: Any) -> list[Any]:
        url = self._url(path)
        children = self._backend(url).children(url, self._retrier(url))
        if children is None:
            entries = [self.info(path)]
        else:
            entries = [self._entry(child, info) for child, info in children]
        entries.sort(key=lambda entry: entry["name"])
        return entries if detail else [entry["name"] for entry in entries]

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **kwargs: Any
    ) -> bytes:
        first, last, _ = slice(start, end).indices(self._file_size(path))
        return self._storage.read_range(self._url(path), first, max(first, last))

    def _open(self, path: str, mode: str = "rb", **kwargs: Any) -> BinaryIO:
        if mode != "rb":
            raise PermissionError("ipfs:// is read-only. `tokenstream publish` adds data to IPFS.")
        self._file_size(path)
        return self._storage.open(self._url(path))

    def _file_size(self, path: str) -> int:
        info = self.info(path)
        if info["type"] != "file":
            raise IsADirectoryError(self._url(path))
        return int(info["size"])

    def _url(self, path: str) -> str:
        return f"ipfs://{self._strip_protocol(path)}"

    def _backend(self, url: str) -> IPFSBackend:
        backend = backend_for(url, self._options)
        assert isinstance(backend, IPFSBackend)
        return backend

    def _retrier(self, url: str) -> Retrier:
        return Retrier(f"list {url}", self.counters)

    def _entry(self, url: str, info: FileInfo | None) -> dict[str, Any]:
        name = self._strip_protocol(url)
        if info is None:
            return {"name": name, "type": "directory", "size": 0}
        return {"name": name, "type": "file", "size": info.size, "cid": info.version}
