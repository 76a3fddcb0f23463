"""A manifest without its checksum. One that is accepted is read with the shards it came from."""

import json
from pathlib import Path

from fuzz.samples import DataSet, with_checksum
from fuzz.targets import BaseTarget
from tokenstream.formats.index.manifest import decode_manifest


class Target(BaseTarget):
    takes_json = True

    def __init__(self, scratch: Path) -> None:
        super().__init__(scratch)
        formats = ("tar", "tar.zst", "pretokenized")
        self._sets = [DataSet(scratch / format, format) for format in formats]

    def seeds(self) -> list[bytes]:
        return [json.dumps(data_set.manifest).encode() for data_set in self._sets]

    def run(self, data: bytes) -> object:
        try:
            mended = with_checksum(json.loads(data))
        except (ValueError, AttributeError, RecursionError):
            mended = data
        if "base" in decode_manifest(mended, "m").info:
            return None  # It could name any folder or host, and the fuzzer visits none.
        return self._sets[2 if b"pretokenized" in data else b".zst" in data].read_with(mended)
