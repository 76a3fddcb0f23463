"""WebDataset naming: which tar members make a sample."""

import logging
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tokenstream.errors import DataError
from tokenstream.formats import limits
from tokenstream.formats.tar import SHARD_METADATA, Member

_RESERVED_FOLDER = re.compile(r"__[^/]*__($|/)")
_METADATA_NAMES = (SHARD_METADATA, f"./{SHARD_METADATA}")
_log = logging.getLogger("tokenstream")


class RawSample(NamedTuple):
    key: str
    members: dict[str, Member]  # by extension, in the case that the tar has


def is_passed_over(name: str) -> bool:
    """Hidden files, macOS's `._` files and WebDataset's `__x__` metadata are not data."""
    return name.startswith(".", name.rfind("/") + 1) or bool(_RESERVED_FOLDER.match(name))


class FileKeys:
    """Keys for loose files that go into one tar, where a key ends at its first dot."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def key_for(self, file_name: str) -> str:
        key = (file_name.rpartition(".")[0] or file_name).replace(".", "_")
        while key in self._taken:
            key = f"{key}-{len(self._taken)}"
        self._taken.add(key)
        return key


class Grouper:
    """Groups neighbouring members by key: the name up to its last part's first dot.

    With `whole_names`, as NeMo needs, the key ends at the last dot instead.
    """

    def __init__(self, label: str, *, whole_names: bool = False, check_order: bool = True) -> None:
        self._label = label
        self._whole_names = whole_names
        self._check_order = check_order
        self._fields_seen: dict[str, int] = {}
        self.shard_metadata: bytes | None = None

    def samples(self, members: Iterable[Member]) -> Iterator[RawSample]:
        sample: RawSample | None = None
        left_out: list[str] = []
        size, largest = 0, limits.BLOCK.value()
        for member in self._data(members):
            name = member.name
            last_part = name.rfind("/") + 1
            dot = name.rfind(".", last_part) if self._whole_names else name.find(".", last_part)
            if dot < 0 or member.kind == "link":
                left_out.append(name)
                continue
            if member.kind == "sparse":
                raise DataError(
                    f"{self._label}: {name!r} is stored as a sparse file, which is not supported. "
                    "Make the tar again without --sparse."
                )
            key, extension = name[:dot], name[dot + 1 :]
            if sample is None or key != sample.key:
                if sample is not None:
                    yield self._checked(sample)
                sample, size = RawSample(key, {}), 0
            elif extension.lower() in map(str.lower, sample.members):
                raise DataError(
                    f"{self._label}: the sample {key!r} has two {extension!r} members. "
                    "Give each sample a key of its own."
                )
            if (size := size + len(member.data)) > largest:
                limits.BLOCK.check(size, f"{self._label}: the sample {key!r}")
            sample.members[extension] = member
        if sample is not None:
            yield self._checked(sample)
        if left_out:
            _log.warning(
                "%s: %d links or members with no extension are in no sample (first: %r)",
                self._label,
                len(left_out),
                left_out[0],
            )

    def _data(self, members: Iterable[Member]) -> Iterator[Member]:
        """manifest.json is the shard's metadata, unless a neighbour shares its key."""
        held: Member | None = None
        previous = ""
        for member in members:
            name = member.name
            if is_passed_over(name):
                continue
            if held is not None and name.startswith(held.name.removesuffix("json")):
                self.shard_metadata = None
                yield held
            held = None
            is_metadata = name in _METADATA_NAMES and member.kind == "file"
            if is_metadata and not previous.startswith(name.removesuffix("json")):
                held, self.shard_metadata = member, member.data
            else:
                previous = name
                yield member

    def _checked(self, sample: RawSample) -> RawSample:
        # A key may recur as a whole sample. With other fields, it is one sample torn in two.
        if self._check_order and not self._whole_names:
            fields = hash(frozenset(sample.members))
            if self._fields_seen.setdefault(sample.key, fields) != fields:
                raise DataError(
                    f"{self._label}: the members of the sample {sample.key!r} are not next to each "
                    "other, so it would be read as two. Make the tar again with --sort=name."
                )
        return sample
