"""An output folder's life: a claim first, the manifest last, and nothing replaced unasked.

This is the one place where a folder is claimed, replaced and finished, for every writer and tool.
A free folder is written in place, under a marker that keeps readers off. One that holds an
output, or a job's work, is left as it is until its replacement is whole (see `staging.py`).
Shards that are added to a data set wait in a stage too (see `appending.py`).
"""

import logging
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tokenstream.catalog.listing import is_shard_name
from tokenstream.errors import ExistsError, StorageError
from tokenstream.formats.index.manifest import (
    MANIFEST_NAME,
    MARKER_NAME,
    Manifest,
    ShardEntry,
    index_name,
)
from tokenstream.storage import Storage, urls
from tokenstream.writers import appending, staging
from tokenstream.writers.claims import CLAIM_NAME, Claim, Owner, read_claim
from tokenstream.writers.place import DATA_SET, FileNames, Place, is_scratch

NEWEST_ORDER = 2  # The newest stream order that readers may default to for what we write.

_log = logging.getLogger("tokenstream")


class Folder:
    def __init__(self, storage: Storage, url: str, names: FileNames = DATA_SET) -> None:
        self.url = urls.normalize(url)
        self.owner = Owner(storage, self.url)
        self.root = Place(storage, self.url, names, self.owner)
        self._claim = Claim()

    @property
    def place(self) -> Place:
        """Where the claim has its files written."""
        return self.root.inside(self._claim.stage) if self._claim.stage else self.root

    @property
    def is_replacing(self) -> bool:
        return self._claim.stage is not None

    @property
    def is_finished(self) -> bool:
        return self._claim.done

    def manifest(self) -> Manifest | None:
        return self.root.manifest()

    def recover(self) -> None:
        """Do what is left of the work of a writer that stopped when its output was whole."""
        claim = read_claim(self.root.storage, self.url)
        if claim is None and not self._has(MARKER_NAME):
            return
        claim = claim or Claim(job=self.root.marked("job"))
        if stage := staging.switching_to(self.root):
            self._take(claim if claim.stage == stage else Claim())
            self._complete_switch()
            self._tidy()
        elif (
            appending.settle(self.root)
            or claim.done
            or (claim.stage is None and self._has(MANIFEST_NAME))
        ):
            self._take(claim)
            self._tidy()

    def note_of(self, job: str) -> Any:
        """The note that `job` finished with, if `recover` has found it stopped after that."""
        return self._claim.note if self._claim.done and self._claim.job == job else None

    def claim(self, *, overwrite: bool, job: str | None = None, extend: bool = False) -> Place:
        """Become the folder's only writer. An interrupted run of the same `job` is continued.

        Args:
            overwrite: Replace the manifest and our own files, rather than refuse the folder.
            extend: Write in place. The caller has found what is there to be part of `job`.
        """
        earlier = read_claim(self.root.storage, self.url) or Claim()
        if overwrite:
            self._take(earlier)  # So that no other writer changes what we are about to see.
        names = self.root.sizes()
        is_rerun = job is not None and job == earlier.job
        unfinished = MARKER_NAME in names and MANIFEST_NAME not in names
        unfinished_job = self.root.marked("job") if unfinished else None
        in_place = extend or (job is not None and job == unfinished_job)
        must_be_free = not (overwrite or in_place or (is_rerun and earlier.done))
        # What a writer with no job left unfinished can be neither read nor continued.
        is_wreck = unfinished and not unfinished_job and not self.root.marked("whole")
        if must_be_free:
            self._mark_if_free(names, job)
        if in_place or must_be_free or is_wreck or not any(map(self._is_output, names)):
            stage = None
        elif is_rerun and not earlier.done and earlier.stage in staging.stages_among(names):
            stage = earlier.stage
        else:
            stage = staging.new_stage()

        self._take(Claim(job=job, stage=stage))
        # Someone may be reading a stage that was switched to, so that one goes only at the end.
        switched = self._complete_switch()
        staging.remove_stages(self.root, but=(stage, switched))
        if is_wreck and not extend:
            self.root.remove(self.root.own_files())
        if not must_be_free:
            self.place.mark(job=job)
        if extend:
            self.root.remove([MANIFEST_NAME])
        return self.place

    def claim_to_append(self, job: str | None = None) -> Place:
        """`claim` for shards that will join those that are there. It needs the lease."""
        earlier = read_claim(self.root.storage, self.url) or Claim()
        has_work = not earlier.done and earlier.stage in staging.stages_among(self.root.sizes())
        is_rerun = has_work and job is not None and job == earlier.job
        if has_work and not is_rerun:
            _log.warning(
                "Another writer of %s was interrupted, or is still at work. What it has written "
                "is not in the data set, and is dropped.",
                urls.redact(self.url),
            )
        self._take(Claim(job=job, stage=earlier.stage if is_rerun else staging.new_stage()))
        staging.remove_stages(self.root, but=[self._claim.stage])
        self.place.mark(job=job)
        return self.place

    def append(
        self, old: Manifest | None, shards: list[ShardEntry], info: dict[str, Any]
    ) -> Manifest:
        """Finish the folder with the staged `shards` after those of `old`. It needs the lease."""
        self.owner.check()
        if self.manifest() != old:
            raise ExistsError(
                f"Nothing was added to {urls.redact(self.url)}, since its manifest has changed "
                "meanwhile. Append again."
            )
        listed, present = old.shards if old else [], self.root.sizes()
        taken = [*present, *(shard["name"] for shard in listed)]
        names = appending.names_after(taken, (shard["name"] for shard in shards))
        added: list[ShardEntry] = [{**shard, "name": names[shard["name"]]} for shard in shards]
        names |= {name: name for name in map(index_name, shards) if name not in present}
        manifest = Manifest([*listed, *added], info)
        appending.add(self.root, self.place, names, manifest)
        self._tidy()
        return manifest

    def finish(self, shards: list[ShardEntry], info: dict[str, Any], note: Any = None) -> Manifest:
        """Finish the folder as a data set of `shards`."""
        stated = {name: value for name, value in info.items() if value is not None}
        manifest = Manifest(shards, stated | {"order": NEWEST_ORDER})
        if note is not None:
            self._take(replace(self._claim, note=note))
        self.finish_with(appending.files_of(manifest), {MANIFEST_NAME: [manifest.encode()]})
        return manifest

    def finish_with(self, kept: Collection[str], last_files: Mapping[str, Iterable[bytes]]) -> None:
        """Write the files that make the output usable, and remove all others of ours but `kept`.

        Scratch files go last, so that a run that is interrupted here loses no work.
        """
        place = self.place
        spare = set(place.own_files()).difference(kept)
        place.remove(name for name in spare if not is_scratch(name))
        for name, chunks in last_files.items():
            place.write(name, chunks)
        if self._claim.stage:
            place.remove([MARKER_NAME])
            staging.switch(self.root, self._claim.stage)
        self._tidy()

    def refresh(self, last_files: Mapping[str, Iterable[bytes]]) -> None:
        """Finish, with no marker, an output whose other files are all there already."""
        self._take(Claim())
        self.finish_with(self.root.sizes(), last_files)

    def discard(self) -> None:
        """Remove what this writer has written, and its claim, unless it has become the output."""
        self.owner.check()
        if self._claim.done or staging.switching_to(self.root):
            return
        if self._claim.stage:
            staging.remove_stages(self.root)
        elif self.manifest() is None:
            self.root.remove(self.root.own_files())
            self.root.remove([MARKER_NAME])
            self.root.remove_leftovers()
        self.release()

    def abandon(self, *, keep_shards: bool) -> None:
        """After a failure of a writer that no rerun can continue. It raises nothing over that."""
        stage = self._claim.stage
        with suppress(StorageError):
            if not self.owner.is_named_in(CLAIM_NAME):
                if stage and stage != staging.switching_to(self.root):
                    # Nobody else writes to our stage, so it is ours whoever owns the folder.
                    self.release()
                    staging.remove_stage(self.place)
            elif keep_shards and not stage:
                self.release()
            else:
                self.discard()

    def release(self) -> None:
        self.owner.let_go(CLAIM_NAME)

    def refusal(self, cause: str) -> ExistsError:
        """The error for a folder that only `overwrite` would make usable."""
        return ExistsError(
            f"{urls.redact(self.url)} {cause}. "
            "Choose another folder, or replace it with overwrite=True (--overwrite)."
        )

    def _mark_if_free(self, names: Collection[str], job: str | None) -> None:
        if MANIFEST_NAME in names:
            raise self.refusal("already holds a data set")
        if MARKER_NAME in names:
            raise self.refusal("holds a data set that is being written, or was interrupted")
        if shards := [name for name in names if self.root.names.is_shard(name)]:
            raise self.refusal(f"already holds shards, such as {shards[0]}")
        try:
            self.root.mark(job=job, exclusive=True)
        except ExistsError:
            raise self.refusal("has just been claimed by another writer") from None
        if self._has(MANIFEST_NAME):
            self.root.remove([MARKER_NAME])
            raise self.refusal("has just been filled by another writer")

    def _has(self, name: str) -> bool:
        return self.root.storage.stat(self.root.url_of(name)) is not None

    def _is_output(self, name: str) -> bool:
        """Whether a file is ours, or a shard of another's that a marker would keep readers from."""
        is_ours = name in (MANIFEST_NAME, MARKER_NAME) or self.root.names.own.fullmatch(name)
        return bool(is_ours) or is_shard_name(name)

    def _take(self, claim: Claim) -> None:
        self.owner.write_claim(claim)
        self._claim = claim

    def _complete_switch(self) -> str | None:
        if stage := staging.switching_to(self.root):
            staging.switch(self.root, stage)
            self.root.remove([MARKER_NAME])
        return stage

    def _tidy(self) -> None:
        self._take(replace(self._claim, done=True))
        self.root.remove([MARKER_NAME])
        self.root.remove(filter(is_scratch, self.root.sizes()))
        staging.remove_stages(self.root)
        self.root.remove_leftovers()
