"""An npy or an npz. The first byte says which, and what is mended."""

import io
import re
import struct
import zipfile
import zlib
from contextlib import suppress

import numpy as np

from fuzz.targets import BaseTarget
from tokenstream.formats import npy
from tokenstream.formats.bf16 import arrays as bf16_arrays
from tokenstream.formats.index.encoding import Block, SampleColumns, encode_table
from tokenstream.formats.index.table import RunTable
from tokenstream.formats.samples.decode import decode_sample
from tokenstream.formats.samples.describe import describe, load_fields

ARRAYS = [
    np.arange(6, dtype="<u2").reshape(2, 3),
    np.zeros((3, 0), ">i8"),
    np.array(1.5),
    np.array(["ab", "c"]),
    np.zeros(2, [("a", "<u2"), ("é", "u1", (2,))]),
    np.zeros(4, bf16_arrays.PLAIN),
    bf16_arrays.encode(np.zeros((2, 2), bf16_arrays.PLAIN), None),
]
METAS = [np.frombuffer(b'{"batch_size": 2}', np.uint8), np.array('{"a": 1}')]


def mend_crcs(data: bytes) -> bytes:
    """With each directory entry's CRC set to that of the bytes it points to."""
    mended = bytearray(data)
    for entry in re.finditer(b"PK\1\2", data):
        at = entry.start()
        with suppress(struct.error, zlib.error):
            method, size, local = struct.unpack_from("<H8xI18xI", data, at + 10)
            start = local + 30 + sum(struct.unpack_from("<2H", data, local + 26))
            content = data[start : start + size]
            content = zlib.decompress(content, -15) if method else content
            struct.pack_into("<I", mended, at + 16, zlib.crc32(content))
    return bytes(mended)


def zipped(name: str, array: bytes) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo(f"{name}.npy"), array, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


FORMS = (
    ("npy", bytes),
    ("npz", mend_crcs),
    ("npz", lambda data: zipped("tokens", data)),
    ("npz", lambda data: zipped("_meta", data)),
)


class Target(BaseTarget):
    def seeds(self) -> list[bytes]:
        return [
            *(form + npy.write_npy(array) for array in ARRAYS for form in (b"\0", b"\2")),
            *(b"\1" + npy.write_npz([("tokens", ARRAYS[0]), ("_meta", meta)]) for meta in METAS),
            b"\1" + zipped("tokens", npy.write_npy(ARRAYS[0])),
            *(b"\3" + npy.write_npy(meta) for meta in METAS),
        ]

    def run(self, data: bytes) -> object:
        if not data:
            return None
        extension, form = FORMS[data[0] % len(FORMS)]
        member = form(data[1:])
        info = describe("a", [(extension, 0, member)], "shard")
        block = Block(0, len(member), len(member), 0, SampleColumns([(0, info)]))
        table = RunTable(encode_table([block]), "t")
        for field, array in load_fields(extension, member, "shard", None).items():
            assert table.arrays(field).shape.prod() == array.size
        return decode_sample("a", {extension: member}, "shard", None)
