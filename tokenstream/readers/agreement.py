"""How the ranks of a process group come to read the same shards of a growing source."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch.distributed as dist
from torch.utils.data import get_worker_info

from tokenstream.catalog.snapshots import Snapshot, shard_digest
from tokenstream.errors import DataError
from tokenstream.formats.index.manifest import digest
from tokenstream.plan.lanes import Ranks
from tokenstream.readers.ranks import process_group_ranks

T = TypeVar("T")

_proposals: Counter[str] = Counter()


class Agreement:
    """The first rank to arrive puts its listing in the group's store, and the others adopt it.

    So no rank waits for another.
    """

    def __init__(self) -> None:
        self.is_reached = False

    def is_due(self, ranks: Ranks) -> bool:
        in_a_group = get_worker_info() is None and process_group_ranks() is not None
        return not self.is_reached and ranks.world_size > 1 and in_a_group

    def on_snapshot(self, snapshot: Snapshot) -> Snapshot:
        if not snapshot.catalog.growing:
            return snapshot
        shards = self.on_listing(
            snapshot.catalog.shards,
            topic=digest(snapshot.urls),
            name_of=shard_digest,
            list_again=lambda: snapshot.refreshed().catalog.shards,
            label=snapshot.name,
        )
        return snapshot.with_shards(shards)

    def on_listing(
        self,
        own: Sequence[T],
        *,
        topic: str,
        name_of: Callable[[T], str],
        list_again: Callable[[], Sequence[T]],
        label: str,
    ) -> list[T]:
        """The items that the first rank listed, in its order."""
        names = json.loads(_first_proposal(topic, json.dumps([name_of(item) for item in own])))
        known = {name_of(item): item for item in own}
        if not known.keys() >= set(names):
            known = {name_of(item): item for item in list_again()}
        if missing := [name for name in names if name not in known]:
            raise DataError(
                f"The ranks see different shards at {label}: this one lacks {missing[0]}. Give "
                "them all the same files; if these are being replaced, start again once that has "
                "ended."
            )
        return [known[name] for name in names]


def _first_proposal(topic: str, proposal: str) -> bytes:
    _proposals[topic] += 1
    store = dist.distributed_c10d._get_default_store()  # noqa: SLF001
    return bytes(store.compare_set(f"tokenstream/{topic}/{_proposals[topic]}", "", proposal))
