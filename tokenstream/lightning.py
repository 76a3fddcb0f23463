"""Lightning: a data module that resumes exactly, and a callback that logs the loader's stats."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokenstream.errors import require
from tokenstream.plan.lanes import Ranks
from tokenstream.plan.position import Position
from tokenstream.readers.base import Dataset, ranks_of
from tokenstream.readers.dataset import StreamDataset
from tokenstream.readers.loader import DataLoader, cursor_of

require("lightning", "lightning")

from lightning import pytorch as pl  # noqa: E402

__all__ = ["StatsLogger", "StreamDataModule"]

# The length is exact on any workers, and threads usually beat them.
_MISLEADING_ADVICE = ("Your `IterableDataset` has `__len__`", "The '.*' does not have many workers")

_EvalData = Dataset[Any] | Sequence[Dataset[Any]] | Mapping[str, Dataset[Any]] | None


class StreamDataModule(pl.LightningDataModule):
    """Feeds a Trainer, and resumes exactly through `trainer.fit(ckpt_path=...)`.

    The data's epoch is the Trainer's. Ranks come from the strategy, unless a data set has its own.
    Each validation, test or prediction starts from the first row, in the same order.

    Args:
        train: A PackedDataset or an AudioDataset.
        val: A data set, or a list or dict of them. Likewise `test` and `predict`.
        refresh: Take in new shards whenever the Trainer reloads its loaders. It needs
            `Trainer(reload_dataloaders_every_n_epochs=...)`.
        allow_changes: Resume from a checkpoint of other weights, sources or `seq_len`, as
            `DataLoader.continue_from` does.
        loader_options: For each DataLoader, such as `num_workers` or `pin_memory`.
    """

    def __init__(
        self,
        train: StreamDataset[Any] | None = None,
        val: _EvalData = None,
        *,
        test: _EvalData = None,
        predict: _EvalData = None,
        refresh: bool = False,
        allow_changes: bool = False,
        **loader_options: Any,
    ) -> None:
        super().__init__()
        if train is not None and not isinstance(train, StreamDataset):
            raise TypeError(
                f"train must be a PackedDataset or an AudioDataset, not a {type(train).__name__}"
            )
        self._train = None if train is None else DataLoader(train, **loader_options)
        self._evaluation = {"val": val, "test": test, "predict": predict}
        self._refresh, self._loader_options = refresh, loader_options
        self._tracker = None if self._train is None else _Tracker(self._train, allow_changes)
        for stage, data in self._evaluation.items():
            hook = f"{stage}_dataloader"
            if data is None and getattr(type(self), hook) is getattr(StreamDataModule, hook):
                setattr(self, hook, None)  # Lightning then takes the hook for not overridden.

    def setup(self, stage: str) -> None:
        self._join_trainer()

    def train_dataloader(self) -> Any:
        if self._train is None or self._tracker is None:
            raise ValueError("This StreamDataModule was given no train data.")
        self._join_trainer()
        if self._overfits:
            return _FromTheStart(self._train)
        if self._refresh and self.trainer is not None:
            if not getattr(self.trainer, "reload_dataloaders_every_n_epochs", 0):
                raise ValueError("refresh=True needs Trainer(reload_dataloaders_every_n_epochs=1)")
            if self._tracker.has_trained:
                self._train.set_epoch(self.trainer.current_epoch)
                self._train.refresh()
        return self._train

    def val_dataloader(self) -> Any:
        return self._evaluation_loaders(self._evaluation["val"])

    def test_dataloader(self) -> Any:
        return self._evaluation_loaders(self._evaluation["test"])

    def predict_dataloader(self) -> Any:
        return self._evaluation_loaders(self._evaluation["predict"])

    def state_dict(self) -> dict[str, Any]:
        if self._tracker is None or self._overfits:
            return {}
        if self.trainer is not None:
            self._tracker.notice_step(self.trainer)  # An exception may have cut the batch short.
        return self._tracker.stream_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        fitting = self.trainer is None or self.trainer.state.fn in (None, "fit")
        if self._tracker is not None and fitting and state_dict:
            self._join_trainer()
            self._tracker.load_stream_state(state_dict)

    @property
    def _overfits(self) -> bool:
        return bool(getattr(self.trainer, "overfit_batches", 0))

    def _join_trainer(self) -> None:
        for advice in _MISLEADING_ADVICE:
            warnings.filterwarnings("ignore", message=advice)
        if self.trainer is not None and self._train is not None:
            self._take_ranks(self._train.dataset)  # type: ignore[arg-type]
            callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
            if self._overfits:
                return  # Each epoch has the same batches, so there is no position to follow.
            if any(type(callback).__name__ == "_LRCallback" for callback in callbacks):
                return  # The learning rate finder's trial, whose own callback must stay first.
            # First, so that it has seen each batch before any checkpoint is saved.
            callbacks[:] = [self._tracker, *(c for c in callbacks if not isinstance(c, _Tracker))]

    def _take_ranks(self, data: Dataset[Any]) -> None:
        if self.trainer is not None:
            found = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
            ranks_of(data).from_trainer = Ranks(found["rank"], found["num_replicas"])

    def _evaluation_loaders(self, data: _EvalData) -> Any:
        if isinstance(data, Mapping):
            return {name: self._evaluation_loaders(one) for name, one in data.items()}
        if isinstance(data, Sequence):
            return [self._evaluation_loaders(one) for one in data]
        if not isinstance(data, Dataset):
            raise TypeError(f"Expected a tokenstream data set, not a {type(data).__name__}")
        self._take_ranks(data)
        loader = DataLoader(data, **self._loader_options)
        return _FromTheStart(loader) if isinstance(data, StreamDataset) else loader


class StatsLogger(pl.Callback):
    """Logs the train loader's `stats()`, as totals for this rank, under `prefix`."""

    def __init__(self, *, prefix: str = "data/") -> None:
        self._prefix = prefix

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        loader = trainer.train_dataloader
        if isinstance(loader, _FromTheStart):
            loader = loader.loader
        if not isinstance(loader, DataLoader):
            raise TypeError("StatsLogger needs a StreamDataModule or a tokenstream.DataLoader.")
        stats = {self._prefix + name: float(value) for name, value in loader.stats().items()}
        pl_module.log_dict(stats, on_step=True, on_epoch=False, batch_size=1)


