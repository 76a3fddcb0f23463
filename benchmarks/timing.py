"""How one pass of any writer or loader is timed. Runs in both environments."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import s3fs
import torch

from benchmarks import plain
from benchmarks.corpus import VOCABULARY, Corpus
from benchmarks.isolation import cpu_seconds

# The whole corpus is cut into this many shards, so that two workers have equal work.
SHARDS = 8
_PART_SHARD_TOKENS = 7_500_000
_FEED_DOCUMENTS = 1000

Writer = Callable[[Iterable[np.ndarray], str, int], object]  # documents, folder, documents a shard
Loader = Callable[[str, int, str], Iterable[Mapping]]  # URL, workers, an empty cache folder


def time_writer(
    writer: Writer, corpus: str, folder: str, seconds: float | None = None, part: int | None = None
) -> dict:
    """The writer gets the first `part` tokens, or all, but no more documents after `seconds`."""
    documents = list(Corpus.load(Path(corpus)).head(part).documents())
    shard_documents = -(-len(documents) // (part // _PART_SHARD_TOKENS if part else SHARDS))
    given = 0

    def feed() -> Iterator[np.ndarray]:
        nonlocal given
        while given < len(documents):
            yield from documents[given : given + _FEED_DOCUMENTS]
            given += _FEED_DOCUMENTS
            if seconds and time.perf_counter() - started > seconds:
                return

    shutil.rmtree(folder, ignore_errors=True)
    os.makedirs(folder)
    cpu, started = cpu_seconds(), time.perf_counter()
    writer(feed(), folder, shard_documents)
    return {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": cpu_seconds() - cpu,
        "tokens": sum(map(len, documents[:given])),
        "bytes": sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file()),
    }


def time_loader(
    loader: Loader,
    url: str,
    workers: int = 0,
    seconds: float | None = None,
    check_against: str | None = None,
    check_tokens: int | None = None,
    cache: str | None = None,
) -> dict:
    """One epoch, from making the loader, cut short `seconds` after the first batch.

    `check_against` names the corpus, whose count of each id is compared with what arrives.
    `check_tokens` is how much of it was stored.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        os.environ["TOKENSTREAM_CACHE"] = cache or empty
        counts = np.zeros(VOCABULARY, np.int64)
        tokens, first_seconds, finished = 0, None, True
        cpu, started = cpu_seconds(), time.perf_counter()
        batches = iter(loader(url, workers, cache or empty))
        for batch in batches:
            now = time.perf_counter() - started
            tokens += batch["input_ids"].numel()
            if first_seconds is None:
                first_seconds, first_tokens, first_cpu = now, tokens, cpu_seconds() - cpu
            if check_against:
                ids = batch["input_ids"].numpy().ravel()
                counts += np.bincount(ids, minlength=VOCABULARY)[:VOCABULARY]  # Not an added EOS.
            if seconds and now > first_seconds + seconds:
                finished = False
                break
        result = {
            "seconds": now,  # To the last batch: some loaders are slow to shut down.
            "cpu_seconds": cpu_seconds() - cpu,
            "first_seconds": first_seconds,
            "first_cpu_seconds": first_cpu,
            "first_tokens": first_tokens,
            "tokens": tokens,
            "finished": finished,
        }
        del batches
    if check_against:
        expected = Corpus.load(Path(check_against)).head(check_tokens).counts()
        excess = (counts - expected)[1:]  # Id 0 is also padding.
        result["missing"] = int(-excess[excess < 0].sum()) / int(expected[1:].sum())
        result["repeated"] = int(excess[excess > 0].sum()) / int(expected[1:].sum())
    return result


class _Packed(torch.utils.data.IterableDataset):
    def __init__(self, documents: Callable[[], Iterable[np.ndarray]]) -> None:
        self.documents = documents

    def __iter__(self) -> Iterator[dict]:
        return plain.pack(self.documents())


def packed(documents: Callable[[], Iterable[np.ndarray]], workers: int) -> Iterable[dict]:
    """Batches from a loader with no packer. `documents` gives the calling worker's share."""
    if not workers:
        return plain.pack(documents())
    return torch.utils.data.DataLoader(_Packed(documents), batch_size=None, num_workers=workers)


def list_files(url: str, suffix: str) -> list[str]:
    if "://" not in url:
        return sorted(map(str, Path(url).glob(f"*{suffix}")))
    names = s3fs.S3FileSystem().ls(url)
    return sorted(f"s3://{name}" for name in names if name.endswith(suffix))
