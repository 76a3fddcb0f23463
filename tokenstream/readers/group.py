"""The process group's key-value store, through which ranks talk without a collective.

A collective would hang wherever one rank alone touches a data set, which scripts often do.
"""

import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from tokenstream.formats.index.manifest import checksum
from tokenstream.plan.lanes import Ranks
from tokenstream.readers.ranks import process_group_ranks

PATIENCE_SECONDS = 5.0

_LARGEST_VALUE = 4 << 20  # torch's store refuses more than 8 MiB.
_FIRST_POLL_SECONDS = 0.002
_SLOWEST_POLL_SECONDS = 0.25


class GroupStore:
    def __init__(self) -> None:
        default = dist.distributed_c10d._get_default_store()  # noqa: SLF001
        self._store: Any = dist.PrefixStore("tokenstream", default)  # type: ignore[attr-defined]

    @staticmethod
    def serves(ranks: Ranks) -> bool:
        """Whether this process has peers, and a way to reach them."""
        return ranks.world_size > 1 and not get_worker_info() and bool(process_group_ranks())

    def get(self, key: str) -> str:
        """Empty for a key that nobody has set."""
        return bytes(self._store.get(key)).decode() if self._store.check([key]) else ""

    def set(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def clear(self, key: str) -> None:
        # Not contextlib's suppress: this may run at exit, once this module's names are gone.
        try:  # noqa: SIM105
            self._store.set(key, "")
        except RuntimeError:
            pass  # The store's server has ended with its own process.

    def add(self, key: str, amount: int) -> int:
        return int(self._store.add(key, amount))

    def first(self, key: str, value: str) -> str:
        """The first value, of any size, that any rank has offered for `key`."""
        starts = range(0, len(value), _LARGEST_VALUE)
        own = f"{checksum(value.encode())}/{len(starts)}"
        if not (chosen := self.get(key)):
            for number, start in enumerate(starts):
                self.set(f"value/{own}/{number}", value[start : start + _LARGEST_VALUE])
            chosen = bytes(self._store.compare_set(key, "", own)).decode()
        if chosen == own:
            return value
        count = int(chosen.rpartition("/")[2])
        return "".join(self.get(f"value/{chosen}/{number}") for number in range(count))

    def wait_for(self, is_done: Callable[[], bool]) -> bool:
        """Poll for a few seconds at most, since the other ranks may never come."""
        deadline, pause = time.monotonic() + PATIENCE_SECONDS, _FIRST_POLL_SECONDS
        while not is_done():
            if time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause = min(2 * pause, _SLOWEST_POLL_SECONDS)
        return True
