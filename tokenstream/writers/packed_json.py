"""Packing documents ahead of time, and storing the rows as JSON in tars.

`shard-<5 digits>.tar` holds `sample-<shard, 5 digits>-<6 digits>.json` members. Each is one row:
`{"input_ids": [...], "lengths": [...]}`. What follows the stated lengths is padding.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenstream.arguments import whole_number
from tokenstream.formats.samples.encode import dump_json, narrow_tokens, to_numpy
from tokenstream.plan.best_fit import BestFitPass, plan_windows
from tokenstream.plan.windows import PADDING, Runs
from tokenstream.writers.series import UNLIMITED, StoredShard
from tokenstream.writers.shards import ShardWriter

ROWS_PER_SHARD = 1024

_WINDOW_TOKENS = 1 << 22
_WINDOW_ROWS = 256  # Very long rows need a window of more tokens.
_WINDOW_DOCUMENTS = 1 << 16

Row = dict[str, list[int]]


def pack_sequences(
    sequences: Iterable[Any], seq_len: int, *, eos_id: int | None = 0, pad_id: int | None = None
) -> Iterator[Row]:
    """Pack token lists, arrays or tensors into rows of `seq_len`, by best-fit decreasing.

    Each row is `{"input_ids": [...], "lengths": [...]}`. The lengths are those of its documents,
    EOS included, and the rest of the row is padding. Only a document longer than a row is split. It
    holds about four million tokens at a time, so `sequences` may be endless.

    Args:
        eos_id: Follows each document. None adds nothing.
        pad_id: By default `eos_id`, or 0 without one.
    """
    seq_len = whole_number(seq_len, "seq_len", 1)
    ending = [] if eos_id is None else [whole_number(eos_id, "eos_id")]
    pad = (eos_id or 0) if pad_id is None else whole_number(pad_id, "pad_id")
    windows = _windows(iter(sequences), narrow_tokens(ending, "eos_id"), seq_len)
    return (row for window in windows for row in _rows(window, seq_len, int(pad)))


def _windows(
    sequences: Iterator[Any], ending: NDArray[Any], seq_len: int
) -> Iterator[list[NDArray[Any]]]:
    most_tokens = max(_WINDOW_TOKENS, _WINDOW_ROWS * seq_len)
    window = []
    tokens = 0
    for number, sequence in enumerate(sequences):
        # Joining also copies, so the caller may reuse its array.
        window.append(np.concatenate([_flat_tokens(sequence, str(number)), ending]))
        tokens += len(window[-1])
        if tokens >= most_tokens or len(window) >= _WINDOW_DOCUMENTS:
            yield window
            window, tokens = [], 0
    yield window


def _rows(documents: list[NDArray[Any]], seq_len: int, pad_id: int) -> Iterator[Row]:
    lengths = np.array([len(document) for document in documents], np.int64)
    one_run = Runs(np.array([lengths.sum()]), np.array([1]), np.array([0]))
    plan = BestFitPass(plan_windows(one_run, [lengths], seq_len, 1, None), seq_len, None)
    row: Row = {"input_ids": [], "lengths": []}
    for window in plan.windows(0, 0, plan.rows * seq_len):
        pieces = (column.tolist() for column in plan.arrange(window, [lengths]))
        for document, start, length in zip(*pieces, strict=True):
            if document == PADDING:
                row["input_ids"] += [pad_id] * length
            else:
                row["input_ids"] += documents[document][start : start + length].tolist()
                row["lengths"].append(length)
            if len(row["input_ids"]) == seq_len:
                yield row
                row = {"input_ids": [], "lengths": []}


def _flat_tokens(ids: Any, key: str) -> NDArray[Any]:
    tokens = narrow_tokens(ids, key)
    if tokens.size != tokens.shape[-1]:
        raise ValueError(f"Sample {key!r} has the shape {tokens.shape}, not one row of tokens")
    return tokens.reshape(-1)


def row_key(shard: int, number: int) -> str:
    return f"sample-{shard:05d}-{number:06d}"


class PackedJsonWriter:
    """Writes packed rows as JSON in `shard-<5 digits>.tar`, with indexes and a manifest.

    Args:
        rows_per_shard: How many rows make a shard.
        tokenizer: A name to record in the manifest.
        overwrite: As for `ShardWriter`, like `on_shard`.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        rows_per_shard: int = ROWS_PER_SHARD,
        tokenizer: str | None = None,
        overwrite: bool = False,
        on_shard: Callable[[StoredShard], object] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._rows_per_shard = whole_number(rows_per_shard, "rows_per_shard", 1)
        self._writer = ShardWriter(
            url,
            format="tar",
            shard_size=UNLIMITED,
            tokenizer=tokenizer,
            overwrite=overwrite,
            on_shard=on_shard,
            storage_options=storage_options,
        )
        self._count = 0
        self._seq_len = 0  # Set by the first row.

    def write(self, row: Any) -> None:
        """Write a row of `pack_sequences`, any dict with `input_ids`, or the ids alone."""
        key = row_key(*divmod(self._count, self._rows_per_shard))
        fields = dict(row) if isinstance(row, Mapping) else {"input_ids": row}
        if "input_ids" not in fields:
            raise ValueError(f"Sample {key!r}: a row needs 'input_ids', and has {list(fields)}")
        ids = fields["input_ids"] = _flat_tokens(fields["input_ids"], key)
        differs = self._seq_len > 0 and len(ids) != self._seq_len
        if differs or len(ids) == 0:
            raise ValueError(
                f"Sample {key!r} has {len(ids)} tokens, but every row needs the same number, "
                f"{self._seq_len or 'above 0'}."
            )
        if "lengths" in fields:
            lengths = to_numpy(fields["lengths"])
            whole = lengths.ndim == 1 and (not lengths.size or lengths.dtype.kind in "iu")
            if not whole or (lengths < 0).any() or lengths.sum() > len(ids):
                raise ValueError(
                    f"Sample {key!r}: the lengths {fields['lengths']!r:.60} do not fit its row of "
                    f"{len(ids)} tokens"
                )
        self._writer.write({"__key__": key, "json": dump_json(fields, key)})
        self._count += 1
        self._seq_len = len(ids)
        if self._count % self._rows_per_shard == 0:
            self._writer.next_shard()

    def close(self) -> None:
        """Store what remains, and write the manifest that makes the data set readable."""
        self._writer.close()

    def __enter__(self) -> "PackedJsonWriter":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._writer.__exit__(kind, error, traceback)
