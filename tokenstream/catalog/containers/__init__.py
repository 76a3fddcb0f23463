"""How each kind of file gives its runs. A new kind is a `Container`, named in `_KINDS`."""

from tokenstream.catalog.containers.base import Container, Extent
from tokenstream.catalog.containers.ranged import Ranged, ZstdFrames
from tokenstream.catalog.containers.sequential import Sequential
from tokenstream.catalog.listing import Shard
from tokenstream.errors import VersionError
from tokenstream.storage import Storage, urls

__all__ = ["Container", "Containers", "Extent"]

# By the name that manifests store.
_KINDS: dict[str, type[Container]] = {
    "tar": Ranged,
    "file": Ranged,
    "zstd": ZstdFrames,
    "stream": Sequential,
}


class Containers:
    """One container of each kind. Safe to share between threads. Make one in each process."""

    def __init__(self, storage: Storage) -> None:
        self._by_name = {name: kind(storage) for name, kind in _KINDS.items()}

    def of(self, shard: Shard) -> Container:
        name = shard.entry["container"]
        if name not in self._by_name:
            raise VersionError(
                f"The shard {urls.redact(shard.url)} is of the kind {name!r}, which this release "
                "cannot read. Upgrade tokenstream."
            )
        return self._by_name[name]
