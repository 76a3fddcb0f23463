"""Mixtures and schedules: descriptions of how much to read of each source."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

from tokenstream.arguments import amount
from tokenstream.catalog import blends
from tokenstream.catalog.source import (
    Location,
    Source,
    SourceSpec,
    Url,
    source_spec,
    with_storage_options,
)

_LARGEST_WEIGHT = 1e300
_SMALLEST_SHARE = 1e-15  # A mixture tells shares apart to about 1e-19.


class PhaseSpec(NamedTuple):
    weights: dict[int, float]  # by the number of each of its sources, in the order of its Mix
    rows: int | None = None
    tokens: int | None = None

    @property
    def shares(self) -> dict[int, float]:
        total = math.fsum(self.weights.values())  # sum() rounds otherwise in some Python releases.
        return {number: weight / total for number, weight in self.weights.items()}


@dataclass(frozen=True, kw_only=True)
class DataSpec:
    """What a data set was given, checked. A Mix is one phase, and a lone source a Mix of one."""

    sources: tuple[SourceSpec, ...]
    phases: tuple[PhaseSpec, ...]
    is_schedule: bool = False


class Mix:
    """Sources and their weights, which are shares of the tokens. Each row is from one source.

    By default an epoch lasts until every source has been read through, and smaller ones repeat,
    reshuffled each time. With `epoch_rows` or `epoch_tokens`, an epoch has that length, and the
    next one takes up each source where the last one stopped. A weight of 0 leaves a source out.
    """

    def __init__(
        self,
        sources: Iterable[tuple[Source | Location, float]],
        *,
        epoch_rows: int | None = None,
        epoch_tokens: float | None = None,
    ) -> None:
        specs, weights = [], []
        usage = "Mix takes a list of (source, weight) pairs, and Mix.from_megatron a blend"
        for source, weight in _pairs(sources, usage):
            specs.append(source_spec(source))
            if not 0 <= weight < _LARGEST_WEIGHT:
                raise ValueError(
                    f"The weight of {specs[-1].name} must be from 0 to the limit of 1e300, "
                    f"not {weight}"
                )
            weights.append(float(weight))
        if not any(weights):
            raise ValueError("Mix needs at least one source with a weight above 0")
        if epoch_rows is not None and epoch_tokens is not None:
            raise ValueError("Give epoch_rows or epoch_tokens, not both")
        phase = PhaseSpec(
            dict(enumerate(weights)),
            rows=None if epoch_rows is None else amount(epoch_rows, "epoch_rows"),
            tokens=None if epoch_tokens is None else amount(epoch_tokens, "epoch_tokens"),
        )
        for spec, weight, share in zip(specs, weights, phase.shares.values(), strict=True):
            if weight and share < _SMALLEST_SHARE:
                raise ValueError(
                    f"The weight of {spec.name} gives it a share of {share:g}, below the limit of "
                    f"{_SMALLEST_SHARE:g}. Raise it, or make it 0."
                )
        self._spec = DataSpec(sources=tuple(specs), phases=(phase,))

    @classmethod
    def from_megatron(
        cls,
        blend: str | Iterable[Url | float] | None = None,
        *,
        file: Url | None = None,
        epoch_rows: int | None = None,
        epoch_tokens: float | None = None,
        **options: Any,
    ) -> "Mix":
        """From "weight prefix weight prefix ...", as text or a list, or in a `file`.

        With no weights, the prefixes are one source. `options` are those of each `Source`.
        """
        sources = blends.megatron_blend(blend, file, options)
        return cls(sources, epoch_rows=epoch_rows, epoch_tokens=epoch_tokens)

    @classmethod
    def from_olmo(
        cls,
        file: Url,
        *,
        base: Url,
        tokenizer: str | None = None,
        epoch_rows: int | None = None,
        epoch_tokens: float | None = None,
        **options: Any,
    ) -> "Mix":
        """From a file of "label,path" lines: a source for each label, weighted by its size.

        Paths start at `base`, with `tokenizer` for "{TOKENIZER}". `options` are those of each
        `Source`, such as `dtype` and `delimiter_id`.
        """
        sources = blends.olmo_mix(file, base, tokenizer, options)
        return cls(sources, epoch_rows=epoch_rows, epoch_tokens=epoch_tokens)

    def __repr__(self) -> str:
        return _shown(self._spec, self._spec.phases[0])


class Schedule:
    """Phases of a run, each a Mix or a source, and the tokens that it lasts. They are one epoch.

    Each phase takes up every source where the earlier ones left it, as `continue_from` does.
    """

    def __init__(self, phases: Iterable[tuple[Mix | Source | Location, float]]) -> None:
        sources: list[SourceSpec] = []
        found: list[PhaseSpec] = []
        for data, tokens in _pairs(phases, "Schedule takes a list of (mixture, tokens) pairs"):
            spec = data_spec(data)
            if spec.is_schedule or spec.phases[0].rows or spec.phases[0].tokens:
                raise ValueError(
                    f"Phase {len(found)} of the Schedule has a length of its own. Give a Mix with "
                    "no epoch_rows or epoch_tokens, and the phase's tokens beside it."
                )
            weights: dict[int, float] = {}
            for source, weight in zip(spec.sources, spec.phases[0].weights.values(), strict=True):
                weights[_number_of(source, sources, weights)] = weight
            found.append(PhaseSpec(weights, tokens=amount(tokens, "A phase's tokens")))
        if not found:
            raise ValueError("Schedule needs at least one phase")
        self._spec = DataSpec(
            sources=tuple(sources),
            phases=tuple(found),
            is_schedule=True,
        )

    def __repr__(self) -> str:
        phases = (f"({_shown(self._spec, phase)}, {phase.tokens})" for phase in self._spec.phases)
        return f"Schedule([{', '.join(phases)}])"


def data_spec(
    data: Schedule | Mix | Source | Location, storage_options: Mapping[str, Any] | None = None
) -> DataSpec:
    spec = (data if isinstance(data, Schedule | Mix) else Mix([(data, 1)]))._spec  # noqa: SLF001
    sources = tuple(with_storage_options(source, storage_options) for source in spec.sources)
    return replace(spec, sources=sources)


def _pairs(pairs: Any, usage: str) -> Iterator[tuple[Any, Any]]:
    for pair in pairs.items() if isinstance(pairs, Mapping) else pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[1], Real):
            raise TypeError(usage)
        yield pair[0], pair[1]


def _number_of(source: SourceSpec, known: list[SourceSpec], taken: Collection[int]) -> int:
    """Its place in `known`, which it joins if no earlier phase had it."""
    for number, other in enumerate(known):
        if number not in taken and other.selects_as(source):
            if replace(source, name=other.name, storage_options=other.storage_options) != other:
                raise ValueError(
                    f"{source.name} has other options in a later phase of the Schedule. "
                    "Give it the same ones, and the same exclude, in each."
                )
            return number
    known.append(source)
    return len(known) - 1


def _shown(spec: DataSpec, phase: PhaseSpec) -> str:
    pairs = ((spec.sources[number], weight) for number, weight in phase.weights.items())
    return f"Mix([{', '.join(f'({source.shown()}, {weight})' for source, weight in pairs)}])"
