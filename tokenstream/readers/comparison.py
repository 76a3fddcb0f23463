"""Ranks compare their streams as they start to read, and all raise if these differ.

Otherwise they would repeat documents, disagree on the epoch's length, and hang.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tokenstream.errors import DataError
from tokenstream.formats.index.manifest import digest
from tokenstream.plan.lanes import Ranks
from tokenstream.plan.position import Identity, differences
from tokenstream.readers.group import GroupStore
from tokenstream.readers.stream import Stream

_opened: set[str] = set()  # the digests of this process's streams
_conflicts_seen: list[str] = []  # Ranks that find one conflict at once give it the same number.


class _Card(NamedTuple):
    """What a rank shows its neighbours while it reads a stream for the first time."""

    digest: str
    urls: str
    options: dict[str, Any]
    sources: list[dict[str, Any]]
    opened: list[str]

    def conflicts_with(self, other: "_Card") -> bool:
        # A rank may look at another data set alone. Then one of the two has opened both.
        are_apart = self.digest not in other.opened and other.digest not in self.opened
        return are_apart and (self.options == other.options or self.urls == other.urls)


def note_opened(stream: Stream[Any]) -> None:
    _opened.add(_identity(stream).digest())


def report_conflict(message: str, digests: list[str] | None = None) -> None:
    """Make the ranks that are about to read those streams, or any, raise too."""
    report = json.dumps({"message": message, "digests": digests})
    GroupStore().set(f"conflict/{len(_conflicts_seen)}", report)
    _conflicts_seen.append(report)


@contextmanager
def compared(stream: Stream[Any], ranks: Ranks) -> Iterator[None]:
    """Waits a few seconds for the other ranks. One that comes later still finds our card."""
    store, identity = GroupStore(), _identity(stream)
    urls = digest([s.urls if s else identity.digest() for s in stream.snapshots])
    own = _Card(identity.digest(), urls, *identity, sorted(_opened))
    neighbours = {(ranks.rank + step) % ranks.world_size for step in (-1, 1)}

    def all_agree() -> bool:
        _raise_if_reported(store, own)
        if store.add(f"readers/{own.digest}", 0) >= ranks.world_size:
            return True
        for rank in neighbours:
            if text := store.get(f"card/{ranks.world_size}/{rank}"):
                _compare(own, ranks.rank, _Card(*json.loads(text)), rank)
        return False

    key = f"card/{ranks.world_size}/{ranks.rank}"
    store.set(key, json.dumps(own))
    try:
        if not store.get(mine := f"readers/{own.digest}/{ranks.rank}"):
            store.set(mine, "1")
            store.add(f"readers/{own.digest}", 1)
        store.wait_for(all_agree)
        yield
    finally:
        store.clear(key)


def _identity(stream: Stream[Any]) -> Identity:
    options, sources = stream.identity()
    return Identity(options | {"lanes": stream.lanes, "order": stream.order}, sources).brief()


def _compare(own: _Card, own_rank: int, other: _Card, other_rank: int) -> None:
    if own.conflicts_with(other):
        found = differences(
            Identity(other.options, other.sources),
            Identity(own.options, own.sources),
            there=f"on rank {other_rank}",
            here=f"on rank {own_rank}",
        )
        message = (
            f"The ranks would read different streams ({'; '.join(found)}). Give every rank the "
            "same files and options, the seed included. A copy may be stale, or a shard damaged."
        )
        report_conflict(message, [own.digest, other.digest])
        raise DataError(message)


def _raise_if_reported(store: GroupStore, own: _Card) -> None:
    while report := store.get(f"conflict/{len(_conflicts_seen)}"):
        _conflicts_seen.append(report)
        conflict = json.loads(report)
        if conflict["digests"] is None or own.digest in conflict["digests"]:
            raise DataError(conflict["message"])
