"""One job at a time for a folder, among processes and machines.

On one machine a file lock decides, and the system frees it when its holder dies. Between machines
the holder keeps rewriting a small file in the folder, and one that stops changing is taken over.
A holder that was only paused finds that out when its `Owner` next checks.
"""

import json
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tokenstream.errors import ExistsError, NotFoundError, StorageError
from tokenstream.formats.index.manifest import checksum
from tokenstream.storage import Storage, urls
from tokenstream.storage.cache import derived
from tokenstream.writers.claims import Owner

log = logging.getLogger("tokenstream")

LEASE_NAME = "tokenstream.lease"

_VERSION = 1
_RENEW_SECONDS = 5.0
_EXPIRE_SECONDS = 60.0
_POLL_SECONDS = 1.0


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

        _acquire(storage, url, machine, content)
        owner.hold(LEASE_NAME)
        released = threading.Event()

        def renew() -> None:
            while not released.wait(_RENEW_SECONDS):
                with suppress(StorageError):
                    if owner.is_named_in(LEASE_NAME) and not released.is_set():
                        storage.write(url, content())

        def release() -> None:
            released.set()
            thread.join(_POLL_SECONDS)
            with suppress(StorageError):  # It expires by itself.
                owner.let_go(LEASE_NAME)

        thread = threading.Thread(target=renew, name="tokenstream-lease", daemon=True)
        thread.start()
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


def _acquire(storage: Storage, url: str, machine: str, content: Callable[[], bytes]) -> None:
    seen, seen_at = None, 0.0
    while True:
        try:
            held = storage.read(url)
        except NotFoundError:
            with suppress(ExistsError):
                return storage.write(url, content(), exclusive=True)
            time.sleep(_POLL_SECONDS)
            continue
        if machine.encode() in held:  # We hold this machine's lock, so that holder is dead.
            return storage.write(url, content())
        if held != seen:
            seen, seen_at = held, time.monotonic()
        elif time.monotonic() - seen_at > _EXPIRE_SECONDS:
            # Of several that take over at once, the last to write finds its own name next time.
            storage.write(url, content())
            time.sleep(_RENEW_SECONDS)
        time.sleep(_POLL_SECONDS)
