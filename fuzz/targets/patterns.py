"""A path from a NeMo config, with braces or NeMo's stand-ins for them."""

from fuzz.targets import BaseTarget
from tokenstream.audio.nemo.manifest import (
    manifest_name,
    recording_name,
    shard_number,
    tar_name,
    with_braces,
)
from tokenstream.storage import urls


class Target(BaseTarget):
    def seeds(self) -> list[bytes]:
        patterns = [
            tar_name("_OP_0..7_CL_"),
            manifest_name("{00..12..3}"),
            "bucket(1..2)/{a,b{c..e}}/audio_[1,2]<3..1>.tar",
            "https://host/talk-sub2.wav?x={1,2}",
        ]
        return [pattern.encode() for pattern in patterns]

    def run(self, data: bytes) -> object:
        try:
            paths = urls.expand_braces(with_braces(data.decode("utf-8", "surrogateescape")))
        except ValueError as error:
            if "limit" in str(error):  # A pattern is an argument, so this is how it is refused.
                return None
            raise
        return [(shard_number(urls.name(path)), recording_name(path)) for path in paths[:4]]
