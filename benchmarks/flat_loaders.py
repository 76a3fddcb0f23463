"""Peers that map one flat file of tokens: a bare np.memmap loop, and Megatron's GPTDataset."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import obstore
import torch
from megatron.core.datasets import helpers  # noqa: F401  Loaded here, so that it is not timed.
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.core.datasets.utils import Split

from benchmarks.corpus import BATCH_SIZE, SEQ_LEN, VOCABULARY

DOWNLOAD_THREADS, DOWNLOAD_BYTES = 8, 32 << 20


def on_disk(url, cache):
    """Files can be mapped only once they are downloaded. obstore does so faster than s3fs."""
    if "://" not in url:
        return url
    store = obstore.store.from_url(url, client_options={"allow_http": True})

    def download(name, start, end):
        with open(f"{cache}/{name}", "r+b", buffering=0) as file:
            file.seek(start)
            for chunk in store.get(name, options={"range": (start, end)}).stream(1 << 20):
                file.write(chunk)

    with ThreadPoolExecutor(DOWNLOAD_THREADS) as pool:
        pieces = []
        for found in store.list().collect():
            name, size = found["path"], found["size"]
            Path(cache, name).touch()
            pieces += [
                pool.submit(download, name, start, min(start + DOWNLOAD_BYTES, size))
                for start in range(0, size, DOWNLOAD_BYTES)
            ]
        for piece in pieces:
            piece.result()
    return cache


def write_flat(documents, folder, shard_documents):
    with open(f"{folder}/tokens.bin", "wb", buffering=1 << 20) as file:
        file.writelines(documents)


class _RandomRows(torch.utils.data.Dataset):
    """Batches as nanoGPT draws them: rows from random places of one file, so some overlap."""

    def __init__(self, path):
        # Mapped once, and as a plain array: np.memmap's own slices are slow.
        self.tokens = np.asarray(np.memmap(path, np.uint16, "r"))
        places = len(self.tokens) - SEQ_LEN
        shape = (len(self.tokens) // (BATCH_SIZE * SEQ_LEN), BATCH_SIZE)
        self.starts = np.random.default_rng(0).integers(places, size=shape).tolist()

    def __len__(self):
        return len(self.starts)

    def __getitem__(self, number):
        rows = np.array([self.tokens[at : at + SEQ_LEN + 1] for at in self.starts[number]])
        ids, labels = rows[:, :-1].astype(np.int64), rows[:, 1:].astype(np.int64)
        return {"input_ids": torch.from_numpy(ids), "labels": torch.from_numpy(labels)}


def read_memmap(url, workers, cache):
    batches = _RandomRows(f"{on_disk(url, cache)}/tokens.bin")
    if not workers:
        return batches
    return torch.utils.data.DataLoader(batches, batch_size=None, num_workers=workers)


def write_megatron(documents, folder, shard_documents):
    """Each document ends in an id of its own, which is how Megatron finds boundaries."""
    builder = IndexedDatasetBuilder(f"{folder}/tokens.bin", np.uint16)
    end = np.array([VOCABULARY], np.uint16)
    for tokens in documents:
        builder.add_document(np.concatenate([tokens, end]), [len(tokens) + 1])
    builder.finalize(f"{folder}/tokens.idx")


def megatron_loader(reset_positions):
    """Its own S3 reader keeps one chunk of the file, so shuffled reads are faster from a copy."""

    def read(url, workers, cache):
        prefix = f"{on_disk(url, cache)}/tokens"
        config = GPTDatasetConfig(
            random_seed=0,
            sequence_length=SEQ_LEN,
            blend=([prefix], None),
            split="1,0,0",
            path_to_cache=cache,
            tokenizer=SimpleNamespace(
                eod=VOCABULARY, vocab_size=VOCABULARY + 1, unique_identifiers={}
            ),
            reset_position_ids=reset_positions,
            reset_attention_mask=False,
            eod_mask_loss=False,
            create_attention_mask=False,  # By default, 4096 x 4096 for each row.
        )
        stored = GPTDataset.build_low_level_dataset(prefix, config)
        documents = np.arange(len(stored), dtype=np.int32)
        rows = GPTDataset(stored, prefix, documents, None, Split.train, config)
        loader = torch.utils.data.DataLoader(rows, batch_size=BATCH_SIZE, num_workers=workers)
        return ({"input_ids": batch["tokens"], **batch} for batch in loader)

    return read
