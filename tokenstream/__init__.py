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
    from tokenstream.catalog.source import Mix, Source
    from tokenstream.readers.audio.batch import AudioBatch
    from tokenstream.readers.audio.dataset import AudioDataset
    from tokenstream.readers.loader import DataLoader
    from tokenstream.readers.packed.batch import PackedBatch
    from tokenstream.readers.packed.dataset import PackedDataset
    from tokenstream.readers.samples import SampleDataset
    from tokenstream.tools.convert.job import convert
    from tokenstream.tools.index import index
    from tokenstream.tools.inspect import inspect
    from tokenstream.tools.publish import publish
    from tokenstream.tools.repack.job import repack
    from tokenstream.tools.tokenize.job import tokenize
    from tokenstream.tools.verify import verify
    from tokenstream.writers.packed_json import PackedJsonWriter, pack_sequences
    from tokenstream.writers.shards import ShardWriter
    from tokenstream.writers.speech.token_files import (
        gather_tokens,
        load_tokens,
        save_tokens,
        token_shard_url,
    )
    from tokenstream.writers.speech.video_shards import CodecShardWriter

# Imported on first use, so that `import tokenstream` and the CLI load no torch.
_HOMES = {
    "AudioBatch": "readers.audio.batch",
    "AudioDataset": "readers.audio.dataset",
    "CodecShardWriter": "writers.speech.video_shards",
    "DataLoader": "readers.loader",
    "Mix": "catalog.source",
    "PackedBatch": "readers.packed.batch",
    "PackedDataset": "readers.packed.dataset",
    "PackedJsonWriter": "writers.packed_json",
    "SampleDataset": "readers.samples",
    "ShardWriter": "writers.shards",
    "Source": "catalog.source",
    "convert": "tools.convert.job",
    "gather_tokens": "writers.speech.token_files",
    "index": "tools.index",
    "inspect": "tools.inspect",
    "load_tokens": "writers.speech.token_files",
    "pack_sequences": "writers.packed_json",
    "publish": "tools.publish",
    "repack": "tools.repack.job",
    "save_tokens": "writers.speech.token_files",
    "token_shard_url": "writers.speech.token_files",
    "tokenize": "tools.tokenize.job",
    "verify": "tools.verify",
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
