"""Files and folders as IPFS stores them: https://specs.ipfs.tech/unixfs/."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import mmh3

from tokenstream.errors import DamagedError, DataError
from tokenstream.storage.ipfs.cid import CID, DAG_PB, RAW, read_varint

RAW_FILE = 0
FOLDER = 1
FILE = 2
SHARDED_FOLDER = 5

# Field numbers of the messages PBNode and PBLink, and of the UnixFS message in a node's data.
_NODE_DATA, _NODE_LINKS = 1, 2
_LINK_CID, _LINK_NAME, _LINK_SIZE = 1, 2, 3
_KIND, _DATA, _BLOCK_SIZES, _FANOUT = 1, 2, 4, 6
_VARINT, _LENGTH_DELIMITED = 0, 2  # Wire types.

_MASK = 2**64 - 1


class Link(NamedTuple):
    cid: CID
    name: str
    stored_size: int | None  # Of all blocks below. For a raw block, its length.


class Node(NamedTuple):
    """A file is its `data`, then its links' content, of `sizes` bytes each."""

    kind: int
    data: bytes
    links: tuple[Link, ...] = ()
    sizes: tuple[int, ...] = ()
    fanout: int = 0

    @property
    def is_file(self) -> bool:
        return self.kind in (RAW_FILE, FILE)

    @property
    def is_folder(self) -> bool:
        return self.kind in (FOLDER, SHARDED_FOLDER)

    @property
    def size(self) -> int:
        return len(self.data) + sum(self.sizes)

    @property
    def prefix_length(self) -> int:
        """In a sharded folder, each name begins with its slot's number in this many digits."""
        return len(f"{self.fanout - 1:X}") if self.kind == SHARDED_FOLDER else 0

    def slot_prefix(self, name: str, level: int) -> str:
        """Each level of a sharded folder takes the next bits of the name's hash, from the top."""
        bits = self.fanout.bit_length() - 1
        hashed, _ = mmh3.hash64(name.encode(errors="surrogateescape"), signed=False)
        unused = (hashed << (bits * level)) & _MASK
        slot = unused >> (64 - bits)
        return f"{slot:0{self.prefix_length}X}"


def decode(cid: CID, block: bytes) -> Node:
    if cid.codec == RAW:
        return Node(FILE, block)
    if cid.codec != DAG_PB:
        raise DataError(f"The IPFS block {cid} is not a file or a folder (codec {cid.codec:#x}).")
    try:
        outer = list(_fields(block))
        links = tuple(_link(value) for number, value in outer if number == _NODE_LINKS)
        inner = list(_fields(dict(outer)[_NODE_DATA]))
        sizes = tuple(
            size for number, value in inner if number == _BLOCK_SIZES for size in _numbers(value)
        )
        fields = dict(inner)
        node = Node(fields[_KIND], fields.get(_DATA, b""), links, sizes, fields.get(_FANOUT, 0))
        if node.is_file and len(sizes) != len(links):
            raise ValueError("sizes and links differ in number")
        if node.kind == SHARDED_FOLDER and (node.fanout < 2 or node.fanout.bit_count() != 1):
            raise ValueError("the fanout is no power of two")
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedError(f"The IPFS block {cid} is not a well-formed file or folder.") from None
    return node


def _link(message: bytes) -> Link:
    fields = dict(_fields(message))
    name = fields.get(_LINK_NAME, b"").decode(errors="surrogateescape")
    cid, _ = CID.read(fields[_LINK_CID], 0)
    return Link(cid, name, fields.get(_LINK_SIZE))


def _numbers(value: int | bytes) -> Iterator[int]:
    """A repeated number comes alone, or packed with others."""
    if isinstance(value, int):
        yield value
        return
    at = 0
    while at < len(value):
        number, at = read_varint(value, at)
        yield number


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """The numbered fields of a Protocol Buffers message."""
    at = 0
    while at < len(message):
        tag, at = read_varint(message, at)
        value, at = read_varint(message, at)
        number, wire_type = tag >> 3, tag & 7
        if wire_type == _VARINT:
            yield number, value
        elif wire_type == _LENGTH_DELIMITED and at + value <= len(message):
            yield number, message[at : at + value]
            at += value
        else:
            raise ValueError("a field is malformed")
