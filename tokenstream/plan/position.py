"""A loader's position, and the saved state that ties it to the data and the options."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import xxhash

from tokenstream.errors import StateError, check_version

# A position means something only in the order that this version's plans give.
VERSION = 1

_LONGEST_VALUE = 120


class Position(NamedTuple):
    epoch: int
    rows: int  # of the stream, over all ranks, that have been delivered or skipped


class Identity(NamedTuple):
    """All that fixes the stream besides the lanes, as plain data."""

    options: dict[str, Any]
    sources: list[dict[str, Any]]


class State(NamedTuple):
    position: Position
    lanes: int
    identity: Identity

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "epoch": self.position.epoch,
            "rows": self.position.rows,
            "lanes": self.lanes,
            "options": _brief(self.identity.options),
            "sources": [_brief(source) for source in self.identity.sources],
        }


def read_state(state: object) -> State:
    if isinstance(state, Mapping) and "version" in state:
        check_version("The loader state", state["version"], VERSION)
        epoch, rows, lanes = (state.get(name) for name in ("epoch", "rows", "lanes"))
        options, sources = state.get("options"), state.get("sources")
        if (
            (type(epoch) is int and type(rows) is int and type(lanes) is int)
            and min(epoch, rows, lanes - 1) >= 0
            and (isinstance(options, Mapping) and isinstance(sources, list | tuple))
            and all(isinstance(source, Mapping) for source in sources)
        ):
            identity = Identity(dict(options), [dict(source) for source in sources])
            return State(Position(epoch, rows), lanes, identity)
    raise StateError(
        f"This is not a state from a tokenstream loader's state_dict(): {state!r:.200}"
    )


def check_identity(saved: Identity, current: Identity) -> None:
    differences = list(_differences("", saved.options, current.options))
    if len(saved.sources) != len(current.sources):
        differences.append(
            f"sources: {len(saved.sources)} in the state, {len(current.sources)} here"
        )
    else:
        for number, pair in enumerate(zip(saved.sources, current.sources, strict=True)):
            differences += _differences(
                f"source {number}, " if len(saved.sources) > 1 else "", *pair
            )
    if differences:
        raise refusal("; ".join(differences))


def refusal(difference: str) -> StateError:
    return StateError(
        f"The loader state belongs to another stream ({difference}). "
        "Use the same data and options, or start afresh without the state."
    )


def _differences(label: str, saved: dict[str, Any], current: dict[str, Any]) -> Iterator[str]:
    saved, current = _brief(saved), _brief(current)
    for name in dict.fromkeys([*current, *saved]):
        if saved.get(name) != current.get(name):
            yield f"{label}{name}: {saved.get(name)!r} in the state, {current.get(name)!r} here"


def _brief(values: Mapping[str, Any]) -> dict[str, Any]:
    """Plain JSON types, without the Nones, and with a digest in place of each long value."""
    brief = {}
    for name, value in values.items():
        text = json.dumps(value, sort_keys=True)
        if len(text) > _LONGEST_VALUE:
            brief[name] = f"digest {xxhash.xxh3_64_hexdigest(text.encode())}"
        elif value is not None:
            brief[name] = json.loads(text)
    return brief
