"""Content identifiers: https://github.com/multiformats/cid."""

import base64
import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from tokenstream.errors import DataError

RAW, DAG_PB = 0x55, 0x70
IDENTITY, SHA2_256 = 0x00, 0x12

_BASE58 = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
_BASE36 = "0123456789abcdefghijklmnopqrstuvwxyz"
_SHORTEST_DIGEST = 20
_LONGEST_DIGEST = 2048  # An inlined block is its own digest.
_LONGEST_TEXT = 2 * _LONGEST_DIGEST + 100
_HASHES: dict[int, Callable[[bytes], Any]] = {
    SHA2_256: hashlib.sha256,
    0x13: hashlib.sha512,
    0x14: hashlib.sha3_512,
    0x16: hashlib.sha3_256,
    0xB220: lambda data: hashlib.blake2b(data, digest_size=32),
}


class CID(NamedTuple):
    """Versions 0 and 1 of one block are equal here."""

    codec: int
    hash_code: int
    digest: bytes

    @classmethod
    def parse(cls, text: str) -> "CID":
        with suppress(ValueError, LookupError):
            data = _from_text(text)
            cid, end = cls.read(data, 0)
            if end == len(data):
                return cid
        raise ValueError(
            f"{text[:100]!r} is not a CID. An IPFS URL looks like ipfs://bafy.../path or "
            "ipfs://Qm.../path."
        )

    @classmethod
    def read(cls, data: bytes, at: int) -> tuple["CID", int]:
        """The binary CID at `at`, and where it ends."""
        codec = DAG_PB
        if data[at : at + 2] != b"\x12\x20":  # Version 0 is a bare SHA-256 multihash.
            version, at = read_varint(data, at)
            if version != 1:
                raise ValueError(f"CID version {version}")
            codec, at = read_varint(data, at)
        hash_code, at = read_varint(data, at)
        length, at = read_varint(data, at)
        if at + length > len(data) or length > _LONGEST_DIGEST:
            raise ValueError("a CID is cut short or too long")
        return cls(codec, hash_code, data[at : at + length]), at + length

    def __str__(self) -> str:
        head = b"".join(map(varint, (1, self.codec, self.hash_code, len(self.digest))))
        return "b" + base64.b32encode(head + self.digest).decode().rstrip("=").lower()

    def matches(self, block: bytes) -> bool:
        if self.hash_code not in _HASHES or len(self.digest) < _SHORTEST_DIGEST:
            raise DataError(
                f"The block {self} cannot be verified: it uses the hash function "
                f"{self.hash_code:#x}. Add the data to IPFS again, with sha2-256."
            )
        return bool(_HASHES[self.hash_code](block).digest().startswith(self.digest))


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("a number is cut short")


def varint(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def _from_text(text: str) -> bytes:
    if len(text) > _LONGEST_TEXT:
        raise ValueError("too long")
    if text.startswith("Qm"):
        return _from_digits(text, _BASE58)
    base, digits = text[0].lower(), text[1:]
    if base == "b":
        return base64.b32decode(digits.upper() + "=" * (-len(digits) % 8))
    if base == "f":
        return bytes.fromhex(digits)
    if base == "k":
        return _from_digits(digits.lower(), _BASE36)
    if base == "z":
        return _from_digits(digits, _BASE58)
    raise ValueError("unknown base")


def _from_digits(digits: str, alphabet: str) -> bytes:
    number = 0
    for digit in digits:
        number = number * len(alphabet) + alphabet.index(digit)
    return number.to_bytes((number.bit_length() + 7) // 8, "big")
