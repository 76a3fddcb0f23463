"""Lossless compression of bf16 files, on any URL. docs/bf16.md describes it."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenstream.arguments import parse_size, whole_number
from tokenstream.errors import DamagedError, DataError, ExistsError, NotFoundError
from tokenstream.formats.bf16 import container, safetensors
from tokenstream.formats.bf16.profile import HEADS, Profile, count_heads
from tokenstream.formats.chunks import ChunkReader
from tokenstream.formats.compression import compression_of
from tokenstream.runtime.progress import progress_bar
from tokenstream.runtime.threads import prefetch_map, usable_cores
from tokenstream.storage import FileInfo, Storage, expand, urls

__all__ = ["Sizes", "Training", "compress", "decompress", "train"]

_Url = str | os.PathLike[str]
_Span = tuple[str, int, int]

_log = logging.getLogger("tokenstream")

_MAX_DEFAULT_THREADS = 8
_MAX_PROFILE_SIZE = 1 << 20
_SAMPLE_SIZE = 1 << 20
# What lies beside tensors in a model or feature folder, and would spoil the counts.
_NOT_RAW_SUFFIXES = (
    *(".csv", ".jinja", ".jpg", ".json", ".jsonl", ".log", ".md", ".model", ".png", ".py"),
    *(".txt", ".yaml", ".yml", ".gguf", ".h5", ".msgpack", ".onnx", ".parquet", ".tar", "LICENSE"),
)
_NOT_RAW_STARTS = (container.MAGIC, b"\x93NUMPY")
_NOT_RAW_COMPRESSIONS = ("zip", "zstd")  # Raw values can start as gzip does.


@dataclass(frozen=True)
class Training:
    """What `train` read and wrote."""

    files: int
    corpus_bytes: int
    profile_bytes: int
    digest: str


@dataclass(frozen=True)
class Sizes:
    """A file's size in both forms, and that of the profile which it needs (0 in the fast mode)."""

    original_bytes: int
    compressed_bytes: int
    profile_bytes: int

    @property
    def ratio(self) -> float:
        """Compressed over original, without the profile. 1 for an empty original."""
        return self.compressed_bytes / self.original_bytes if self.original_bytes else 1.0