class _FromTheStart:
    def __init__(self, loader: DataLoader) -> None:
        self.loader = loader
        self._start = Position(loader.epoch, 0)
        cursor_of(loader).goes_on = False

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        cursor_of(self.loader).move_to(self._start)
        return iter(self.loader)


class _Tracker(pl.Callback):
    """Keeps the stream's position and the Trainer's progress in step.

    Lightning loads a loader's own state only on some resumes, and counts an epoch's batches itself.
    So the position travels with the data module, and Lightning's counts are set from it.
    """

    def __init__(self, loader: DataLoader, allows_changes: bool) -> None:
        self._loader = loader
        self._allows_changes = allows_changes
        self._cursor = cursor_of(loader)
        self.has_trained = False
        # The position after the last optimizer step. Gradients gathered since then are in no
        # checkpoint, so their batches are read again.
        self._trained: Position | None = None
        self._step = 0
        self._untrained_batches = 0
        self._resuming = False

    def stream_state(self) -> dict[str, Any]:
        position = self._trained if self._untrained_batches else None
        state = self._cursor.reader.state_at(position or self._cursor.position)
        return {**state, "untrained_batches": self._untrained_batches}

    def load_stream_state(self, state: Mapping[str, Any]) -> None:
        if self._allows_changes:
            self._loader.continue_from(state)
        else:
            self._loader.load_state_dict(state)
        self._trained, self._resuming = None, True
        self._untrained_batches = state.get("untrained_batches", 0)

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        loop = checkpoint.get("loops", {}).get("fit_loop")
        if not self._resuming or loop is None:
            return
        self._resuming = False
        loader, limit = self._loader, trainer.limit_train_batches
        most = limit if isinstance(limit, int) else int(len(loader) * limit)
        self._cursor.end_epoch_after(min(len(loader), most))
        loop["state_dict"].pop("combined_loader", None)

        begun = loader.epoch + (loader.rows > 0)
        epochs = {
            "ready": begun,
            "started": begun,
            "processed": loader.epoch,
            "completed": loader.epoch,
        }
        loop["epoch_progress"].update(total=epochs, current=dict(epochs))
        batches = loop["epoch_loop.batch_progress"]
        total = batches["total"]
        if not self._untrained_batches:  # Saved as a batch ended, before Lightning counted it.
            logged = loop["epoch_loop.state_dict"]
            logged["_batches_that_stepped"] += total["processed"] - total["completed"]
        batches.update(
            total=dict.fromkeys(total, total["ready"] - self._untrained_batches),
            current=dict.fromkeys(total, self._cursor.steps_done()),
            is_last_batch=False,
        )

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._resuming, self.has_trained = False, False
        if self._loader.rows and not self._cursor.steps_done():
            # Lightning 2.4 would take a resume at step 0 for the epoch's end, and validate.
            trainer.fit_loop.epoch_loop.restarting = False
        self._mark_trained(trainer)

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._mark_trained(trainer)

    def on_train_batch_start(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        self._untrained_batches += 1
        # After a seek, the epoch must still end, and validate, where its data does.
        progress = trainer.fit_loop.epoch_loop.batch_progress.current
        done = self._cursor.steps_done() if self._loader.rows else len(self._loader)
        passed = done - progress.ready
        fetcher = trainer.fit_loop._data_fetcher  # noqa: SLF001
        if passed < 0 and fetcher is not None:
            fetcher.fetched += passed
            fetcher.done = trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = False
        # Not increment_by, which Lightning 2.4 lacks. NeMo requires that version.
        progress.load_state_dict({name: n + passed for name, n in progress.state_dict().items()})

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        self.has_trained = True
        self.notice_step(trainer)

    def notice_step(self, trainer: pl.Trainer) -> None:
        if trainer.global_step != self._step:
            self._mark_trained(trainer)

    def _mark_trained(self, trainer: pl.Trainer) -> None:
        self._trained = self._cursor.position
        self._step = trainer.global_step
        self._untrained_batches = 0
