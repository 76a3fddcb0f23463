"""Verified blocks from gateways: https://specs.ipfs.tech/http-gateways/trustless-gateway/."""

import logging
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

from tokenstream.errors import StorageError
from tokenstream.storage import urls
from tokenstream.storage.http.client import HTTPClient, Response, host_of
from tokenstream.storage.ipfs.cid import CID, IDENTITY, read_varint
from tokenstream.storage.ipfs.discovery import find_gateways
from tokenstream.storage.retry import Backoff, Fault, Retrier, Unreachable, WrongBytes

log = logging.getLogger("tokenstream")

_LARGEST_BLOCK = 4 * 2**20
_RAW = "application/vnd.ipld.raw"
_CAR = "application/vnd.ipld.car"
_UNASKED_BYTES = 2 * 2**20
_BYTES_PER_SECTION = 256  # Its CID, and its cost in time and memory.
_CAR_STRIKES = 3
_CAR_PAUSE_SECONDS = 120


class Gateways:
    """Asks one gateway until it fails, and then the next."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._addresses = find_gateways(options)
        self._client = HTTPClient(options.get("headers"))
        self._current = 0
        # How many CAR streams in a row were refused or off range, and when the last one was.
        self._strikes: dict[str, tuple[int, float]] = {}
        self._warned_about: set[str] = set()

    def block(self, cid: CID, retrier: Retrier) -> bytes:
        if cid.hash_code == IDENTITY:
            return cid.digest
        return retrier.run(lambda: self._block_from_any(cid, retrier))

    def car_stream(self, cid: CID, start: int, end: int, retrier: Retrier) -> "CARStream | None":
        """The blocks of a range of a file in one request, if the gateway can do that."""
        address = self._addresses[self._current]
        strikes, last = self._strikes.get(address, (0, 0.0))
        if strikes >= _CAR_STRIKES and time.monotonic() < last + _CAR_PAUSE_SECONDS:
            return None
        query = f"format=car&dag-scope=entity&entity-bytes={start}:{end - 1}"
        accept = {"Accept": f"{_CAR}; version=1; order=dfs; dups=y"}
        try:
            response = self._client.request(f"{address}/ipfs/{cid}?{query}", retrier, accept)
        except Fault as fault:
            self.failed(address, fault, retrier)
            return None
        if response.status == 200 and response.headers.get("Content-Type", "").startswith(_CAR):
            return CARStream(self, address, response, retrier)
        response.text()
        if response.status not in (404, 410, 451):
            self.rate_car(address, useful=False)
        return None

    def rate_car(self, address: str, *, useful: bool) -> None:
        """A gateway whose CAR streams keep being useless is asked for none for a while."""
        strikes, _ = self._strikes.get(address, (0, 0.0))
        self._strikes[address] = (0 if useful else strikes + 1, time.monotonic())

    def failed(self, address: str, fault: Fault, retrier: Retrier) -> None:
        """Move on to the next gateway, or wait for the only one."""
        self._switch_from(address, fault)
        if len(self._addresses) == 1:
            Backoff(retrier).wait(fault)
        else:
            retrier.counters.add("retries")

    def _switch_from(self, address: str, reason: Exception) -> None:
        if self._addresses[self._current] == address:
            self._current = (self._addresses.index(address) + 1) % len(self._addresses)
        if isinstance(reason, WrongBytes) and address not in self._warned_about:
            self._warned_about.add(address)
            log.warning("Discarded an answer: %s.", str(reason))

    def _block_from_any(self, cid: CID, retrier: Retrier) -> bytes:
        failures: list[Exception] = []
        first = self._current
        for address in self._addresses[first:] + self._addresses[:first]:
            if failures:
                retrier.counters.add("retries")
            try:
                return self._block_from(address, cid, retrier)
            except (Fault, StorageError) as error:
                failures.append(error)
                self._switch_from(address, error)
        reasons = "; ".join(map(str, failures))
        faults = [failure for failure in failures if isinstance(failure, Fault)]
        if not faults:
            # Not NotFoundError: only a verified folder proves that a file does not exist.
            raise StorageError(
                f"Cannot {retrier.action}: {reasons}. Check that the data is still pinned, and "
                "that IPFS_GATEWAY names a gateway that reaches it."
            )
        kinds = {type(fault) for fault in faults}
        most_hopeful = next(kind for kind in (Fault, Unreachable, WrongBytes) if kind in kinds)
        combined = most_hopeful(reasons)
        combined.wait_seconds = max(fault.wait_seconds for fault in faults)
        raise combined

    def _block_from(self, address: str, cid: CID, retrier: Retrier) -> bytes:
        url = f"{address}/ipfs/{cid}?format=raw"
        with closing(self._client.request(url, retrier, {"Accept": _RAW})) as response:
            if response.status != 200:
                raise StorageError(f"{response.describe()} for the block {cid}")
            block = response.read(_LARGEST_BLOCK)
            if response.read(1):  # This also notices a body that was cut short.
                block = b""
        if cid.matches(block):
            return block
        if not response.headers.get("Content-Type", "").startswith(_RAW):
            raise StorageError(f"{host_of(url)} does not serve blocks that can be verified")
        raise _wrong_bytes(address, cid)


class CARStream:
    """A CAR stream, read as far as each wanted block. Nothing about it is trusted."""

    def __init__(
        self, gateways: Gateways, address: str, response: Response, retrier: Retrier
    ) -> None:
        self._gateways, self._address = gateways, address
        self._response, self._retrier = response, retrier
        self._blocks: dict[CID, bytes] = {}  # Kept, since a repeated block may be sent only once.
        self._allowance = _UNASKED_BYTES  # What may still be read beyond the blocks that were used.
        self._started = False
        self._usable = True

    def block(self, cid: CID) -> bytes | None:
        """None when this block, and those after it, must be fetched some other way."""
        if cid.hash_code == IDENTITY:
            return cid.digest
        if not self._usable:
            return None
        try:
            if self._advance_to(cid):
                if cid.matches(self._blocks[cid]):
                    self._allowance += len(self._blocks[cid]) + _BYTES_PER_SECTION
                    return self._blocks[cid]
                raise _wrong_bytes(self._address, cid)
            self._abandon()
            self._gateways.rate_car(self._address, useful=False)
        except Fault as fault:
            self._abandon()
            self._gateways.failed(self._address, fault, self._retrier)
        return None

    def close(self, *, finished: bool) -> None:
        if self._usable and finished:
            self._gateways.rate_car(self._address, useful=True)
            with suppress(Fault):
                self._response.read(1)  # At the end of the body, this frees the connection.
        self._abandon()

    def _abandon(self) -> None:
        self._usable = False
        self._response.close()

    def _advance_to(self, cid: CID) -> bool:
        try:
            if not self._started:
                self._started = True
                self._section()  # The header, whose roots prove nothing.
            while cid not in self._blocks and self._allowance >= 0:
                section = self._section()
                found, at = CID.read(section, 0)
                self._blocks[found] = section[at:]
                self._allowance -= len(section) - at + _BYTES_PER_SECTION
        except ValueError:
            return False
        return cid in self._blocks

    def _section(self) -> bytes:
        head = self._response.read(4)  # No section is shorter, and no length is longer.
        length, at = read_varint(head, 0)
        if not 4 <= length <= _LARGEST_BLOCK:
            raise ValueError("not the length of a block")
        section = head[at:] + self._response.read(length - len(head) + at)
        if len(section) < length:
            raise ValueError("a block is cut short")
        return section


def _wrong_bytes(address: str, cid: CID) -> WrongBytes:
    return WrongBytes(f"the gateway {urls.redact(address)} sent wrong bytes for the block {cid}")
