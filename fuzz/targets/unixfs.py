"""IPFS blocks, the last of them the root, with a CAR stream of them and a CID as text.

A link to the input's block N holds a stand-in for its digest, which is replaced by the true one.
"""

import hashlib
import io
from contextlib import closing, suppress
from itertools import islice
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


def stand_in(number: int) -> bytes:
    return b"<the digest of block number %03d>" % number


def binary_cid(codec: int, digest: bytes) -> bytes:
    return bytes([1, codec, SHA2_256, len(digest)]) + digest


def field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def node(kind: int, links: list[tuple[int, int, str]], more: bytes = b"") -> bytes:
    """Each link is a codec, a block's number and a name."""
    encoded = [
        field(2, field(1, binary_cid(codec, stand_in(number))) + field(2, name.encode()))
        for codec, number, name in links
    ]
    return b"".join(encoded) + field(1, field(1, kind) + more)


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
    def seeds(self) -> list[bytes]:
        leaf = b"some bytes"
        file = node(unixfs.FILE, [(RAW, 0, "")] * 2, field(2, b"x") + field(4, len(leaf)) * 2)
        slot = unixfs.Node(unixfs.SHARDED_FOLDER, b"", fanout=256).slot_prefix("a.tar", 0)
        folders = [
            node(unixfs.FOLDER, [(DAG_PB, 1, "a.tar"), (RAW, 0, "b.tar")]),
            node(unixfs.SHARDED_FOLDER, [(DAG_PB, 1, slot + "a.tar")], field(6, 256)),
        ]
        sections = (b"a header", binary_cid(RAW, stand_in(0)) + leaf)
        car = b"".join(varint(len(section)) + section for section in sections)
        texts = (str(CID(RAW, SHA2_256, bytes(32))), "Qm" + "a" * 44)
        return [
            SEPARATOR.join([text.encode(), car, leaf, file, folder])
            for text, folder in zip(texts, folders, strict=True)
        ]

    def run(self, data: bytes) -> object:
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
                with closing(ipfs.get(file.url, 1, None, retrier).chunks) as chunks:
                    contents.append(b"".join(islice(chunks, 100)))
        return contents
