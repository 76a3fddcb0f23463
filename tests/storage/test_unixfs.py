"""Blocks that match their CIDs, and still are no sound file or folder."""

import hashlib

import pytest

from tests.support.servers import answering
from tokenstream.errors import DamagedError, DataError
from tokenstream.storage import Storage
from tokenstream.storage.ipfs import unixfs
from tokenstream.storage.ipfs.cid import CID, DAG_PB, RAW, SHA2_256, varint


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def binary(cid):
    return bytes([1, cid.codec, SHA2_256, 32]) + cid.digest


def node(kind, links=(), more=b""):
    entries = (field(2, field(1, binary(cid)) + field(2, name)) for name, cid in links)
    return b"".join(entries) + field(1, field(1, kind) + more)


def cid_of(block, codec=DAG_PB):
    return CID(codec, SHA2_256, hashlib.sha256(block).digest())


class Gateway:
    def __init__(self, serve):
        self.blocks, self.archive = {}, None
        self.storage = Storage({"gateway": serve(answering(self.reply))})

    def add(self, block, codec=DAG_PB):
        self.blocks[str(cid := cid_of(block, codec))] = block
        return cid

    def reply(self, request):
        cid, _, query = request.path.removeprefix("/ipfs/").partition("?")
        if query == "format=raw":
            return 200, {}, self.blocks[cid]
        if self.archive is None:
            return 400, {}, b""
        return 200, {"Content-Type": "application/vnd.ipld.car"}, self.archive


@pytest.fixture
def gateway(serve):
    return Gateway(serve)


LEAF = cid_of(b"x", RAW)
MALFORMED = {
    "data is a number": node(unixfs.FILE, more=field(2, 7)),
    "kind is bytes": node(b"2"),
    "size is bytes": field(2, field(1, binary(LEAF)) + field(3, b"1")) + node(unixfs.FOLDER),
    "huge fanout": node(unixfs.SHARDED_FOLDER, more=field(6, 2**69)),
    "huge size": node(unixfs.FILE, [(b"", LEAF)], field(4, 2**64)),
    "long name": node(unixfs.FOLDER, [(b"n" * 5000, LEAF)]),
    "long CID": field(2, field(1, b"\1\x55\0" + varint(5000) + bytes(5000))) + node(unixfs.FOLDER),
    "many fields": node(unixfs.FILE, more=field(9, 0) * 200_000),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_block_is_damage(name):
    with pytest.raises(DamagedError, match="not a well-formed"):
        unixfs.decode(cid_of(MALFORMED[name]), MALFORMED[name])


def test_a_long_text_is_no_cid():
    with pytest.raises(ValueError, match="is not a CID") as caught:
        CID.parse("z" + "2" * 20_000)
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize(
    ("kind", "name", "more"),
    [
        (unixfs.FILE, b"", field(4, 1)),
        (unixfs.FOLDER, b"a", b""),
        (unixfs.SHARDED_FOLDER, b"00", field(6, 256)),
    ],
)
def test_blocks_nested_too_deeply_are_refused(gateway, kind, name, more):
    cid = gateway.add(b"x", RAW)
    for _ in range(100):
        cid = gateway.add(node(kind, [(name, cid)], more))
    operation = gateway.storage.read if kind == unixfs.FILE else gateway.storage.list
    with pytest.raises(DataError, match="over the limit of 64"):
        operation(f"ipfs://{cid}")


def test_a_few_blocks_cannot_stand_for_endless_data(gateway):
    file = folder = gateway.add(b"x", RAW)
    shards = gateway.add(node(unixfs.SHARDED_FOLDER, more=field(6, 256)))
    names = [b"%02d" % number for number in range(10)]
    for level in range(12):
        file = gateway.add(node(unixfs.FILE, [(b"", file)] * 10, field(4, 10**level) * 10))
        folder = gateway.add(node(unixfs.FOLDER, [(name, folder) for name in names]))
        shards = gateway.add(
            node(unixfs.SHARDED_FOLDER, [(n, shards) for n in names], field(6, 256))
        )
        if level == 1:
            assert len(gateway.storage.list(f"ipfs://{folder}")) == 100
    assert gateway.storage.read_range(f"ipfs://{file}", 10**11, 10**11 + 3) == b"xxx"
    with pytest.raises(DataError, match="over the limit of"):
        gateway.storage.read(f"ipfs://{file}")
    with pytest.raises(DataError, match="over the limit of"):
        gateway.storage.list(f"ipfs://{folder}")
    with pytest.raises(DamagedError, match="twice"):
        gateway.storage.list(f"ipfs://{shards}")


def test_blocks_that_were_not_asked_for_do_not_pile_up(gateway):
    def section(block):
        return varint(36 + len(block)) + binary(cid_of(block, RAW)) + block

    leaves = [bytes([number]) for number in range(20)]
    links = [(b"", gateway.add(leaf, RAW)) for leaf in leaves]
    root = gateway.add(node(unixfs.FILE, links, field(4, 1) * len(links)))
    sections = [section(leaf * 10**6) + section(leaf) for leaf in leaves]
    gateway.archive = b"".join([section(b"header"), *sections])
    assert gateway.storage.read(f"ipfs://{root}") == b"".join(leaves)
    assert gateway.storage.counters.totals()["bytes_fetched"] < 5 * 10**6
