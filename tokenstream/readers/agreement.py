"""How the ranks of a process group come to read the same shards of a growing source."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from tokenstream.catalog.listing import Shard
from tokenstream.catalog.snapshots import Snapshot, shard_digest
from tokenstream.errors import DataError
from tokenstream.formats.index.manifest import digest
from tokenstream.plan.lanes import Ranks
from tokenstream.readers.comparison import report_conflict
from tokenstream.readers.group import GroupStore
from tokenstream.storage import FileInfo, urls

T = TypeVar("T")

_log = logging.getLogger("tokenstream")
_rounds: Counter[str] = Counter()  # that this process has taken part in, by topic
_agreed: dict[str, str] = {}  # the last round's listing, by topic


class Agreement:
    """The first rank to arrive offers its listing, and the others adopt it.

    The n-th data set that each rank opens on a URL takes part in the n-th round. One rank may
    have opened more than the others, so a later round changes the listing only if all come to it.
    """

    def __init__(self, purpose: object = None) -> None:
        """`purpose` is plain data that tells this data set from others on the same URLs."""
        self.is_reached = False
        self._purpose = purpose
        self._refreshes = 0

    def is_due(self, ranks: Ranks) -> bool:
        return not self.is_reached and GroupStore.serves(ranks)

    def reopen(self) -> None:
        """Every rank has listed its sources again."""
        self.is_reached = False
        self._refreshes += 1

    def on_snapshot(self, snapshot: Snapshot, ranks: Ranks) -> Snapshot:
        catalog = snapshot.catalog
        if (names := subject(snapshot.urls, catalog.shards, growing=catalog.growing)) is None:
            return snapshot
        shards = self.on_listing(
            catalog.shards,
            ranks,
            subject=names,
            name_of=_name_among_ranks,
            list_again=lambda: snapshot.refreshed().catalog.shards,
            label=snapshot.name,
        )
        return snapshot.with_shards(shards)

    def on_listing(
        self,
        own: Sequence[T],
        ranks: Ranks,
        *,
        subject: Sequence[str],
        name_of: Callable[[T], str],
        list_again: Callable[[], Sequence[T]],
        label: str,
    ) -> list[T]:
        """The items that the first rank listed, in its order."""
        topic = digest([subject, self._purpose, self._refreshes])
        names = json.loads(_settle(topic, json.dumps(list(map(name_of, own))), ranks, label))
        known = {name_of(item): item for item in own}
        if not known.keys() >= set(names):
            known = {name_of(item): item for item in list_again()}
        if missing := [name for name in names if name not in known]:
            message = (
                f"The ranks see different shards at {label}: rank {ranks.rank} lacks "
                f"{len(missing):,} of {len(names):,}, such as {missing[0]}, or finds them damaged. "
                "Give them all the same files; if these are being replaced, start again once that "
                "has ended."
            )
            report_conflict(message)
            raise DataError(message)
        return [known[name] for name in names]


def _name_among_ranks(shard: Shard) -> str:
    """A pretokenized file's digest covers only its two ends, which other files may share."""
    return shard_digest(shard) + (f" ({shard.pretokenized.label})" if shard.pretokenized else "")


def subject(
    locations: Sequence[str], items: Sequence[Shard | FileInfo], *, growing: bool
) -> Sequence[str] | None:
    """What names a source among the ranks; or None, if no shard can arrive in it."""
    if growing:
        return locations
    # A written data set can be appended to. One that replaces it has another first shard.
    written = [item for item in items if isinstance(item, Shard) and not item.in_cache]
    firsts = {urls.parent(shard.url): shard for shard in reversed(written)}
    return [*locations, *map(shard_digest, firsts.values())] if firsts else None


def _settle(topic: str, listing: str, ranks: Ranks, label: str) -> str:
    _rounds[topic] += 1
    store, key = GroupStore(), f"listing/{topic}/{_rounds[topic]}"
    listing = store.first(key, listing)
    if listing != _agreed.get(topic, listing):
        store.add(f"{key}/ranks", 1)
        all_came = store.wait_for(lambda: store.add(f"{key}/ranks", 0) >= ranks.world_size)
        if store.first(f"{key}/verdict", "new" if all_came else "old") == "old":
            _log.warning(
                "%s has grown, but the ranks did not open it again together, so they keep to the "
                "shards that they had. Call loader.refresh() on every rank to take in the rest.",
                label,
            )
            return _agreed[topic]
    _agreed[topic] = listing
    return listing
