"""What every data set has: an epoch that reaches its workers, a rank, and counters."""

from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, get_worker_info

from tokenstream.arguments import whole_number
from tokenstream.formats.bf16 import arrays as bf16_arrays
from tokenstream.readers.ranks import RankFinder
from tokenstream.runtime.counters import Counters

T = TypeVar("T")


class Dataset(IterableDataset[T]):
    def __init__(
        self,
        *,
        shuffle: bool,
        seed: int,
        rank: int | None,
        world_size: int | None,
        process_group: Any,
    ) -> None:
        self._shuffle, self._seed = bool(shuffle), whole_number(seed, "seed", -(2**63))
        self._ranks = RankFinder(rank, world_size, process_group)
        self._counters = Counters()
        self._own_epoch = 0
        self._epoch_settings = 0  # lets a loader notice a call of set_epoch
        self._workers_epoch = shared_integers(1)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and so the order, of the next pass. It reaches persistent workers."""
        self._own_epoch = whole_number(epoch, "epoch")
        self._workers_epoch[0] = self._own_epoch
        self._epoch_settings += 1

    @property
    def _epoch(self) -> int:
        return int(self._workers_epoch[0]) if get_worker_info() else self._own_epoch

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._workers_epoch.share_memory_()  # A plain copy is no longer shared.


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
    if array.dtype == bf16_arrays.PLAIN:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