def train(
    corpus: _Url | Sequence[_Url],
    output: _Url,
    *,
    cap_bytes: int | str = "4GiB",
    overwrite: bool = False,
    progress: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Training:
    """Fit a profile to raw bf16 and safetensors files: a folder, a file, a glob or a list.

    Of a corpus larger than `cap_bytes`, pieces are read at even intervals.
    """
    cap = whole_number(parse_size(cap_bytes, "cap_bytes"), "cap_bytes", 2)
    storage = Storage(storage_options)
    output = _check_output(storage, output, overwrite)
    given = [corpus] if isinstance(corpus, str | os.PathLike) else corpus
    sources = [urls.normalize(source) for source in given]
    pieces = _sample([span for source in sources for span in _spans(storage, source)], cap)
    if not pieces:
        raise DataError(
            f"There are no bf16 values in {', '.join(map(urls.redact, sources)) or 'no files'}. "
            "A corpus is files of raw little-endian bf16, or safetensors files with BF16 tensors."
        )
    total = sum(end - start for _, start, end in pieces)
    counts = np.zeros(HEADS, np.int64)
    fetched = prefetch_map(lambda piece: storage.read_range(*piece), pieces, threads=8)
    with closing(fetched), progress_bar("Training", total, show=progress) as advance:
        for data in fetched:
            counts += count_heads(data)
            advance(len(data))
    profile = Profile.fit(counts)
    text = profile.to_json()
    storage.write(output, text)
    return Training(len({url for url, _, _ in pieces}), total, len(text), profile.digest)


def compress(
    input: _Url,
    output: _Url,
    *,
    pretrained: _Url | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    progress: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Sizes:
    """Compress a file with the profile at `pretrained`, or in the fast mode without one."""
    storage, threads = Storage(storage_options), _thread_count(threads)
    source = _find(storage, input)
    output = _check_output(storage, output, overwrite)
    profile, profile_bytes = _load_profile(storage, pretrained)

    def encode(chunk: tuple[int, bytes]) -> tuple[int, list[bytes | memoryview]]:
        offset, data = chunk
        return len(data), container.encode_chunk(data, offset, profile)

    with (
        closing(storage.stream(source.url)) as stream,
        closing(prefetch_map(encode, _cut(ChunkReader(stream), source), threads=threads)) as chunks,
        progress_bar("Compressing", source.size, show=progress) as advance,
        storage.create(output) as file,
    ):
        header = container.Header(source.size, profile.digest if profile else None).to_bytes()
        file.write(header)
        written = len(header)
        for size, parts in chunks:
            for part in parts:
                file.write(part)
                written += len(part)
            advance(size)
    return Sizes(source.size, written, profile_bytes)


def decompress(
    input: _Url,
    output: _Url,
    *,
    pretrained: _Url | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    progress: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Sizes:
    """Restore a file bit for bit. `output` appears only once every checksum has matched."""
    storage, threads = Storage(storage_options), _thread_count(threads)
    source = _find(storage, input)
    output = _check_output(storage, output, overwrite)
    profile, profile_bytes = _load_profile(storage, pretrained)
    label = urls.redact(source.url)

    def decode(chunk: container.Chunk) -> memoryview:
        out = np.empty(chunk.size, np.uint8).data
        container.decode_chunk(chunk, out, profile, label)
        return out

    with closing(storage.stream(source.url)) as stream:
        reader = ChunkReader(stream)
        header = container.read_header(reader.read, profile, label)
        chunks = container.read_chunks(reader.read, header, label)
        with (
            closing(prefetch_map(decode, chunks, threads=threads)) as decoded,
            progress_bar("Decompressing", header.size, show=progress) as advance,
            storage.create(output) as file,
        ):
            for data in decoded:
                file.write(data)
                advance(len(data))
    return Sizes(header.size, reader.position, profile_bytes if header.digest else 0)


def _thread_count(threads: int | None) -> int:
    if threads is None:
        return min(usable_cores(), _MAX_DEFAULT_THREADS)
    return whole_number(threads, "threads", 1)


def _find(storage: Storage, url: _Url, what: str = "input") -> FileInfo:
    url = urls.normalize(url)
    if not (info := storage.stat(url)):
        raise NotFoundError(f"The {what} {urls.redact(url)} does not exist, or is not a file.")
    return info


def _check_output(storage: Storage, url: _Url, overwrite: bool) -> str:
    url = urls.normalize(url)
    if not overwrite and storage.stat(url):
        raise ExistsError(
            f"{urls.redact(url)} already exists. To replace it, give --overwrite (overwrite=True)."
        )
    return url


def _load_profile(storage: Storage, url: _Url | None) -> tuple[Profile | None, int]:
    if url is None:
        return None, 0
    info = _find(storage, url, "bf16 profile")
    # A data file given here by mistake may be far too large to read.
    data = storage.read(info.url) if info.size <= _MAX_PROFILE_SIZE else b""
    return Profile.from_json(data, urls.redact(info.url)), len(data)


def _cut(reader: ChunkReader, source: FileInfo) -> Iterator[tuple[int, bytes]]:
    """The file's chunks and their offsets."""
    for offset in range(0, source.size, container.CHUNK_SIZE):
        yield offset, reader.read(min(container.CHUNK_SIZE, source.size - offset))
    if reader.position != source.size or reader.read(1):
        raise DamagedError(
            f"{urls.redact(source.url)} does not have the {source.size:,} bytes that it reported. "
            "Give a finished file, not a pipe or a file that is being written."
        )


def _spans(storage: Storage, source: str) -> Iterator[_Span]:
    """The stretches of bf16 in a file, folder or glob."""
    if expand.is_glob(source):  # Unlike in other tools, a pattern may ask for hidden files.
        kind, files = "glob", storage.glob(source)
    else:
        kind, files = expand.files_at(storage, source)
    if not files:
        raise NotFoundError(f"The corpus {urls.redact(source)} does not exist, or has no files.")

    def find(file: FileInfo) -> list[tuple[int, int]] | None:
        if kind != "file" and urls.name(file.url).endswith(_NOT_RAW_SUFFIXES):
            return None
        return _spans_in_file(storage, file)

    passed_over = []
    with closing(prefetch_map(find, files, threads=8)) as found:
        for file, spans in zip(files, found, strict=True):
            if spans is None:
                passed_over.append(urls.name(file.url))
            yield from ((file.url, start, end) for start, end in spans or ())
    if passed_over:
        names = ", ".join(passed_over[:5]) + (", ..." if len(passed_over) > 5 else "")
        _log.warning("Files passed over, as not bf16: %d (%s)", len(passed_over), names)


def _spans_in_file(storage: Storage, file: FileInfo) -> list[tuple[int, int]] | None:
    """None for a file of some other kind."""
    label = urls.redact(file.url)
    by_name = urls.name(file.url).endswith(".safetensors")
    start = storage.read_range(file.url, 0, min(file.size, 16)) if file.size else b""
    end = safetensors.header_end(start, file.size)
    if end and (by_name or start[safetensors.PREFIX_SIZE :].startswith(b'{"')):
        header = storage.read_range(file.url, 0, end)
        return sorted(safetensors.bf16_spans(header, file.size, label).values()) or None
    if by_name:
        raise safetensors.damaged(label, "it does not start with a whole header")
    if start.startswith(_NOT_RAW_STARTS) or compression_of(start) in _NOT_RAW_COMPRESSIONS:
        return None
    return [(0, file.size)]


def _sample(spans: list[_Span], cap: int) -> list[_Span]:
    """Evenly spaced pieces of whole values, up to `cap` bytes in all."""
    spans = [(url, start, end - (end - start) % 2) for url, start, end in spans]
    total = sum(end - start for _, start, end in spans)
    cap -= cap % 2
    pieces, seen, taken = [], 0, 0
    for url, first, end in spans:
        for start in range(first, end, _SAMPLE_SIZE):
            size = min(_SAMPLE_SIZE, end - start)
            seen += size
            if taken * total < seen * cap:
                size = min(size, cap - taken)
                pieces.append((url, start, start + size))
                taken += size
    return pieces
