"""Pairing each manifest line with its own audio, whatever names repeat between tars."""

from __future__ import annotations

import posixpath
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenstream.audio.nemo.files import CorpusFiles
from tokenstream.audio.nemo.manifest import SHARDED_MANIFESTS, Line, recording_name, shard_number
from tokenstream.errors import DataError
from tokenstream.storage import urls


class Pairing:
    """Finds the member that a line names. Members are numbered through all the tars, in order.

    A line is looked for in the tar that its sharded manifest belongs to, else in the tar that its
    `shard_id` names, else in all of them. Where that leaves a choice, it is an error to guess.
    """

    def __init__(self, files: CorpusFiles, names: Iterable[Iterable[str]]) -> None:
        """`names` gives the member names of each tar."""
        self._files = files
        self._starts = [0]  # each tar's first member, and then the number of members
        whole, stems = array("Q"), array("Q")
        for tar_names in names:
            for name in tar_names:
                whole.append(_hash(_plain(name)))
                stems.append(_hash(_stem(name)))
            self._starts.append(len(whole))
        self._by_name, self._by_stem = _Lookup(whole), _Lookup(stems)
        self.names_repeat = self._by_name.repeats
        self._claims = array("Q", bytes(8 * len(whole)))
        self._tars_by_number = _by_number([tar.url for tar in files.tars])
        self._own_tar = self._pair_files()

    def find(self, manifest: int, line: Line) -> int | None:
        path, tar = _plain(line.path), self._expected_tar(manifest, line)
        member = self._search(path, tar, manifest, line)
        # NeMo's classic loader ignores shard_id, so sets with stale ones are in use.
        may_be_stale = tar is not None and self._members(tar) and not self._by_stem.repeats
        if member is None and may_be_stale:
            member = self._search(path, None, manifest, line)
        return member

    def tar_of(self, member: int) -> int:
        return bisect_right(self._starts, member) - 1

    def first_member(self, tar: int) -> int:
        return self._starts[tar]

    def expected_tar(self, manifest: int, line: Line) -> int | None:
        """The tar that should hold a line's audio, if anything says so."""
        return 0 if len(self._files.tars) == 1 else self._expected_tar(manifest, line)

    def unclaimed(self) -> int:
        """How many members no line has named so far."""
        return self._claims.count(0)

    def _expected_tar(self, manifest: int, line: Line) -> int | None:
        if self._own_tar is not None:
            return self._own_tar[manifest]
        tars = self._tars_by_number.get(line.shard_id, [])
        return tars[0] if len(tars) == 1 else None

    def _members(self, tar: int | None) -> range:
        if tar is None:
            return range(self._starts[-1])
        return range(self._starts[tar], self._starts[tar + 1])

    def _search(self, path: str, tar: int | None, manifest: int, line: Line) -> int | None:
        recording, members = recording_name(path), self._members(tar)
        if tar is None and self._belongs_elsewhere(line):
            return None
        for lookup, name, claimant in (
            (self._by_name, path, path),
            (self._by_name, recording, recording),
            (self._by_stem, _stem(path), path),
            (self._by_stem, _stem(recording), recording),
        ):
            found = lookup.find(_hash(name), members)
            if len(found) > 1:
                first, second = (self._tar_name(self.tar_of(member)) for member in found[:2])
                raise DataError(
                    f"{self._files.place(manifest, line)}: {line.path!r} could be a file in "
                    f"{first} or another in {second}. Give each tar a manifest of its own, or each "
                    "line a shard_id, and keep names unique within a tar."
                )
            if found:
                claim = _hash(f"{line.shard_id}/{claimant}")
                if self._claims[found[0]] not in (0, claim):
                    raise DataError(
                        f"{self._files.place(manifest, line)}: {line.path!r} leads to the same "
                        f"file in {self._tar_name(self.tar_of(found[0]))} as a line with another "
                        "path or shard_id, so one would get the wrong audio. Give all the tars, "
                        "and name each member exactly as its tar does."
                    )
                self._claims[found[0]] = claim
                return found[0]
        return None

    def _belongs_elsewhere(self, line: Line) -> bool:
        """Whether the line names a tar that was not given, and its name proves nothing."""
        numbered = None not in self._tars_by_number
        absent = line.shard_id is not None and line.shard_id not in self._tars_by_number
        return numbered and absent and (self.names_repeat or _stem(line.path).isdigit())

    def _pair_files(self) -> list[int] | None:
        """The tar of each manifest, when each has one."""
        manifests, tars = self._files.manifests, self._files.tars
        numbers = [shard_number(urls.name(manifest.url)) for manifest in manifests]
        stems = [urls.name(manifest.url).partition(".")[0] for manifest in manifests]
        tar_stems = [urls.name(tar.url).partition(".")[0] for tar in tars]
        sharded = len(manifests) > 1 or stems[0] in tar_stems or stems[0].startswith("manifest_")
        matches = [self._tars_by_number.get(number, []) for number in numbers]
        by_number = None not in numbers and all(len(match) == 1 for match in matches)
        # Several manifests may also be parts of one, so their numbers need to mean tars.
        named_as_shards = set(stems) <= set(tar_stems) or all(
            urls.name(urls.parent(manifest.url)) == SHARDED_MANIFESTS for manifest in manifests
        )
        if sharded and by_number and (named_as_shards or len(manifests) == len(tars)):
            return [match[0] for match in matches]
        tar_numbers = [shard_number(urls.name(tar.url)) for tar in tars]
        in_step = numbers == tar_numbers or None in (*numbers, *tar_numbers)
        if len(manifests) == len(tars) > 1 and in_step and self.names_repeat:
            return list(range(len(tars)))
        return None

    def _tar_name(self, tar: int) -> str:
        return urls.redact(self._files.tars[tar].url)


class _Lookup:
    """Hashes to member numbers, in 16 bytes a member, where a dict would take ten times that."""

    def __init__(self, hashes: array[int]) -> None:
        unsorted = np.frombuffer(hashes, np.uint64)
        order = np.argsort(unsorted, kind="stable")
        in_order = unsorted[order]
        self.repeats = bool((in_order[1:] == in_order[:-1]).any())
        self._hashes, self._members = in_order.data, order.data

    def find(self, hashed: int, among: range) -> list[int]:
        """The first two matches."""
        low = bisect_left(self._hashes, hashed)
        high = bisect_right(self._hashes, hashed, low)
        low = bisect_left(self._members, among.start, low, high)
        return [member for member in self._members[low : min(high, low + 2)] if member in among]


def _by_number(tar_urls: list[str]) -> dict[int | None, list[int]]:
    tars = defaultdict(list)
    for tar, url in enumerate(tar_urls):
        tars[shard_number(urls.name(url))].append(tar)
    return dict(tars)


def _plain(name: str) -> str:
    return name.removeprefix("./").lstrip("/")


def _stem(name: str) -> str:
    """What NeMo's classic loader matches on."""
    return posixpath.splitext(name.replace("\\", "/").rpartition("/")[2])[0]


def _hash(name: str) -> int:
    return xxh3_64_intdigest(name.encode(errors="surrogatepass")) or 1
