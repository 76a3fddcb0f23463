"""Who is writing a folder. The last writer to claim it owns it, and any earlier one stops."""

import json
import secrets
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from tokenstream.errors import ExistsError, NotFoundError
from tokenstream.storage import Storage, urls

CLAIM_NAME = ".tokenstream-claim"

_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Claim:
    job: str | None = None  # A rerun of the same job may continue it.
    stage: str | None = None  # The hidden folder that is written to. None writes in place.
    done: bool = False  # The output is whole, and only tidying is left.
    note: Any = None  # What a rerun needs to report on a job that is done.


class Owner:
    """One writer of a folder. It goes to the workers too.

    The claim, and the lease of a job, hold its token. It must `check` them before each change to
    the folder, since it may have been paused for any length of time.
    """

    def __init__(self, storage: Storage, folder: str) -> None:
        self.token = secrets.token_hex(8)
        self._storage = storage
        self._folder = folder
        self._held: set[str] = set()

    def hold(self, name: str) -> None:
        self._held = self._held | {name}

    def let_go(self, name: str) -> None:
        """Remove the file, if it is still ours."""
        is_ours = name in self._held and self.is_named_in(name)
        self._held = self._held - {name}
        if is_ours:
            self._storage.remove(urls.join(self._folder, name))

    def is_named_in(self, name: str) -> bool:
        try:
            return self.token.encode() in self._storage.read(urls.join(self._folder, name))
        except NotFoundError:
            return False

    def check(self) -> None:
        if not all(map(self.is_named_in, self._held)):
            raise ExistsError(
                f"{urls.redact(self._folder)} was taken over by another writer, so this one has "
                "stopped. Run one writer at a time, or give each a folder of its own."
            )

    def write_claim(self, claim: Claim) -> None:
        self.check()
        stored = {"version": _VERSION, "owner": self.token, "claim": asdict(claim)}
        self._storage.write(urls.join(self._folder, CLAIM_NAME), json.dumps(stored).encode())
        self.hold(CLAIM_NAME)


def read_claim(storage: Storage, folder: str) -> Claim | None:
    with suppress(NotFoundError, ValueError, KeyError, TypeError):
        return Claim(**json.loads(storage.read(urls.join(folder, CLAIM_NAME)))["claim"])
    return None
