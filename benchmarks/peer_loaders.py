"""Each peer's writer and loader, set up for speed. Runs in the peers' environment."""

import itertools
import os
from importlib.metadata import version

import datasets
import fsspec
import litdata
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import streaming
import torch
import webdataset as wds
import zephon
from litdata.streaming import Cache, downloader
from webdataset.gopen import gopen_schemes
from zephon.build_index import build_index
from zephon.io import Dataset as ZephonDataset
from zephon.work import MixtureSpec, StaticMixtureWorkSource

from benchmarks import timing
from benchmarks.corpus import BATCH_SIZE, SEQ_LEN
from benchmarks.flat_loaders import (
    megatron_loader,
    on_disk,
    read_memmap,
    write_flat,
    write_megatron,
)
from benchmarks.timing import list_files, packed

SHUFFLE_BUFFER = 4000

gopen_schemes["s3"] = lambda url, *_, **__: fsspec.open(url, "rb").open()
# LitData's fastest downloader has no option for an endpoint without TLS, as the local MinIO is.
downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True


def write_webdataset(documents, folder, shard_documents):
    """Raw bytes, which it reads much faster than npy or npz."""
    with wds.ShardWriter(f"{folder}/%05d.tar", maxcount=shard_documents, verbose=0) as writer:
        for number, tokens in enumerate(documents):
            writer.write({"__key__": f"{number:09d}", "bin": tokens.tobytes()})


def read_webdataset(url, workers, cache):
    shards = list_files(url, ".tar")
    samples = wds.WebDataset(shards, shardshuffle=len(shards), seed=0).shuffle(SHUFFLE_BUFFER)
    return packed(lambda: (np.frombuffer(sample["bin"], np.uint16) for sample in samples), workers)


def litdata_writer(**options):
    def write(documents, folder, shard_documents):
        # The writer inside `litdata.optimize`, without that function's seconds of start-up.
        cache = Cache(folder, chunk_size=shard_documents, **options)
        for number, tokens in enumerate(documents):
            cache[number] = tokens
        cache.done()
        cache.merge()

    return write


def write_litdata_blocks(documents, folder, shard_documents):
    cache = Cache(folder, chunk_bytes="16MB", item_loader=litdata.TokensLoader())
    for number, tokens in enumerate(documents):
        cache[number] = tokens
    cache.done()
    cache.merge()


def _litdata(url, cache, **options):
    remote = {"cache_dir": cache, "max_pre_download": timing.SHARDS} if "://" in url else {}
    return litdata.StreamingDataset(url, shuffle=True, drop_last=False, **remote, **options)


def read_litdata(url, workers, cache):
    dataset = _litdata(url, cache)
    return packed(lambda: dataset, workers)


def read_litdata_blocks(url, workers, cache):
    dataset = _litdata(url, cache, item_loader=litdata.TokensLoader(block_size=SEQ_LEN))
    loader = litdata.StreamingDataLoader(dataset, batch_size=BATCH_SIZE, num_workers=workers)
    return ({"input_ids": rows} for rows in loader)


def mosaic_writer(column="bytes", **options):
    """Mosaic itself is faster with bytes, and Zephon's packer needs arrays."""

    def write(documents, folder, shard_documents):
        columns = {"tokens": column}
        with streaming.MDSWriter(out=folder, columns=columns, size_limit="16mb", **options) as out:
            for tokens in documents:
                out.write({"tokens": tokens.tobytes() if column == "bytes" else tokens})

    return write


def read_mosaic(url, workers, cache):
    in_place = os.path.exists(f"{url}/shard.00000.mds")
    folders = {"local": url} if in_place else {"remote": url, "local": cache}
    dataset = streaming.StreamingDataset(**folders, shuffle=True, batch_size=64)
    return packed(lambda: (np.frombuffer(row["tokens"], np.uint16) for row in dataset), workers)


def _tables(documents, shard_documents):
    documents = iter(documents)
    while shard := list(itertools.islice(documents, shard_documents)):
        offsets = np.cumsum([0, *map(len, shard)], dtype=np.int32)
        yield pa.table({"tokens": pa.ListArray.from_arrays(offsets, np.concatenate(shard))})


def write_parquet(documents, folder, shard_documents):
    for number, table in enumerate(_tables(documents, shard_documents)):
        pq.write_table(table, f"{folder}/{number:05d}.parquet", row_group_size=2000)


def write_indexed_parquet(documents, folder, shard_documents):
    write_parquet(documents, folder, shard_documents)
    build_index("parquet", folder, progress=False)


