"""What a repack's workers do: list the audio in tars and loose files, and copy it by offset."""

from __future__ import annotations

import io
import tarfile
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import IO, NamedTuple

import xxhash

from tokenstream.audio.decode import measure
from tokenstream.errors import DamagedError, NotFoundError
from tokenstream.formats import audio, compression, tar
from tokenstream.formats.chunks import ChunkReader
from tokenstream.formats.samples.describe import SampleInfo
from tokenstream.formats.samples.encode import EncodedSample
from tokenstream.formats.samples.keys import is_passed_over
from tokenstream.runtime.threads import prefetch_map
from tokenstream.storage import Storage, urls

_REQUEST_BYTES = 8 << 20
_LARGEST_GAP_BYTES = 256 << 10
_FINGERPRINT_BYTES = 4096
_READ_THREADS = 4
_LOOSE_THREADS = 16


class Recording(NamedTuple):
    """A member of a tar, or a loose file. `offset` counts uncompressed bytes."""

    name: str
    offset: int
    size: int
    extension: str | None
    seconds: float | None
    fault: str | None = None
    fingerprint: int = 0  # of some of its bytes


class Contents(NamedTuple):
    """What one tar holds, or a number of loose files."""

    recordings: list[Recording]
    compressed: bool = False
    fault: str | None = None  # why a tar's list may be incomplete


class Copy(NamedTuple):
    """Bytes to copy, and the name of the member that they become."""

    url: str
    compressed: bool
    offset: int
    size: int
    name: str


def list_audio(storage: Storage, source: str | Sequence[str]) -> Contents:
    """The audio in one tar, or in a number of loose files."""
    if not isinstance(source, str):
        threads = 1 if all(map(urls.is_local, source)) else _LOOSE_THREADS
        return Contents(
            list(prefetch_map(lambda url: _loose(storage, url), source, threads=threads))
        )
    try:
        if urls.is_local(source):
            with storage.open(source) as file:
                if tar.is_header(file.read(tar.RECORD)):
                    return _list_by_seeking(file)
        return _list_by_streaming(storage, source)
    except NotFoundError:
        return Contents([], fault="the tar does not exist")


def _list_by_seeking(file: IO[bytes]) -> Contents:
    """Reads headers only, and carries on past damaged ones."""
    tar_size = file.seek(0, io.SEEK_END)
    file.seek(0)
    found: dict[str, Recording] = {}
    recordings = []
    try:
        with tarfile.open(fileobj=file, mode="r:", ignore_zeros=True) as archive:
            for member in archive:
                name, offset, size = member.name, member.offset_data, member.size
                if is_passed_over(name):
                    continue
                if member.islnk() and member.linkname in found:
                    recordings.append(found[member.linkname]._replace(name=name))
                elif offset + size > tar_size:
                    fault = f"the tar ends after {tar_size - offset:,} of its {size:,} bytes"
                    recordings.append(Recording(name, offset, size, None, None, fault))
                elif member.isreg() and not member.issparse():
                    found[name] = _probe(name, offset, size, archive.extractfile(member))
                    recordings.append(found[name])
    except tarfile.TarError as error:
        return Contents(recordings, fault=f"the tar is cut short or damaged ({error})")
    return Contents(recordings)


def _list_by_streaming(storage: Storage, url: str) -> Contents:
    recordings = []
    kind, chunks = compression.sniff(storage.stream(url), urls.redact(url))
    try:
        plain = compression.decompress_stream(chunks, kind, "the tar")
        for name, data, offset, member_kind in tar.read_members(plain, "the tar"):
            if member_kind == "file" and not is_passed_over(name):
                recordings.append(_probe(name, offset, len(data), io.BytesIO(data)))
    except DamagedError as error:
        return Contents(recordings, kind != "tar", error.cause or str(error))
    return Contents(recordings, kind != "tar")


def _loose(storage: Storage, url: str) -> Recording:
    try:
        with storage.open(url) if urls.is_local(url) else io.BytesIO(storage.read(url)) as file:
            return _probe(url, 0, file.seek(0, io.SEEK_END), file)
    except NotFoundError:
        return Recording(url, 0, 0, None, None, "the file does not exist")


def _probe(name: str, offset: int, size: int, file: IO[bytes] | None) -> Recording:
    if not size or file is None:
        return Recording(name, offset, size, None, None, "the file is empty")
    extension, seconds = audio.true_extension(file), _seconds(file)
    stated = name.rpartition(".")[2].lower()
    if extension is None and seconds is not None and stated.isascii() and stated.isalnum():
        extension = stated
    fault = None
    if extension is None:
        fault = "the file is not audio of a known kind"
    elif seconds is None and extension == "wav":
        fault = "the file's header is cut short or damaged"
    file.seek(max(0, size - _FINGERPRINT_BYTES) // 2)  # Both ends are often silence.
    fingerprint = xxhash.xxh3_64_intdigest(file.read(_FINGERPRINT_BYTES), seed=size)
    return Recording(name, offset, size, extension, seconds, fault, fingerprint)


def _seconds(file: IO[bytes]) -> float | None:
    try:
        return measure(file)
    except ImportError:  # Copying needs no decoder, where the manifest has the duration.
        return None


def tar_size(copies: Sequence[Copy]) -> int:
    sizes = (len(tar.header(copy.name, copy.size)) + copy.size for copy in copies)
    return sum(size + -size % tar.RECORD for size in sizes) + len(tar.END)


def read_samples(storage: Storage, copies: Sequence[Copy]) -> Iterator[EncodedSample]:
    """Each as a tar member. No index is made of them, so they are not described."""
    for copy, data in zip(copies, _read(storage, copies), strict=True):
        member = b"".join((tar.header(copy.name, copy.size), data, tar.padding(copy.size)))
        key = copy.name.partition(".")[0]
        yield EncodedSample(member, SampleInfo(key, members=(), meta=None, payload=copy.size))


def _read(storage: Storage, copies: Sequence[Copy]) -> Iterator[bytes | memoryview]:
    def fetch(near: list[Copy]) -> list[memoryview]:
        url, start = near[0].url, near[0].offset
        data = memoryview(storage.read_range(url, start, near[-1].offset + near[-1].size))
        return [data[copy.offset - start :][: copy.size] for copy in near]

    for compressed, alike in groupby(copies, lambda copy: copy.compressed):
        if compressed:
            for url, its_copies in groupby(alike, lambda copy: copy.url):
                yield from _read_compressed(storage, url, list(its_copies))
        else:
            for parts in prefetch_map(fetch, _neighbours(list(alike)), threads=_READ_THREADS):
                yield from parts


def _neighbours(copies: list[Copy]) -> Iterator[list[Copy]]:
    """Groups that are worth one request."""
    near = [copies[0]]
    for copy in copies[1:]:
        gap = copy.offset - near[-1].offset - near[-1].size
        reach = copy.offset + copy.size - near[0].offset
        if copy.url != near[0].url or not 0 <= gap <= _LARGEST_GAP_BYTES or reach > _REQUEST_BYTES:
            yield near
            near = []
        near.append(copy)
    yield near


def _read_compressed(storage: Storage, url: str, copies: list[Copy]) -> Iterator[bytes]:
    label = urls.redact(url)
    stream = None
    for copy in copies:
        if stream is None or copy.offset < stream.position:
            kind, chunks = compression.sniff(storage.stream(url), label)
            stream = ChunkReader(compression.decompress_stream(chunks, kind, label))
        stream.skip(copy.offset - stream.position)
        if len(data := stream.read(copy.size)) < copy.size:
            raise DamagedError(f"{label} became shorter during the repack. Run it again.")
        yield data
