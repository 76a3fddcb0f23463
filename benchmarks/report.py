"""What every benchmark prints: the hardware, Markdown tables, and each target's verdict."""

import os
import platform
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (
        f"{model[1] if model else platform.machine()}, {cores} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}"
    )


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in (columns, ["---"] * len(columns), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def figure(value: float) -> str:
    """About three significant digits, never with an exponent."""
    size = abs(value)
    return f"{value:,.0f}" if size >= 100 else f"{value:.3g}" if size >= 0.01 else f"{value:.3f}"


def spread(values: Sequence[float]) -> str:
    """The median, then the lowest and the highest."""
    if len(values) == 1:
        return figure(values[0])
    return f"{figure(statistics.median(values))} ({figure(min(values))} to {figure(max(values))})"


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """Round by round, as far as both ran."""
    return [one / other for one, other in zip(ours, theirs, strict=False)]


@dataclass(frozen=True)
class Target:
    name: str
    measured: float | list[float]  # A list has a figure for each round. Their median is judged.
    at_least: float | None = None
    at_most: float | None = None

    def row(self) -> list[str]:
        rounds = self.measured if isinstance(self.measured, list) else [self.measured]
        value = statistics.median(rounds)
        if self.at_least is not None:
            bound, met = f"at least {self.at_least:,g}", value >= self.at_least
        else:
            bound, met = f"at most {self.at_most:,g}", value <= self.at_most
        measured = f"{value:.4g}" if 0.1 <= value < 1 else figure(value)
        if len(rounds) > 1:
            measured += f" ({figure(min(rounds))} to {figure(max(rounds))})"
        return [self.name, measured, bound, "met" if met else "**missed**"]


def print_targets(targets: Iterable[Target]) -> None:
    print_table("Targets", ["Measure", "Measured", "Target", "Verdict"], map(Target.row, targets))
