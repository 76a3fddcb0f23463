"""One writer at a time for a folder, among processes and machines.

On one machine a file lock decides, and the system frees it when its holder dies. Between machines
the holder keeps rewriting a small file in the folder, and one that stops changing is taken over.
"""

import json
import logging
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tokenstream.errors import ExistsError, NotFoundError, StorageError
from tokenstream.formats.index.manifest import checksum
from tokenstream.storage import Storage, urls
from tokenstream.storage.cache import derived

log = logging.getLogger(__name__)

LEASE_NAME = "tokenstream.lease"

_VERSION = 1
_RENEW_SECONDS = 5.0
_EXPIRE_SECONDS = 60.0
_POLL_SECONDS = 1.0


@contextmanager
def lease(storage: Storage, folder: str) -> Iterator[None]:
    """Wait until no one else holds `folder`, then hold it."""
    url = urls.join(folder, LEASE_NAME)
    lock = "lease-" + checksum(f"{socket.gethostname()} {urls.redact(folder)}".encode())
    if storage.stat(url):
        log.warning(
            "Another run holds %s. Waiting until it ends or is found dead.", urls.redact(url)
        )
    with derived.lock(lock):
        holder = _machine_name(lock)
        _acquire(storage, url, holder)
        released = threading.Event()

        def renew() -> None:
            while not released.wait(_RENEW_SECONDS):
                with suppress(StorageError):
                    storage.write(url, _content(holder))

        thread = threading.Thread(target=renew, name="tokenstream-lease", daemon=True)
        thread.start()
        try:
            yield
        finally:
            released.set()
            thread.join(_POLL_SECONDS)
            with suppress(StorageError):  # It expires by itself.
                storage.remove(url)


def _machine_name(lock: str) -> str:
    """The same for every process that shares the lock, and for no other."""
    name = derived.load(f"locks/{lock}.name")
    if not name:
        derived.store(f"locks/{lock}.name", name := secrets.token_hex(8).encode())
    return name.decode()


def _acquire(storage: Storage, url: str, holder: str) -> None:
    seen, seen_at = None, 0.0
    while True:
        try:
            held = storage.read(url)
        except NotFoundError:
            with suppress(ExistsError):
                return storage.write(url, _content(holder), exclusive=True)
            time.sleep(_POLL_SECONDS)
            continue
        if holder.encode() in held:  # We hold this machine's lock, so that holder is dead.
            return storage.write(url, _content(holder))
        if held != seen:
            seen, seen_at = held, time.monotonic()
        elif time.monotonic() - seen_at > _EXPIRE_SECONDS:
            # Of several that take over at once, the last to write finds its own name next time.
            storage.write(url, _content(holder))
            time.sleep(_RENEW_SECONDS)
        time.sleep(_POLL_SECONDS)


def _content(holder: str) -> bytes:
    return json.dumps({"version": _VERSION, "machine": holder, "time": time.time()}).encode()
