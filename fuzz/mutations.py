"""Changes to JSON that leave it JSON, which few changes to its bytes do."""

import json
import random
from collections.abc import Iterator
from typing import Any

_NUMBERS = [0, 1, -1, 2, 255, 65_536, 2**31, 2**32, 10**11, 2**63, 2**64 - 1, 2**69]
_OTHERS = [None, True, False, 0.5, float("nan"), float("inf"), "", "../x", "\ud800", [], {}, [[]]]


def mutate_json(data: bytes, chance: random.Random) -> bytes:
    try:
        root = [json.loads(data)]
        places = list(_places(root))
    except (ValueError, RecursionError):
        return data
    parent, key = chance.choice(places)
    value, (other_parent, other_key) = parent[key], chance.choice(places)
    choice = chance.randrange(8)
    if choice == 0 and parent is not root:
        del parent[key]
    elif choice == 1 and isinstance(parent, list):
        parent.insert(key, value)
    elif choice == 2:
        parent[key] = json.loads(json.dumps(other_parent[other_key]))
    elif choice < 6 and type(value) is int:
        parent[key] = chance.choice([value + 1, value - 1, value * 2, value // 2])
    else:
        parent[key] = chance.choice(_NUMBERS + _OTHERS)
    return json.dumps(root[0], separators=(",", ":")).encode()


def _places(parent: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(parent, dict | list):
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            yield parent, key
            yield from _places(parent[key])
