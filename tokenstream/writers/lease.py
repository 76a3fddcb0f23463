"""One job at a time for a folder, among processes and machines.

On one machine a file lock decides, and the system frees it when its holder dies. Between machines
a lease in the folder does. A holder that was only paused finds out that it was taken over when its
`Owner` next checks.
"""

import json
import logging
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tokenstream.errors import StorageError
from tokenstream.formats.index.manifest import checksum
from tokenstream.storage import Storage, urls
from tokenstream.storage.cache import derived
from tokenstream.storage.leases import Lease, Timing
from tokenstream.writers.claims import Owner

log = logging.getLogger("tokenstream")

LEASE_NAME = "tokenstream.lease"

_VERSION = 1
_TIMING = Timing(renew=5.0, expire=60.0, poll=1.0)


@contextmanager
def lease(storage: Storage, folder: str, owner: Owner) -> Iterator[Callable[[], None]]:
    """Wait until no one else holds `folder`, then hold it. Yields a way to let go early."""
    if urls.protocol(folder) == "hf":
        raise StorageError(
            f"Cannot write {urls.redact(folder)}: each file and each renewal of the job's lease "
            "would be a commit, and the Hub allows few. Write to a local folder, and then upload "
            "that with `hf upload`."
        )
    url = urls.join(folder, LEASE_NAME)
    lock = "lease-" + checksum(f"{socket.gethostname()} {urls.redact(folder)}".encode())
    if storage.stat(url):
        log.warning(
            "Another run holds %s. Waiting until it ends or is found dead.", urls.redact(url)
        )
    with derived.lock(lock):
        machine = _machine_name(lock)

        def content() -> bytes:
            holder = {"machine": machine, "owner": owner.token}
            return json.dumps({"version": _VERSION, **holder, "time": time.time()}).encode()

        # We hold this machine's lock, so an earlier holder with its name is dead.
        held = Lease(storage, url, machine.encode(), content, _TIMING)
        held.acquire()
        owner.hold(LEASE_NAME)
        stop_renewing = held.keep_renewing(lambda: owner.is_named_in(LEASE_NAME))

        def release() -> None:
            stop_renewing()
            with suppress(StorageError):  # It expires by itself.
                owner.let_go(LEASE_NAME)

        try:
            yield release
        finally:
            release()


def _machine_name(lock: str) -> str:
    """The same for every process that shares the lock, and for no other."""
    name = derived.load(f"locks/{lock}.name")
    if not name:
        derived.store(f"locks/{lock}.name", name := secrets.token_hex(8).encode())
    return name.decode()
