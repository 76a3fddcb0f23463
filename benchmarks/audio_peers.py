"""The peers of the audio benchmark, and how any loader is timed. Runs in both environments."""

import io
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import soundfile
import torch
import webdataset

from benchmarks.isolation import cpu_seconds

try:  # Loaded here, so that its time is not counted.
    import lhotse
    import lhotse.dataset
except ModuleNotFoundError as error:
    if error.name != "lhotse":
        raise
    lhotse = None

RATE = 16_000
BATCH_SECONDS = 300


def time_epoch(make_batches) -> dict:
    """One epoch of (audio, lengths) pairs, from making the loader."""
    cpu, started = cpu_seconds(), time.perf_counter()
    first, samples, padded, clips = None, 0, 0, 0
    for audio, lengths in make_batches():
        now = time.perf_counter() - started
        first = first or now
        samples, padded = samples + int(lengths.sum()), padded + audio.numel()
        clips += len(lengths)
    return {
        "seconds": now,
        "first_seconds": first,
        "cpu_seconds": cpu_seconds() - cpu,
        "clips": clips,
        "samples": samples,
        "padding": 1 - samples / padded,
    }


def _decode(sample: dict) -> torch.Tensor:
    return torch.from_numpy(soundfile.read(io.BytesIO(sample["flac"]), dtype="float32")[0])


def _sorted_batches(clips: Iterable[torch.Tensor]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """webdataset has no bucketing, so it gets the usual one: sort a few hundred clips, then cut."""

    def cut(pool: list[torch.Tensor]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        pool.sort(key=len, reverse=True)
        while pool:
            size = BATCH_SECONDS * RATE // len(pool[0])
            batch, pool = pool[:size], pool[size:]
            lengths = torch.tensor([len(clip) for clip in batch])
            yield torch.nn.utils.rnn.pad_sequence(batch, batch_first=True), lengths

    pool = []
    for clip in clips:
        pool.append(clip)
        if len(pool) == 500:
            yield from cut(pool)
            pool = []
    yield from cut(pool)


def read_webdataset(folder: str, workers: int) -> dict:
    def batches():
        tars = sorted(map(str, Path(folder).glob("*.tar")))
        data = webdataset.WebDataset(tars, shardshuffle=len(tars), seed=0)
        data = data.shuffle(500).map(_decode).compose(_sorted_batches)
        return torch.utils.data.DataLoader(data, batch_size=None, num_workers=workers)

    return time_epoch(batches)


class _LhotseAudio(torch.utils.data.Dataset):
    def __getitem__(self, cuts):
        return lhotse.dataset.collation.collate_audio(cuts)


def read_lhotse(folder: str, workers: int) -> dict:
    def batches():
        cuts = lhotse.CutSet.from_shar(
            in_dir=folder, split_for_dataloading=True, shuffle_shards=True
        )
        sampler = lhotse.dataset.DynamicBucketingSampler(
            cuts, max_duration=BATCH_SECONDS, num_buckets=30, shuffle=True, rank=0, world_size=1
        )
        data = lhotse.dataset.IterableDatasetWrapper(_LhotseAudio(), sampler)
        return torch.utils.data.DataLoader(data, batch_size=None, num_workers=workers)

    return time_epoch(batches)
