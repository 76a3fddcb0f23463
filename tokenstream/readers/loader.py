"""The DataLoader that knows its position. All the rules of epoch boundaries live here."""

import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import Any

import torch.utils.data
from torch.utils.data._utils.pin_memory import pin_memory

from tokenstream.arguments import whole_number
from tokenstream.plan.lanes import Ranks
from tokenstream.plan.position import Position
from tokenstream.readers.base import Dataset
from tokenstream.readers.samples import SampleDataset
from tokenstream.readers.stream import PlannedDataset
from tokenstream.readers.workers import Workers, unchanged

_ALWAYS_REPORTED = (
    "batches",
    "wait_seconds",
    "dropped_rows",
    "requests",
    "bytes_fetched",
    "retries",
    "cache_hits",
    "cache_misses",
)


class DataLoader(torch.utils.data.DataLoader[Any]):
    """A torch DataLoader for a PackedDataset or an AudioDataset, with a position in its stream.

    Iterating continues from the position, and the last batch moves it to the next epoch. The data
    set makes the batches and reads ahead on threads, so `num_workers=0` is usually the fastest.
    `collate_fn`, if given, gets each batch. Other options are torch's.

    A SampleDataset has no position, so for one this returns torch's own DataLoader.
    """

    def __new__(cls, dataset: object = None, **options: Any) -> Any:
        if isinstance(dataset, SampleDataset):
            if options.setdefault("batch_size", None) is None:
                options.setdefault("collate_fn", unchanged)
            return torch.utils.data.DataLoader(dataset, **options)
        return super().__new__(cls)

    def __init__(
        self,
        dataset: Dataset[Any],
        *,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(dataset, PlannedDataset):
            raise TypeError(
                f"dataset must be a tokenstream data set, not a {type(dataset).__name__}"
            )
        for name in ("batch_size", "shuffle", "drop_last"):
            if options.pop(name, None):
                raise ValueError(f"Pass {name} to the data set, which makes the batches.")
        if not options.get("in_order", True):
            raise ValueError("in_order=False would make the position meaningless.")
        options.pop("sampler", None)  # Lightning passes ours back when it rebuilds a loader.
        super().__init__(
            dataset, None, num_workers=num_workers, collate_fn=collate_fn or unchanged, **options
        )
        self._data = dataset
        self._at = Position(dataset._epoch, 0)
        self._epoch_settings = dataset._epoch_settings
        self._placed = False  # whether the position was chosen, and not reached by iterating
        self._epochs_ahead = 0  # of the epoch that a trainer announces
        self._workers: Workers | None = None

    @property
    def sampler(self) -> Any:
        """Lightning tells the epoch only to a loader's sampler."""
        # Not stored: in a reference cycle, each persistent worker takes 5 s to be collected.
        return _EpochListener(self._begin_epoch)

    @sampler.setter
    def sampler(self, unused: Any) -> None:
        pass

    @property
    def epoch(self) -> int:
        return self._position.epoch

    @property
    def rows(self) -> int:
        """How many rows of this epoch's stream have been delivered or skipped, over all ranks."""
        return self._position.rows

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of `epoch`. If that is the current epoch, the position stays."""
        if whole_number(epoch, "epoch") != self._position.epoch:
            self._place(Position(int(epoch), 0))

    def seek(self, rows: int) -> None:
        """Move to a row of this epoch, as in `seek(loader.rows + 1000)`. Works inside a loop."""
        total = self._data._epoch_rows()
        if whole_number(rows, "rows") > total:
            raise ValueError(
                f"rows must be at most {total:,}, the length of an epoch, not {rows:,}"
            )
        epoch = self._position.epoch
        self._place(Position(epoch, int(rows)) if rows < total else Position(epoch + 1, 0))

    def state_dict(self) -> dict[str, Any]:
        """Plain data, equal on every rank. It loads under any ranks, workers and batch size."""
        return self._data._state(self._position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._place(self._data._load_state(state))

    def refresh(self) -> None:
        """Between epochs, take in shards that have arrived since. Call it on every rank."""
        if self.rows:
            raise ValueError("refresh() changes the stream, so call it only between epochs.")
        self._data._refresh()

    def stats(self) -> dict[str, float]:
        """This rank's totals so far, its workers' included."""
        return dict.fromkeys(_ALWAYS_REPORTED, 0.0) | self._data._stats()

    def __len__(self) -> int:
        """The steps in a whole epoch, wherever the position is."""
        return len(self._data)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A generator does nothing until its first batch is asked for. Lightning relies on that.
        ranks, epoch = self._data._find_ranks(), self._position.epoch
        self._data._warn_of_overlap(ranks)
        while self._position.epoch == epoch:
            self._placed = False
            if (yield from self._read_on(ranks)):
                return

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_workers": None}

    @property
    def _position(self) -> Position:
        if self._epoch_settings != self._data._epoch_settings:
            self._epoch_settings = self._data._epoch_settings
            self.set_epoch(self._data._epoch)
        return self._at

    def _place(self, position: Position) -> None:
        self._epoch_settings = self._data._epoch_settings
        self._at, self._placed = position, True

    def _begin_epoch(self, epoch: int) -> None:
        """A trainer starts `epoch`: from its first row, unless a state or a seek says otherwise."""
        if self._position.epoch >= epoch and self._placed:
            # Fabric counts its passes from 0, also after a resume.
            self._epochs_ahead = self._position.epoch - epoch
        else:
            self._at = Position(epoch + self._epochs_ahead, 0)

    def _read_on(self, ranks: Ranks) -> Generator[Any, None, bool]:
        """Deliver batches to the end of the epoch (True), or until the position is moved."""
        data, at, counters = self._data, self._position, self._data._counters
        steps, global_batch = data._steps_left(at.rows, ranks), data._batch_size * ranks.world_size
        with closing(self._open(at, ranks)) as batches:
            for step in range(1, steps + 1):
                began = time.perf_counter()
                batch = next(batches)
                counters.add("wait_seconds", time.perf_counter() - began)
                counters.add("batches")
                at = self._at = Position(at.epoch, at.rows + global_batch)
                if step == steps:
                    break
                yield batch
                if self._position is not at:
                    return False
        # The last batch goes out with all threads ended, since a trainer may never ask again.
        counters.add("dropped_rows", max(0, data._epoch_rows() - at.rows))
        self._at = Position(at.epoch + 1, 0)
        if steps:
            yield batch
        return True

    def _open(self, start: Position, ranks: Ranks) -> Generator[Any, None, None]:
        if self.num_workers:
            if self._workers is None or self._workers.revision != self._data._revision:
                self._workers = Workers(self, self._data)
            yield from self._workers.read(start, ranks)
            return
        pin = self.pin_memory and torch.cuda.is_available()
        with closing(self._data._read(start, ranks)) as batches:
            for batch in map(self.collate_fn, batches):
                yield pin_memory(batch) if pin else batch


class _EpochListener:
    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self.set_epoch = set_epoch
