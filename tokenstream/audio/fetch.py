"""Reading the file of one clip, by its offset and against its checksum."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import xxhash

from tokenstream.audio.clips import Clip, Member
from tokenstream.audio.sources import ClipSource
from tokenstream.catalog.containers.sequential import StreamRuns
from tokenstream.catalog.listing import Shard
from tokenstream.errors import DamagedError
from tokenstream.formats import compression, limits
from tokenstream.storage import urls

# A larger file is most likely a long recording, of which a clip is a small part.
_LARGE_FILE_BYTES = 4 << 20


class ClipReader:
    """Safe to share between the threads of one process."""

    def __init__(self, source: ClipSource) -> None:
        self._storage, self._streams = source.storage, StreamRuns(source.storage)
        self._shards = {n: s for n, s in enumerate(source.shards) if isinstance(s, Shard)}
        self._verified: set[Member] = set()

    def url(self, clip: Clip) -> str:
        return clip.audio if isinstance(clip.audio, str) else self._shards[clip.audio.shard].url

    def fetch(self, clip: Clip) -> bytes | None:
        """Fetch a remote file ahead of its use. A large one waits in the disk cache instead."""
        data = self._read(clip.audio)
        return data if len(data) <= _LARGE_FILE_BYTES or isinstance(clip.audio, str) else None

    @contextmanager
    def open(self, clip: Clip) -> Iterator[IO[bytes]]:
        """The clip's file. A large local one is checked once, and from then on read in part."""
        sound, url = clip.audio, self.url(clip)
        if not urls.is_local(url) or not (isinstance(sound, str) or sound in self._verified):
            yield io.BytesIO(self._read(sound))
            return
        with self._storage.open(url) as file:
            if isinstance(sound, str):
                yield file
            else:
                yield io.BufferedReader(_Window(file, sound.offset, sound.size), 1 << 16)

    def _read(self, member: Member | str) -> bytes:
        if isinstance(member, str):
            return self._storage.read(member)
        shard = self._shards[member.shard]
        if shard.entry["container"] == "stream":
            return _cut_out(self._streams.read(shard, member.run), member)
        if shard.entry["container"] == "zstd":
            return self._read_from_block(shard, member)
        data = self._storage.read_range(
            shard.url,
            member.offset,
            member.offset + member.size,
            check=lambda data: _checked(data, member),
            cache_key=f"clip-{member.checksum:016x}-{member.size}",
        )
        if member.size > _LARGE_FILE_BYTES:
            self._verified.add(member)
        return data

    def _read_from_block(self, shard: Shard, member: Member) -> bytes:
        found = []

        def check(frame: bytes) -> None:
            block = compression.decompress_frame(frame, member.block_plain_size, "its block")
            found.append(_cut_out(block, member))

        limits.BLOCK.check(member.block_plain_size, "its block")
        self._storage.read_range(
            shard.url,
            member.block_start,
            member.block_start + member.block_size,
            check=check,
            cache_key=f"block-{shard.entry['index']}-{member.block_start}",
        )
        return found[-1]


def _cut_out(data: bytes, member: Member) -> bytes:
    return _checked(data[member.offset : member.offset + member.size], member)


def _checked(data: bytes, member: Member) -> bytes:
    if xxhash.xxh3_64_intdigest(data) != member.checksum:
        raise DamagedError("its bytes fail their checksum, so the shard is damaged or was replaced")
    return data


class _Window(io.RawIOBase):
    """A part of a file, as a file."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file, self._start, self._size, self._at = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._at)
        data = self._file.read(max(0, min(len(buffer), self._size - self._at)))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
