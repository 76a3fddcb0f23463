"""Walks from a URL's CID down to the bytes, and checks every block on the way."""

import threading
from collections import OrderedDict
from collections.abc import Generator, Iterator, Mapping
from functools import partial
from typing import Any

from tokenstream.errors import DamagedError, DataError, NotFoundError
from tokenstream.runtime.threads import prefetch_map
from tokenstream.storage import urls
from tokenstream.storage.backend import Backend, FileInfo, Reply
from tokenstream.storage.ipfs import unixfs
from tokenstream.storage.ipfs.cid import CID, RAW
from tokenstream.storage.ipfs.gateways import CARStream, Gateways
from tokenstream.storage.ipfs.unixfs import Link, Node
from tokenstream.storage.retry import Retrier

_NODE_MEMORY = 64 * 2**20
_BYTES_PER_LINK = 300
_BLOCKS_IN_FLIGHT = 8


class IPFSBackend(Backend):
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._gateways = Gateways(options)
        self._nodes = _RecentNodes()

    def get(self, url: str, start: int, end: int | None, retrier: Retrier) -> Reply:
        cid = self._resolve(url, retrier)
        if cid is None:
            raise NotFoundError(f"{url} does not exist.")
        node = self._node(cid, retrier)
        if not _is_file(url, node):
            raise NotFoundError(f"{url} is a folder, not a file.")
        chunks = self._read(cid, node, start, min(node.size, end or node.size), retrier)
        return Reply(chunks, node.size, str(cid), chunks.close)

    def stat(self, url: str, retrier: Retrier) -> FileInfo | None:
        cid = self._resolve(url, retrier)
        return self._describe(url, Link(cid, "", None), retrier) if cid else None

    def files(self, url: str, retrier: Retrier, *, deep: bool) -> list[FileInfo]:
        found = []
        for child, info in self.children(url, retrier) or ():
            if info:
                found.append(info)
            elif deep:
                found += self.files(child, retrier, deep=True)
        return found

    def is_folder(self, url: str, retrier: Retrier) -> bool:
        cid = self._resolve(url, retrier)
        return cid is not None and not _is_file(url, self._node(cid, retrier))

    def children(self, url: str, retrier: Retrier) -> list[tuple[str, FileInfo | None]] | None:
        """A folder's entries, where a folder has no FileInfo. None when `url` is no folder."""
        cid = self._resolve(url, retrier)
        if cid is None or _is_file(url, node := self._node(cid, retrier)):
            return None

        def describe(link: Link) -> tuple[str, FileInfo | None]:
            if link.name in ("", ".", "..") or "/" in link.name:
                raise DamagedError(f"{url} has an entry with the invalid name {link.name!r}.")
            child = urls.join(url, link.name)
            return child, self._describe(child, link, retrier)

        return list(prefetch_map(describe, self._entries(node, retrier), threads=_BLOCKS_IN_FLIGHT))

    def _describe(self, url: str, link: Link, retrier: Retrier) -> FileInfo | None:
        if link.cid.codec == RAW and link.stored_size:
            return FileInfo(url, link.stored_size, str(link.cid))
        node = self._node(link.cid, retrier)
        return FileInfo(url, node.size, str(link.cid)) if _is_file(url, node) else None

    def _entries(self, folder: Node, retrier: Retrier) -> Iterator[Link]:
        if folder.kind != unixfs.SHARDED_FOLDER:
            yield from folder.links
            return
        subtrees = []
        for link in folder.links:
            if name := link.name[folder.prefix_length :]:
                yield link._replace(name=name)
            elif len(link.name) == folder.prefix_length:  # A slot that several names share.
                subtrees.append(link.cid)
        fetch = partial(self._node, retrier=retrier)
        for node in prefetch_map(fetch, subtrees, threads=_BLOCKS_IN_FLIGHT):
            yield from self._entries(node, retrier)

    def _resolve(self, url: str, retrier: Retrier) -> CID | None:
        root, *names = url.partition("://")[2].removeprefix("ipfs/").split("/")
        cid: CID | None = CID.parse(root)
        for name in filter(None, names):
            cid = self._find(self._node(cid, retrier), name, retrier) if cid else None
        return cid

    def _find(self, folder: Node, name: str, retrier: Retrier, level: int = 0) -> CID | None:
        if not folder.is_folder:
            return None
        prefix = folder.slot_prefix(name, level) if folder.prefix_length else ""
        for link in folder.links:
            if link.name == prefix + name:
                return link.cid
            if prefix and link.name == prefix:
                return self._find(self._node(link.cid, retrier), name, retrier, level + 1)
        return None

    def _read(
        self, cid: CID, node: Node, start: int, end: int, retrier: Retrier
    ) -> Generator[bytes, None, None]:
        if start >= end:
            return
        car = self._gateways.car_stream(cid, start, end, retrier) if node.links else None
        finished = False
        try:
            yield from self._content(node, start, end, car, retrier)
            finished = True
        finally:
            if car:
                car.close(finished=finished)

    def _content(
        self, node: Node, start: int, end: int, car: CARStream | None, retrier: Retrier
    ) -> Iterator[bytes]:
        if start < len(node.data):
            yield node.data[start:end]
        wanted, offset = [], len(node.data)
        for link, size in zip(node.links, node.sizes, strict=True):
            if size and offset < end and offset + size > start:
                wanted.append((link.cid, offset, size))
            offset += size
        children = self._load([cid for cid, _, _ in wanted], car, retrier)
        for (cid, offset, size), child in zip(wanted, children, strict=True):
            if not child.is_file or child.size != size:
                raise DamagedError(f"Cannot {retrier.action}: the block {cid} has the wrong size.")
            yield from self._content(child, max(0, start - offset), end - offset, car, retrier)

    def _load(self, cids: list[CID], car: CARStream | None, retrier: Retrier) -> Iterator[Node]:
        """From the CAR stream while it serves, and the rest one by one."""
        done = 0
        while car and done < len(cids) and (block := car.block(cids[done])) is not None:
            yield unixfs.decode(cids[done], block)
            done += 1
        fetch = partial(self._node, retrier=retrier, keep_data=False)
        yield from prefetch_map(fetch, cids[done:], threads=_BLOCKS_IN_FLIGHT)

    def _node(self, cid: CID, retrier: Retrier, *, keep_data: bool = True) -> Node:
        node = self._nodes.get(cid)
        if node is None:
            node = unixfs.decode(cid, self._gateways.block(cid, retrier))
            if keep_data or node.links:
                self._nodes.put(cid, node)
        return node


class _RecentNodes:
    """Folders and the tops of files, so that a read needs no request to find its file."""

    def __init__(self) -> None:
        self._nodes: OrderedDict[CID, Node] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, cid: CID) -> Node | None:
        with self._lock:
            if cid in self._nodes:
                self._nodes.move_to_end(cid)
            return self._nodes.get(cid)

    def put(self, cid: CID, node: Node) -> None:
        with self._lock:
            if cid not in self._nodes:
                self._size += _memory(node)
            self._nodes[cid] = node
            while self._size > _NODE_MEMORY:
                _, oldest = self._nodes.popitem(last=False)
                self._size -= _memory(oldest)


def _memory(node: Node) -> int:
    return len(node.data) + _BYTES_PER_LINK * (1 + len(node.links))


def _is_file(url: str, node: Node) -> bool:
    if not (node.is_file or node.is_folder):
        raise DataError(
            f"{url} is a symbolic link, which is not followed on IPFS. Publish the data with "
            "`tokenstream publish`, which stores the files that links point to."
        )
    return node.is_file
