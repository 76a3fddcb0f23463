"""A tar, plain or compressed. The first byte says how it is stored."""

import gzip
import io
import tarfile
from contextlib import suppress

import zstandard

from fuzz.samples import SAMPLES
from fuzz.targets import BaseTarget
from tokenstream.catalog.scanning import SampleStream, scan
from tokenstream.errors import DamagedError
from tokenstream.formats import tar
from tokenstream.formats.index.builder import table_ranges
from tokenstream.formats.index.manifest import Manifest, decode_manifest
from tokenstream.formats.index.table import RunTable, check_table
from tokenstream.formats.samples.decode import decode_sample
from tokenstream.formats.samples.encode import encode_sample
from tokenstream.storage import Storage


def mend_headers(data: bytes) -> bytes:
    """With the right checksum in each record that has the bytes that end a checksum."""
    mended = bytearray(data)
    for at in range(0, len(data) - tar.RECORD + 1, tar.RECORD):
        if mended[at + 154 : at + 156] == b"\0 ":
            mended[at + 148 : at + 156] = b" " * 8
            mended[at + 148 : at + 155] = b"%06o\0" % sum(mended[at : at + tar.RECORD])
    return bytes(mended)


def in_frames(data: bytes, size: int) -> bytes:
    return b"".join(zstandard.compress(data[at : at + size]) for at in range(0, len(data), size))


FORMS = (
    bytes,  # unmended, so that the compressed streams' own readers are reached
    mend_headers,
    lambda data: gzip.compress(mend_headers(data), 1),
    lambda data: in_frames(mend_headers(data), 1024),
    lambda data: in_frames(mend_headers(data), 700),
)


def gnu_tar() -> bytes:
    link = tarfile.TarInfo("link.txt")
    link.type, link.linkname = tarfile.SYMTYPE, "a" * 120
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        archive.addfile(tarfile.TarInfo("folder/" * 20 + "a.txt"))
        archive.addfile(link)
    return buffer.getvalue()


class Target(BaseTarget):
    def seeds(self) -> list[bytes]:
        members = [encode_sample(sample).data for sample in SAMPLES]
        whole = b"".join(members) + tar.ending(b"{}")
        return [
            *(bytes([form]) + whole for form in range(len(FORMS))),
            *(b"\0" + form(whole) for form in FORMS[2:]),
            *(b"\1" + sample + tar.END for sample in members),
            b"\1" + gnu_tar(),
        ]

    def run(self, data: bytes) -> object:
        if not data:
            return None
        path, storage = self.scratch / "shard.tar", Storage()
        path.write_bytes(FORMS[data[0] % len(FORMS)](data[1:]))
        entry, index = scan(storage, storage.stat(str(path)))
        try:
            decode_manifest(Manifest([entry], {}).encode(), "m")
            for number, (start, end) in enumerate(table_ranges(entry)):
                check_table(RunTable(index[start:end], "t"), entry, number, "t")
        except DamagedError as error:
            raise AssertionError("what a scan made is refused") from error
        keys = []
        for key, members in SampleStream(storage, str(path), entry):
            keys.append(key)
            with suppress(DamagedError):
                decode_sample(key, {name: m.data for name, m in members.items()}, "shard", None)
        return keys
