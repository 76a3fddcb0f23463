"""Each kind of shard file gives the same bytes through the container protocol."""

import gzip
import io
import random
import tarfile

import pytest
import xxhash
import zstandard

from tokenstream.catalog.catalog import open_catalog
from tokenstream.catalog.containers import Containers, Extent
from tokenstream.catalog.runs import RunReader
from tokenstream.errors import DamagedError, VersionError
from tokenstream.storage import Storage

FILES = {f"{number:02}": random.Random(number).randbytes(1024) for number in range(12)}
MEMBER_SIZE = 512 + 1024


def a_frame_for_two_members(tar):
    step = 2 * MEMBER_SIZE
    return b"".join(zstandard.compress(tar[at : at + step]) for at in range(0, len(tar), step))


COMPRESSORS = {"tar": bytes, "zstd": a_frame_for_two_members, "stream": gzip.compress}


@pytest.fixture(params=COMPRESSORS)
def catalog(request, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenstream.catalog.scanning.BLOCK_SIZE", 2 * MEMBER_SIZE)
    monkeypatch.setattr("tokenstream.formats.index.builder.RUN_PAYLOAD", 4000)
    plain = io.BytesIO()
    with tarfile.open(fileobj=plain, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for key, data in FILES.items():
            member = tarfile.TarInfo(f"{key}.bin")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    (tmp_path / "a.tar").write_bytes(COMPRESSORS[request.param](plain.getvalue()))
    catalog = open_catalog([str(tmp_path / "a.tar")], Storage(), progress=False)
    (shard,) = catalog.shards
    assert (shard.entry["container"], len(catalog.run_shard)) == (request.param, 3)
    assert shard.is_sequential == (request.param == "stream")
    return catalog


def extents(run):
    table, (run_start, _) = RunReader(Storage()).table(run), run.byte_range
    for sample, block in enumerate(table.sample_block.tolist()):
        ((_, offset, size),) = table.sample_members(sample)
        start = run_start + table.block_offset[block]
        sizes = table.block_size[block], table.block_plain_size[block]
        yield table.keys[sample], Extent(start, *sizes, offset, size)


def test_runs_are_read_in_any_order(catalog):
    reader, found = RunReader(Storage()), {}
    for number in (2, 0, 1):
        fetched = reader.fetch(catalog.run(number))
        for block in range(len(fetched.table.block_size)):
            for sample, members in fetched.block_samples(block):
                found[fetched.table.keys[sample]] = bytes(members["bin"])
    assert found == FILES


def test_a_member_is_read_and_checked_alone(catalog):
    container, found, checked = Containers(Storage()).of(catalog.shards[0]), {}, []
    for run in map(catalog.run, range(3)):
        for key, extent in extents(run):
            found[key] = container.read_extent(run, extent, checked.append, cache_key=key)
    assert found == FILES
    assert checked == list(FILES.values())


def test_a_local_run_that_fails_its_check_is_read_once(catalog):
    run, checksums = catalog.run(1), []

    def refuse(data):
        checksums.append(xxhash.xxh3_64_hexdigest(data))
        raise DamagedError("wrong bytes")

    with pytest.raises(DamagedError, match="wrong bytes"):
        Containers(Storage()).of(run.shard).read_run(run, refuse)
    assert checksums == [run.checksum]


def test_a_kind_from_a_later_release_is_refused(catalog):
    catalog.shards[0].entry["container"] = "later"
    with pytest.raises(VersionError, match=r"a\.tar is of the kind 'later'.*Upgrade"):
        RunReader(Storage()).fetch(catalog.run(0))
