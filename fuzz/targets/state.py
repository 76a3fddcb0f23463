"""A loader's state, as JSON with its seal spelled out, so that those values are mutated too."""

import json
from contextlib import suppress
from itertools import islice
from typing import Any

from fuzz.targets import BaseTarget
from tokenstream.errors import StateError
from tokenstream.plan.lanes import Ranks, Steps, count_steps, lane_rows
from tokenstream.plan.position import Identity, Position, State, check_identity, read_state

IDENTITY = Identity(
    {"shuffle": True, "seed": 3, "seq_len": 8},
    [{"data": "0123456789abcdef", "shards": 2, "where": {"language": ["en"] * 40}, "eos_id": 1}],
)
EPOCH_ROWS = 1000


def reseal(saved: Any) -> None:
    """Turn a seal that is spelled out into text, with the digest of the state around it."""
    options = saved["options"]
    if isinstance(seal := options["shuffle"], dict):
        options["shuffle"] = seal["shuffle"]
        seal["digest"] = Identity(options, saved["sources"]).digest()
        options["shuffle"] = json.dumps(seal)


class Target(BaseTarget):
    takes_json = True

    def seeds(self) -> list[bytes]:
        saved = State(Position(1, 40), IDENTITY, 16, order=2, notes={"a": [1]}).to_dict()
        seal = saved["options"]["shuffle"]
        return [
            json.dumps(saved | {"options": saved["options"] | {"shuffle": shuffle}}).encode()
            for shuffle in (seal, json.loads(seal), True)
        ]

    def run(self, data: bytes) -> object:
        try:
            saved = json.loads(data)
        except (ValueError, RecursionError):
            return None
        with suppress(LookupError, TypeError, AttributeError, RecursionError):
            reseal(saved)
        state = read_state(saved)
        with suppress(StateError):
            check_identity(state.identity, IDENTITY)
        lane_rows(EPOCH_ROWS, state.lanes, state.lanes - 1)
        steps = count_steps(EPOCH_ROWS - state.position.rows, 4, drop_last=False)
        return list(islice(Steps(state.position.rows, range(steps), 2, Ranks(1, 2)), 2))
