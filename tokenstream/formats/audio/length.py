"""What each kind of audio header is read into."""

from typing import IO, NamedTuple


class Patch(NamedTuple):
    """`data` takes the place of the bytes from `start` to `end`."""

    start: int
    end: int
    data: bytes


class Length(NamedTuple):
    """A file's true length. With `patches`, its header understates that until they are applied."""

    frames: int
    rate: int
    patches: tuple[Patch, ...] = ()


def read_at(file: IO[bytes], offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def id3_size(head: bytes) -> int:
    """The bytes taken by the ID3v2 tag that `head` starts with, if it does."""
    if head[:3] != b"ID3":
        return 0
    size = 0
    for byte in head[6:10]:  # Each holds seven bits.
        size = (size << 7) + byte
    return 10 + size
