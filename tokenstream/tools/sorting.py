"""A sort across tasks in bounded memory, which shuffles samples and finds their copies.

An entry is bytes that start with a hash. Tasks spill their entries to scratch files, in bins by
that hash. Then each new task takes a range of bins from every file and sorts it. A file is a table
of each bin's offset, then a zstd frame for each bin that holds anything.
"""

import heapq
import math
import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from typing import IO, NamedTuple

from tokenstream.errors import StorageError
from tokenstream.formats.chunks import ChunkReader
from tokenstream.formats.compression import compress_frame, decompress_stream
from tokenstream.runtime.threads import prefetch_map
from tokenstream.storage import Storage, urls
from tokenstream.writers.jobs import Result
from tokenstream.writers.place import SCRATCH

_BIN_BITS = 12
BINS = 1 << _BIN_BITS
_OFFSET = struct.Struct("<Q")
_ENTRY_OVERHEAD_BYTES = 40
_FETCH_BYTES = 1 << 18
_REMOTE_THREADS = 8


class Framing(NamedTuple):
    """Where entries end. Each has a head of one size, which tells the size of the rest."""

    head_size: int
    body_size: Callable[[bytes], int] = lambda head: 0


def spill(entries: Iterable[bytes], storage: Storage, url: str, name: str, memory: int) -> Result:
    """Holds `memory` bytes at a time. Returns the files' sizes, and the "memory" of all entries."""
    entries = iter(entries)
    files: dict[str, int] = {}
    total = 0
    while True:
        held, size = _take(entries, memory)
        if not held:
            return {"scratch": files, "memory": total}
        file = f"{SCRATCH}spill-{name}-{len(files):03d}"
        files[file] = _store(held, storage, urls.join(url, file))
        total += size


def bin_prefix(number: int) -> bytes:
    """In place of a hash, the start of an entry that is to go in this bin."""
    return (number << (16 - _BIN_BITS)).to_bytes(2, "big")


def bin_ranges(memory: int, task_memory: int) -> list[tuple[int, int]]:
    count = min(math.ceil(memory / task_memory), BINS)
    return list(pairwise(BINS * n // count for n in range(count + 1))) if count else []


def gather(
    storage: Storage, files: list[str], bins: tuple[int, int], framing: Framing, memory: int
) -> Iterator[bytes]:
    """The entries of these bins, sorted. If they exceed `memory`, they wait in a temporary file."""
    entries = _fetch(storage, files, bins, framing)
    held, size = _take(entries, memory)
    if size < memory:
        held.sort()
        yield from held
        return
    with _temporary_file() as file:
        ends = [0]
        while held:
            held.sort()
            with _needing_room():
                file.writelines(held)
                file.flush()
            ends.append(file.tell())
            held.clear()
            held, _ = _take(entries, memory)
        # Only the heads are merged, so that large entries do not wait in memory.
        runs = [_heads(file, start, end, framing) for start, end in pairwise(ends)]
        for head, body_start, body_size in heapq.merge(*runs):
            file.seek(body_start)
            yield head + file.read(body_size)


def _take(entries: Iterator[bytes], memory: int) -> tuple[list[bytes], int]:
    held, size = [], 0
    for entry in entries:
        held.append(entry)
        size += len(entry) + _ENTRY_OVERHEAD_BYTES
        if size >= memory:
            break
    return held, size


def _store(held: list[bytes], storage: Storage, url: str) -> int:
    """Empties `held`, so that the frames take the entries' place in memory."""
    bins: list[list[bytes]] = [[] for _ in range(BINS)]
    for entry in held:
        bins[int.from_bytes(entry[:2], "big") >> (16 - _BIN_BITS)].append(entry)
    held.clear()
    frames = []
    for entries in bins:
        frames.append(compress_frame(b"".join(entries), 1) if entries else b"")
        entries.clear()
    offsets = list(accumulate(map(len, frames), initial=(BINS + 1) * _OFFSET.size))
    with storage.create(url) as file:
        file.write(b"".join(map(_OFFSET.pack, offsets)))
        for frame in filter(None, frames):
            file.write(frame)
    return offsets[-1]


def _fetch(
    storage: Storage, files: list[str], bins: tuple[int, int], framing: Framing
) -> Iterator[bytes]:
    def span(url: str) -> tuple[str, int, int]:
        table = storage.read_range(url, bins[0] * _OFFSET.size, (bins[1] + 1) * _OFFSET.size)
        (start,) = _OFFSET.unpack(table[: _OFFSET.size])
        (end,) = _OFFSET.unpack(table[-_OFFSET.size :])
        return url, start, end

    def read(piece: tuple[str, int, int]) -> tuple[str, bytes]:
        return piece[0], storage.read_range(*piece)

    # The allocator keeps memory for each thread, and a disk has no delay for threads to hide.
    threads = 1 if all(map(urls.is_local, files[:1])) else _REMOTE_THREADS
    pieces = (
        (url, at, min(at + _FETCH_BYTES, end))
        for url, start, end in prefetch_map(span, files, threads=threads)
        for at in range(start, end, _FETCH_BYTES)
    )
    fetched = prefetch_map(read, pieces, threads=threads)
    for url, parts in groupby(fetched, itemgetter(0)):
        stream = ChunkReader(decompress_stream(map(itemgetter(1), parts), "zstd", urls.redact(url)))
        while head := stream.read(framing.head_size):
            yield head + stream.read(framing.body_size(head))


def _heads(
    file: IO[bytes], start: int, end: int, framing: Framing
) -> Iterator[tuple[bytes, int, int]]:
    while start < end:
        file.seek(start)
        head = file.read(framing.head_size)
        size = framing.body_size(head)
        yield head, start + len(head), size
        start += len(head) + size


@contextmanager
def _temporary_file() -> Iterator[IO[bytes]]:
    """It has no name, so a worker that is killed leaves nothing."""
    with _needing_room():
        file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        yield file
    finally:
        with _needing_room():  # Closing tries a failed write again.
            file.close()


@contextmanager
def _needing_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot keep samples in {tempfile.gettempdir()} while they are sorted: "
            f"{error.strerror or error}. Point TMPDIR at a disk with room for them."
        ) from None
