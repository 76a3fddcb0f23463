"""IPFS blocks, the last of them the root, with a CAR stream of them and a CID as text.

The parts come between separators, or as JSON, whose mutations keep each message's lengths right.
A link to the input's block N holds a stand-in for its digest, which is replaced by the true one.
"""

import hashlib
import io
import json
from contextlib import closing, suppress
from itertools import islice
from typing import Any
from unittest import mock

from fuzz.targets import BaseTarget
from tokenstream.errors import StorageError
from tokenstream.runtime.counters import Counters
from tokenstream.storage.ipfs import backend, unixfs
from tokenstream.storage.ipfs.cid import CID, DAG_PB, IDENTITY, RAW, SHA2_256, varint
from tokenstream.storage.ipfs.gateways import CARStream
from tokenstream.storage.retry import Retrier

SEPARATOR = b"<next>"
MOST_BLOCKS = 4
LEAF = "some bytes"


def stand_in(number: int) -> bytes:
    return b"<the digest of block number %03d>" % number


def binary_cid(codec: int, digest: bytes) -> bytes:
    return bytes([1, codec, SHA2_256, len(digest)]) + digest


def encode(value: Any) -> bytes:
    """Text as its bytes, or a list of [number, value] as a Protocol Buffers message."""
    if isinstance(value, str):
        return value.encode("latin-1")
    fields = []
    for number, item in value:
        if isinstance(item, int):
            fields += varint(number << 3), varint(item)
        else:
            fields += varint(number << 3 | 2), varint(len(data := encode(item))), data
    return b"".join(fields)


def link(codec: int, block: int, name: str = "") -> list[Any]:
    return [2, [[1, binary_cid(codec, stand_in(block)).decode()], [2, name], [3, len(LEAF)]]]


class GatewayInMemory:
    def __init__(self, blocks: dict[bytes, bytes], car: bytes) -> None:
        self._blocks, self._car = blocks, car

    def block(self, cid: CID, retrier: Retrier) -> bytes:
        if cid.hash_code == IDENTITY:
            return cid.digest
        if cid.digest not in self._blocks or not cid.matches(self._blocks[cid.digest]):
            raise StorageError(f"There is no block {cid}.")
        return self._blocks[cid.digest]

    def car_stream(self, cid: CID, start: int, end: int, retrier: Retrier) -> CARStream:
        return CARStream(mock.Mock(), "memory", io.BytesIO(self._car), retrier)


class Target(BaseTarget):
    takes_json = True

    def seeds(self) -> list[bytes]:
        contents = [[1, unixfs.FILE], [2, "x"], [4, len(LEAF)], [4, len(LEAF)]]
        file = [link(RAW, 0), link(RAW, 0), [1, contents]]
        slot = unixfs.Node(unixfs.SHARDED_FOLDER, b"", fanout=256).slot_prefix("a.tar", 0)
        folders = [
            [link(DAG_PB, 1, "a.tar"), link(RAW, 0, "b.tar"), [1, [[1, unixfs.FOLDER]]]],
            [link(DAG_PB, 1, slot + "a.tar"), [1, [[1, unixfs.SHARDED_FOLDER], [6, 256]]]],
        ]
        sections = (b"a header", binary_cid(RAW, stand_in(0)) + LEAF.encode())
        car = b"".join(varint(len(section)) + section for section in sections).decode()
        texts = (str(CID(RAW, SHA2_256, bytes(32))), "Qm" + "a" * 44)
        seeds = []
        for text, folder in zip(texts, folders, strict=True):
            parts = [text, car, LEAF, file, folder]
            seeds += json.dumps(parts).encode(), SEPARATOR.join(map(encode, parts))
        return seeds

    def run(self, data: bytes) -> object:
        try:
            parts = [encode(part) for part in json.loads(data)]
        except (ValueError, TypeError, RecursionError):
            parts = data.split(SEPARATOR)
        if len(parts) < 3:
            return None
        text, car, *sources = parts[: 2 + MOST_BLOCKS]
        with suppress(ValueError):  # It is an argument.
            cid = CID.parse(text.decode())
            assert CID.parse(str(cid)) == cid
        blocks = {}
        for number in range(len(sources)):
            digest = hashlib.sha256(sources[number]).digest()
            blocks[digest] = sources[number]
            car, *sources = (part.replace(stand_in(number), digest) for part in (car, *sources))
        with mock.patch.object(backend, "Gateways", lambda _: GatewayInMemory(blocks, car)):
            ipfs = backend.IPFSBackend({})
        url, retrier = f"ipfs://{CID(DAG_PB, SHA2_256, digest)}", Retrier("read", Counters())
        contents = []
        for file in ipfs.files(url, retrier, deep=True)[:3] or [ipfs.stat(url, retrier)]:
            if file:
                assert type(file.size) is int
                with closing(ipfs.get(file.url, 1, None, retrier).chunks) as chunks:
                    contents.append(b"".join(islice(chunks, 100)))
        return contents
