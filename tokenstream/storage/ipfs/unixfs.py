"""Files and folders as IPFS stores them: https://specs.ipfs.tech/unixfs/."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import mmh3

from tokenstream.errors import DamagedError, DataError
from tokenstream.storage.ipfs.cid import CID, DAG_PB, RAW, read_varint

T = TypeVar("T")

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
_MOST_FIELDS = 2**17  # More links than fit in a block.
_MOST_LINK_FIELDS = 8
_LONGEST_NAME = 1024
_LARGEST_FANOUT = 2**16
_LARGEST_FILE = 2**63 - 1


class Link(NamedTuple):
    cid: CID
    name: str
    stored_size: int  # Of all blocks below, or 0 if unknown. For a raw block, its length.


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
        return _node(block)
    except ValueError as error:
        raise DamagedError(
            f"The IPFS block {cid} is not a well-formed file or folder: {error}."
        ) from None


def _node(block: bytes) -> Node:
    outer = _at_most(_MOST_FIELDS, _fields(block))
    links = tuple(_link(value) for number, value in outer if number == _NODE_LINKS)
    inner = _at_most(_MOST_FIELDS, _fields(_value(dict(outer), _NODE_DATA, b"")))
    sizes = (size for number, value in inner if number == _BLOCK_SIZES for size in _numbers(value))
    fields = dict(inner)
    if _KIND not in fields:
        raise ValueError("it has no kind")
    node = Node(
        kind=_value(fields, _KIND, 0),
        data=_value(fields, _DATA, b""),
        links=links,
        sizes=_at_most(_MOST_FIELDS, sizes),
        fanout=_value(fields, _FANOUT, 0),
    )
    if node.is_file and (len(node.sizes) != len(links) or node.size > _LARGEST_FILE):
        raise ValueError("its sizes do not suit its links")
    has_fanout = 2 <= node.fanout <= _LARGEST_FANOUT and node.fanout.bit_count() == 1
    if node.kind == SHARDED_FOLDER and not has_fanout:
        raise ValueError(f"its fanout is no power of two up to {_LARGEST_FANOUT:,}")
    return node


def _link(message: int | bytes) -> Link:
    if isinstance(message, int):
        raise ValueError("a link is a number")
    fields = dict(_at_most(_MOST_LINK_FIELDS, _fields(message)))
    name = _value(fields, _LINK_NAME, b"")
    if len(name) > _LONGEST_NAME:
        raise ValueError(f"a name is over the limit of {_LONGEST_NAME:,} bytes")
    cid, _ = CID.read(_value(fields, _LINK_CID, b""), 0)
    return Link(cid, name.decode(errors="surrogateescape"), _value(fields, _LINK_SIZE, 0))


def _value(fields: dict[int, Any], number: int, default: T) -> T:
    """A field that must have the type of its default."""
    value = fields.get(number, default)
    if not isinstance(value, type(default)):
        raise ValueError("a field has the wrong type")
    return value


def _at_most(limit: int, items: Iterator[T]) -> tuple[T, ...]:
    taken = tuple(islice(items, limit + 1))
    if len(taken) > limit:
        raise ValueError(f"a message is over the limit of {limit:,} fields")
    return taken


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