def write_arrow(documents, folder, shard_documents):
    for number, table in enumerate(_tables(documents, shard_documents)):
        with pa.ipc.new_stream(f"{folder}/{number:05d}.arrow", table.schema) as writer:
            writer.write_table(table, max_chunksize=2000)


def _arrow_documents(dataset):
    """Whole Arrow batches, sliced here: formatting each row takes several times as long."""
    for table in dataset.iter(batch_size=1000):
        column = table["tokens"].combine_chunks()
        values = column.values.to_numpy()
        for start, end in itertools.pairwise(column.offsets.to_pylist()):
            yield values[start:end]


def _share(dataset):
    worker = torch.utils.data.get_worker_info()
    return dataset.shard(worker.num_workers, worker.id) if worker else dataset


def read_streamed_parquet(url, workers, cache):
    files = list_files(url, ".parquet")
    dataset = datasets.load_dataset(
        "parquet", data_files=files, split="train", streaming=True, cache_dir=cache
    ).with_format("arrow")
    return packed(
        lambda: _arrow_documents(_share(dataset).shuffle(seed=0, buffer_size=1000)), workers
    )


def read_mapped_arrow(url, workers, cache):
    """A `Dataset` over memory-mapped files."""
    shards = map(datasets.Dataset.from_file, list_files(on_disk(url, cache), ".arrow"))
    dataset = datasets.concatenate_datasets(list(shards)).with_format("arrow")
    return packed(
        lambda: _arrow_documents(_share(dataset).shuffle(seed=0, keep_in_memory=True)), workers
    )


class _Zephon(torch.utils.data.IterableDataset):
    """Each worker makes its own pipeline, since Zephon's S3 client hangs after a fork."""

    def __init__(self, url, workers, cache):
        self.url, self.workers, self.cache = url, workers, cache

    def __iter__(self):
        source = StaticMixtureWorkSource(
            [ZephonDataset.from_path("corpus", self.url)],
            MixtureSpec({"corpus": 1.0}),
            chunk_size=1024,
            shuffle_block_size=SHUFFLE_BUFFER,
        )
        # Large fetches and the inline runner make it several times as fast as its defaults.
        pipeline = zephon.Pipeline(source).fetch(1, max_batch=1024)
        if remote := "://" in self.url:
            pipeline = pipeline.prefetch()
        # Its labels are shifted, which takes one more token a row.
        pipeline = pipeline.pack_flat(SEQ_LEN + 1, algorithm="wrap")
        pipeline = pipeline.batch(BATCH_SIZE, drop_last=False).options(
            runner="inline",
            io_options={"cache": {"enabled": remote, "root": self.cache}},
            canonical_replicas=max(self.workers, 1),
        )
        for batch in pipeline:
            out = batch.to_training(return_labels=True, rename_fields={"positions": "position_ids"})
            yield {name: out[name] for name in ("input_ids", "labels", "position_ids")}


def read_zephon(url, workers, cache):
    batches = _Zephon(url, workers, cache)
    if not workers:
        return batches
    return torch.utils.data.DataLoader(batches, batch_size=None, num_workers=workers)


WRITERS = {
    "webdataset-tar": write_webdataset,
    "litdata-raw": litdata_writer(),
    "litdata-zstd": litdata_writer(compression="zstd"),
    "litdata-blocks": write_litdata_blocks,
    "mds-raw": mosaic_writer(),
    "mds-zstd": mosaic_writer(compression="zstd"),
    "mds-arrays": mosaic_writer("ndarray:uint16"),
    "parquet": write_indexed_parquet,
    "arrow": write_arrow,
    "memmap": write_flat,
    "megatron": write_megatron,
}
LOADERS = {
    "webdataset": read_webdataset,
    "litdata": read_litdata,
    "litdata-tokens": read_litdata_blocks,
    "mosaic": read_mosaic,
    "datasets-streamed": read_streamed_parquet,
    "datasets-mapped": read_mapped_arrow,
    "zephon": read_zephon,
    "memmap": read_memmap,
    "megatron": megatron_loader(reset_positions=False),
    "megatron-reset": megatron_loader(reset_positions=True),
}


def write(name, **arguments):
    return timing.time_writer(WRITERS[name], **arguments)


def read(name, **arguments):
    return timing.time_loader(LOADERS[name], **arguments)


def versions():
    names = ("webdataset", "litdata", "mosaicml-streaming", "datasets", "zephon", "megatron-core")
    return {"versions": {name: version(name) for name in names}}
