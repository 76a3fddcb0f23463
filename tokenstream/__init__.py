"""A streaming dataloader for PyTorch, on standard tar shards, with exact elastic resume."""

import importlib
from typing import TYPE_CHECKING, Any

from tokenstream._version import __version__ as __version__
from tokenstream.errors import (
    DamagedError,
    DataError,
    ExistsError,
    NotFoundError,
    StateError,
    StorageError,
    TokenstreamError,
    VersionError,
)

if TYPE_CHECKING:
    from tokenstream.catalog.indexing import index
    from tokenstream.catalog.inspection import inspect
    from tokenstream.catalog.source import Mix, Source
    from tokenstream.catalog.verification import verify
    from tokenstream.readers.audio import AudioDataset
    from tokenstream.readers.audio_batch import AudioBatch
    from tokenstream.readers.batch import PackedBatch
    from tokenstream.readers.loader import DataLoader
    from tokenstream.readers.packed import PackedDataset
    from tokenstream.readers.samples import SampleDataset
    from tokenstream.storage.publish import publish
    from tokenstream.writers.codec import CodecShardWriter
    from tokenstream.writers.convert import convert
    from tokenstream.writers.packed_json import PackedJsonWriter, pack_sequences
    from tokenstream.writers.repack import repack
    from tokenstream.writers.shards import ShardWriter
    from tokenstream.writers.token_files import (
        gather_tokens,
        load_tokens,
        save_tokens,
        token_shard_url,
    )
    from tokenstream.writers.tokenize import tokenize

# Imported on first use, so that `import tokenstream` and the CLI load no torch.
_HOMES = {
    "AudioBatch": "readers.audio_batch",
    "AudioDataset": "readers.audio",
    "CodecShardWriter": "writers.codec",
    "DataLoader": "readers.loader",
    "Mix": "catalog.source",
    "PackedBatch": "readers.batch",
    "PackedDataset": "readers.packed",
    "PackedJsonWriter": "writers.packed_json",
    "SampleDataset": "readers.samples",
    "ShardWriter": "writers.shards",
    "Source": "catalog.source",
    "convert": "writers.convert",
    "gather_tokens": "writers.token_files",
    "index": "catalog.indexing",
    "inspect": "catalog.inspection",
    "load_tokens": "writers.token_files",
    "pack_sequences": "writers.packed_json",
    "publish": "storage.publish",
    "repack": "writers.repack",
    "save_tokens": "writers.token_files",
    "token_shard_url": "writers.token_files",
    "tokenize": "writers.tokenize",
    "verify": "catalog.verification",
}

__all__ = [
    "AudioBatch",
    "AudioDataset",
    "CodecShardWriter",
    "DamagedError",
    "DataError",
    "DataLoader",
    "ExistsError",
    "Mix",
    "NotFoundError",
    "PackedBatch",
    "PackedDataset",
    "PackedJsonWriter",
    "SampleDataset",
    "ShardWriter",
    "Source",
    "StateError",
    "StorageError",
    "TokenstreamError",
    "VersionError",
    "convert",
    "gather_tokens",
    "index",
    "inspect",
    "load_tokens",
    "pack_sequences",
    "publish",
    "repack",
    "save_tokens",
    "token_shard_url",
    "tokenize",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name == "bf16":
        return importlib.import_module("tokenstream.bf16")
    if name not in _HOMES:
        raise AttributeError(f"module 'tokenstream' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"tokenstream.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
