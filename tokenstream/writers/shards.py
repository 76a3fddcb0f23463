"""The writer of data sets."""

import os
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any

from tokenstream.arguments import whole_number
from tokenstream.formats.bf16.container import Profile
from tokenstream.formats.samples.encode import (
    TOKENS,
    Bf16Mode,
    EncodedSample,
    encode_sample,
    encode_tokens,
)
from tokenstream.storage import Storage, urls
from tokenstream.writers.folder import Folder
from tokenstream.writers.series import DEFAULT_LEVEL, ShardSeries, State, StoredShard


class ShardWriter:
    """Writes samples to shards under `url`, with their indexes and, on `close`, the manifest.

    Until then, and for good if the `with` block raises, the folder reads as unfinished.

    Args:
        url: A folder, or a prefix on any fsspec URL.
        format: "tar.zst" or "tar".
        shard_size: The stored size at which a shard ends, in bytes or as text such as "256MB".
        level: The zstd level.
        overwrite: Remove a data set that is already there, before writing begins.
        on_shard: Gets each shard's `url`, `size` and `keys` once it is safely stored. It is called
            in order, on the caller's thread, from within a later `write` or `close`.
        tokenizer: A name to record in the manifest.
        eos_id: The id that readers put after each document, unless told otherwise.
        bos_id: Likewise, before each document.
        bf16: How to store bf16 tensors: "plain", "fast", or the URL of a profile to code them with.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        format: str = "tar.zst",
        shard_size: int | str = "256MB",
        level: int = DEFAULT_LEVEL,
        overwrite: bool = False,
        on_shard: Callable[[StoredShard], object] | None = None,
        tokenizer: str | None = None,
        eos_id: int | None = None,
        bos_id: int | None = None,
        bf16: str | os.PathLike[str] = "plain",
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        storage = Storage(storage_options)
        url = urls.normalize(url)
        if tokenizer is not None and not isinstance(tokenizer, str | os.PathLike):
            raise TypeError(f"tokenizer must be a name to record, not a {type(tokenizer).__name__}")
        self._info: dict[str, Any] = {
            "tokenizer": None if tokenizer is None else os.fspath(tokenizer),
            "eos_id": None if eos_id is None else whole_number(eos_id, "eos_id"),
            "bos_id": None if bos_id is None else whole_number(bos_id, "bos_id"),
        }
        self._bf16: Bf16Mode = os.fspath(bf16)
        if bf16 not in ("plain", "fast"):
            profile_url = urls.normalize(bf16)
            self._bf16 = Profile.from_json(storage.read(profile_url), urls.redact(profile_url))
            self._info["bf16_profile"] = self._bf16.to_json().decode()
        self._series = ShardSeries(
            storage,
            url,
            lambda number: f"shard-{number:05d}.{format}",
            format=format,
            shard_size=shard_size,
            level=level,
            on_shard=on_shard,
            on_failure=self._release_if_empty,
        )
        self._folder = Folder(storage, url)
        self._folder.claim(overwrite=overwrite)
        self._count = 0

    def write_tokens(
        self,
        ids: Any,
        *,
        key: str | None = None,
        loss_mask: Any = None,
        meta: Mapping[str, Any] | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        """Write one document as `<key>.npz`, in the narrowest dtype that holds its ids.

        Args:
            ids: A list, array or tensor of integers, with time on the last axis.
            key: By default, the sample's number.
            loss_mask: 1 for each token to learn, else 0.
            meta: Plain data. `where` and `split` can use its numbers and short strings.
            extras: Arrays or tensors by name, each with one entry for each token on its first axis.
        """
        key = f"{self._count:09d}" if key is None else key
        self._add(
            encode_tokens(key, ids, loss_mask=loss_mask, meta=meta, extras=extras, bf16=self._bf16)
        )
        self._info["field"] = TOKENS

    def write(self, sample: Mapping[str, Any]) -> None:
        """Write any WebDataset sample: a `__key__`, and a value for each extension."""
        self._add(encode_sample(sample, bf16=self._bf16))

    def next_shard(self) -> None:
        """End the current shard here, whatever its size."""
        self._series.next_shard()

    def close(self) -> None:
        """Store what remains, and write the manifest that makes the data set readable."""
        if self._series.state is State.CLOSED:
            return
        with self._series.stopping_on_error():
            self._series.flush()
            self._folder.finish(self._series.entries, self._info)
        self._series.close()

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.close()
        else:
            self._series.stop(State.FAILED)

    def _add(self, sample: EncodedSample) -> None:
        self._series.add(sample)
        self._count += 1

    def _release_if_empty(self) -> None:
        if not self._series.entries:
            self._folder.release()
