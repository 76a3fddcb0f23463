"""What every data set has: a rank, and an epoch that reaches its workers."""

from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, get_worker_info

from tokenstream.arguments import whole_number
from tokenstream.formats.bf16.arrays import PLAIN as BF16
from tokenstream.plan.position import LARGEST_COUNT
from tokenstream.readers.ranks import RankFinder

T = TypeVar("T")


class EpochSetting:
    """The epoch that a data set was last given. Persistent workers see it change."""

    def __init__(self) -> None:
        self.times_set = 0  # lets a loader notice each call of set_epoch
        self._own = 0
        self._for_workers = shared_integers(1)

    def get(self) -> int:
        return int(self._for_workers[0]) if get_worker_info() else self._own

    def set(self, epoch: int) -> None:
        self._own = whole_number(epoch, "epoch", limit=LARGEST_COUNT - 1)
        self._for_workers[0] = self._own
        self.times_set += 1

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._for_workers.share_memory_()  # A plain copy is no longer shared.


class Dataset(IterableDataset[T]):
    def __init__(self, ranks: RankFinder, epoch: EpochSetting) -> None:
        self._ranks = ranks
        self._epoch = epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and so the order, of the next pass. It reaches persistent workers."""
        self._epoch.set(epoch)

    def __copy__(self) -> "Dataset[T]":
        """A copy has an epoch of its own."""
        twin, epoch = object.__new__(type(self)), EpochSetting()
        epoch.set(self._epoch.get())
        vars(twin).update(vars(self), _epoch=epoch)
        return twin


def ranks_of(dataset: Dataset[Any]) -> RankFinder:
    """For trainers, which know the ranks. It is no attribute, since those would be public."""
    return dataset._ranks  # noqa: SLF001


def shared_integers(count: int) -> torch.Tensor:
    """Memory that worker processes share. It has no name, so nothing is left after a kill."""
    with torch.inference_mode(False):
        integers = torch.zeros(count, dtype=torch.int64, device="cpu")
    integers.share_memory_()
    return integers


def worker_slot() -> tuple[int, int]:
    """This DataLoader worker's number, and how many there are. (0, 1) outside a worker."""
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


def to_tensor(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype == BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
