"""One writer at a time for a folder, among processes and machines.

On one machine a file lock decides, and the system frees it when its holder dies. Between machines
the holder keeps rewriting a small file in the folder, and one that stops changing is taken over.
"""

import json
import logging
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from tokenstream.errors import ExistsError, NotFoundError, StorageError
from tokenstream.formats.manifest import checksum
from tokenstream.storage import Storage, cache_dir, urls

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
    with _machine_lock(folder) as machine:
        _acquire(storage, url, machine)
        released = threading.Event()

        def renew() -> None:
            while not released.wait(_RENEW_SECONDS):
                with suppress(StorageError):
                    storage.write(url, _content(machine))

        thread = threading.Thread(target=renew, name="tokenstream-lease", daemon=True)
        thread.start()
        try:
            yield
        finally:
            released.set()
            thread.join(_POLL_SECONDS)
            with suppress(StorageError):  # It expires by itself.
                storage.remove(url)


@contextmanager
def _machine_lock(folder: str) -> Iterator[str]:
    """Yields a name that is the same for every process that shares the lock."""
    locks = cache_dir() / "locks"
    name = checksum(f"{socket.gethostname()} {urls.redact(folder)}".encode())
    try:
        locks.mkdir(parents=True, exist_ok=True)
        (locks / f"{name}.id").touch()
    except OSError:
        locks, name = Path(tempfile.gettempdir()), f"tokenstream-{name}"
    lock = filelock.FileLock(locks / f"{name}.lock")
    try:
        lock.acquire(timeout=_RENEW_SECONDS)
    except filelock.Timeout:
        log.warning("Waiting for another process that is writing %s.", urls.redact(folder))
        lock.acquire()
    try:
        with open(locks / f"{name}.id", "a+") as file:
            if not file.tell():
                file.write(secrets.token_hex(8))
            file.seek(0)
            machine = file.read()
        yield machine
    finally:
        lock.release()


def _acquire(storage: Storage, url: str, machine: str) -> None:
    seen, seen_at = None, 0.0
    while True:
        try:
            held = storage.read(url)
        except NotFoundError:
            with suppress(ExistsError):
                return storage.write(url, _content(machine), exclusive=True)
            time.sleep(_POLL_SECONDS)
            continue
        if machine.encode() in held:  # We hold this machine's lock, so that holder is dead.
            return storage.write(url, _content(machine))
        if seen is None:
            log.warning("Waiting for another machine, which holds %s.", urls.redact(url))
        if held != seen:
            seen, seen_at = held, time.monotonic()
        elif time.monotonic() - seen_at > _EXPIRE_SECONDS:
            # Of several that take over at once, the last to write finds its own name next time.
            storage.write(url, _content(machine))
            time.sleep(_RENEW_SECONDS)
        time.sleep(_POLL_SECONDS)


def _content(machine: str) -> bytes:
    return json.dumps({"version": _VERSION, "machine": machine, "time": time.time()}).encode()
