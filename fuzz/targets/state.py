"""A loader's state, as JSON with its seal spelled out, so that those values are mutated too."""

import json
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import tokenstream as ts
from fuzz.targets import BaseTarget
from tokenstream.plan.position import Identity, read_state


def reseal(saved: Any) -> None:
    """Turn a seal that is spelled out into text, with the digest of the state around it."""
    options = saved["options"]
    if isinstance(seal := options["shuffle"], dict):
        options["shuffle"] = seal["shuffle"]
        seal["digest"] = Identity(options, saved["sources"]).digest()
        options["shuffle"] = json.dumps(seal)


class Target(BaseTarget):
    takes_json = True

    def __init__(self, scratch: Path) -> None:
        super().__init__(scratch)
        self._sources = [scratch / "a", scratch / "b"]
        for number, folder in enumerate(self._sources):
            with ts.ShardWriter(folder) as writer:
                for length in range(1, 12):
                    writer.write_tokens(
                        [number] * length, loss_mask=[1] * length if number else None
                    )
        self._loader = self._loader_of([1, 2], 16)
        self._fresh = self._loader.state_dict()

    def _loader_of(self, weights: list[int], seq_len: int) -> Any:
        mix = ts.Mix(zip(self._sources, weights, strict=True))
        return ts.DataLoader(ts.PackedDataset(mix, seq_len=seq_len, lanes=2, threads=1))

    def seeds(self) -> list[bytes]:
        earlier, later = self._loader_of([3, 1], 12), self._loader_of([1, 2], 16)
        earlier.seek(5)
        later.continue_from(earlier.state_dict())
        later.seek(3)
        seeds = []
        for saved in (earlier.state_dict(), later.state_dict()):
            seal = saved["options"]["shuffle"]
            for shuffle in (seal, json.loads(seal), True):
                seeds.append(saved | {"options": saved["options"] | {"shuffle": shuffle}})
        return [json.dumps(seed).encode() for seed in seeds]

    def run(self, data: bytes) -> object:
        try:
            saved = json.loads(data)
        except (ValueError, RecursionError):
            return None
        with suppress(LookupError, TypeError, AttributeError, RecursionError):
            reseal(saved)
        read_state(saved)
        loader = self._loader
        loader.load_state_dict(self._fresh)
        loader.continue_from(saved)  # It is load_state_dict where nothing has changed.
        return loader.progress(), loader.state_dict(), list(islice(loader, 2))
