"""Reading the file of one clip, by its offset and against its checksum."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO

import xxhash

from tokenstream.audio.clips import AudioPlace, Clip
from tokenstream.catalog.catalog import Run
from tokenstream.catalog.containers import Containers
from tokenstream.catalog.listing import Shard
from tokenstream.errors import DamagedError
from tokenstream.storage import Storage, urls

# A larger file is most likely a long recording, of which a clip is a small part.
_LARGE_FILE_BYTES = 4 << 20


class ClipReader:
    """Safe to share between the threads of one process."""

    def __init__(self, storage: Storage, shards: Sequence[Shard | str]) -> None:
        self._storage = storage
        self._containers = Containers(storage)
        self._shards = {n: s for n, s in enumerate(shards) if isinstance(s, Shard)}
        self._verified: set[AudioPlace] = set()

    def url(self, clip: Clip) -> str:
        return clip.audio if isinstance(clip.audio, str) else self._shards[clip.audio.shard].url

    def fetch(self, clip: Clip) -> bytes | None:
        """Fetch a remote file ahead of its use. A large one waits in the disk cache instead."""
        data = self.read(clip.audio)
        return data if len(data) <= _LARGE_FILE_BYTES or isinstance(clip.audio, str) else None

    @contextmanager
    def open(self, clip: Clip) -> Iterator[IO[bytes]]:
        """The clip's file. A large local one is checked once, and from then on read in part."""
        sound, url = clip.audio, self.url(clip)
        needs_check = isinstance(sound, AudioPlace) and sound not in self._verified
        if needs_check or not urls.is_local(url):
            yield io.BytesIO(self.read(sound))
            return
        offset, size = 0, None
        if isinstance(sound, AudioPlace):
            offset, size = sound.block_start + sound.offset, sound.size
        with self._storage.open(url, offset=offset, size=size) as file:
            yield file

    def read(self, sound: AudioPlace | str) -> bytes:
        if isinstance(sound, str):
            return self._storage.read(sound)
        shard = self._shards[sound.shard]
        container = self._containers.of_members(shard)
        data = container.read_extent(
            Run(shard, sound.run),
            sound.extent,
            check=partial(_check, sound),
            cache_key=f"clip-{sound.checksum:016x}-{sound.size}",
        )
        if sound.size > _LARGE_FILE_BYTES and not container.is_compressed:
            self._verified.add(sound)
        return data


def _check(place: AudioPlace, data: bytes | memoryview) -> None:
    if xxhash.xxh3_64_intdigest(data) != place.checksum:
        raise DamagedError("its bytes fail their checksum, so the shard is damaged or was replaced")
