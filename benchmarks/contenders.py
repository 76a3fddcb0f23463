"""Each loader that `benchmarks.peers` measures: its setups, and what its batches hold."""

from dataclasses import dataclass, replace
from typing import NamedTuple

OWN_FORMATS = ("tar.zst", "tar", "plain")
# Passes over these are never cut short: they are ours, or their loaders are our nearest rivals.
READ_WHOLE = ("tar.zst", "tar", "litdata-blocks", "memmap", "arrow")


class Setup(NamedTuple):
    loader: str
    format: str
    workers: int


@dataclass(frozen=True)
class Holds:
    dtype: str = "int64"
    labels: bool = True
    positions: bool = True
    boundaries: bool = True  # The batch tells where each document starts.
    once: bool = True  # An epoch gives each token once, but for an incomplete last row or group.
    checksums: bool = False  # The stored bytes are checked as they are read.

    def __str__(self) -> str:
        parts = {
            f"{self.dtype} ids": True,
            "labels": self.labels,
            "positions": self.positions,
            "boundaries": self.boundaries,
            "each token once": self.once,
            "checksums": self.checksums,
        }
        return ", ".join(name for name, held in parts.items() if held)


@dataclass(frozen=True)
class Contender:
    title: str
    formats: dict[str, str]  # The loader of each. The fastest setup is reported.
    holds: Holds = Holds()
    workers: tuple[int, ...] = (0, 2)
    may_drop: float = 0.0  # The share of the check's tokens that it is known to leave out.
    storage: tuple[str, ...] = ("disk", "minio")
    order: int | None = None  # tokenstream's

    @property
    def setups(self) -> list[Setup]:
        return [
            Setup(loader, format, workers)
            for format, loader in self.formats.items()
            for workers in self.workers
        ]


def _ours(order: int, format: str) -> Contender:
    return Contender(
        f"tokenstream, order {order}" + ", uncompressed" * (format == "tar"),
        {format: f"concat-{order}"},
        Holds(checksums=True),
        workers=(0,),
        storage=("disk",) if format == "tar" else ("disk", "minio"),
        order=order,
    )


CONTENDERS = {
    "order-1": _ours(1, "tar.zst"),
    "order-2": _ours(2, "tar.zst"),
    "tar-order-1": _ours(1, "tar"),
    "tar-order-2": _ours(2, "tar"),
    "plain": Contender("The plain loop", {"plain": "plain"}, workers=(0,)),
    "plain-workers": Contender("The plain loop in workers", {"plain": "plain"}, workers=(2,)),
    "webdataset": Contender("webdataset", {"webdataset-tar": "webdataset"}),
    "litdata": Contender(
        "LitData by document", {"litdata-raw": "litdata", "litdata-zstd": "litdata"}
    ),
    "litdata-tokens": Contender(
        "LitData TokensLoader",
        {"litdata-blocks": "litdata-tokens"},
        Holds("uint16", labels=False, positions=False, boundaries=False),
        may_drop=0.01,
    ),
    "memmap": Contender(
        "A bare np.memmap loop",
        {"memmap": "memmap"},
        Holds(positions=False, boundaries=False, once=False),
        may_drop=0.1,
    ),
    "megatron": Contender(
        "Megatron GPTDataset", {"megatron": "megatron"}, Holds(boundaries=False), may_drop=0.01
    ),
    "megatron-reset": Contender(
        "Megatron, positions reset", {"megatron": "megatron-reset"}, may_drop=0.01
    ),
    "mosaic": Contender("MosaicML streaming", {"mds-raw": "mosaic", "mds-zstd": "mosaic"}),
    "datasets": Contender("datasets", {"arrow": "datasets-mapped", "parquet": "datasets-streamed"}),
    "zephon": Contender("Zephon", {"mds-arrays": "zephon", "parquet": "zephon"}, may_drop=0.01),
}


def choose(text: str) -> tuple[str, Contender]:
    """A contender by name. As in "datasets:arrow:0", formats and workers narrow its setups."""
    key, *wanted = text.split(":")
    if key not in CONTENDERS:
        raise ValueError(f"{key!r} is no contender. Choose from: {', '.join(CONTENDERS)}")
    whole = CONTENDERS[key]
    if unknown := set(wanted) - (known := {*whole.formats, *map(str, whole.workers)}):
        raise ValueError(f"{key} has no {min(unknown)!r}. Choose from: {', '.join(sorted(known))}")
    formats = {format: loader for format, loader in whole.formats.items() if format in wanted}
    workers = tuple(count for count in whole.workers if str(count) in wanted)
    return key, replace(whole, formats=formats or whole.formats, workers=workers or whole.workers)
