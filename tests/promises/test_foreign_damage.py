"""A cut or a changed byte gives the right samples or a TokenstreamError, and nothing else."""

import random
import shutil
import tarfile

import numpy as np
import pytest
import zstandard

import tokenstream as ts
from tests.support.layouts import (
    COMPRESSIONS,
    json_array,
    make_documents,
    npy,
    npz,
    packed,
    pieces,
    put,
    tar,
    token_tar,
)
from tokenstream.formats import compression
from tokenstream.formats import tar as tar_format
from tokenstream.formats.index import builder as index
from tokenstream.formats.index import manifest
from tokenstream.formats.index.table import RunTable
from tokenstream.formats.samples import decode as members
from tokenstream.formats.samples.describe import describe

DOCUMENTS = make_documents(5)
# NumPy warns of old spellings of a dtype, which a changed header can hit upon.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")


def damaged(data, count=None, seed=0):
    """Each cut and a change of each byte; or `count` of each, with the file's ends among them."""
    chance, places = random.Random(seed), list(range(len(data)))
    if count is not None and count < len(data):
        busy = [at for at in places if any(data[max(at - 2, 0) : at + 3])]
        edges = [0, 4, 5, len(data) - 5, len(data) - 1]
        places = edges + chance.sample(busy, count) + chance.sample(places[::512], 1)
    for at in places:
        yield f"cut at {at}", data[:at]
        change = chance.choice(
            [1 << chance.randrange(8), chance.randrange(1, 256), data[at] or 255]
        )
        yield f"byte {at} ^ {change}", data[:at] + bytes([data[at] ^ change]) + data[at + 1 :]


def attempt(what, read, *arguments):
    """The result, or None after a TokenstreamError."""
    try:
        return read(*arguments)
    except ts.TokenstreamError:
        return None
    except Exception as error:
        raise AssertionError(f"{what} raised {error!r}") from error


def assert_right_or_refused(read, data, count=None):
    right, refused = read(data), 0
    for what, wrong in damaged(data, count):
        found = attempt(what, read, wrong)
        assert found is None or found == right, what
        refused += found is None
    assert refused


def only_array(sample):
    """Whatever its name: no CRC covers that, and in a zstd frame one byte changes both copies."""
    (array,) = (array for name, array in sample["npz"].items() if name != "_meta")
    return array.tolist()


def sampled(source):
    return [(sample["__key__"], only_array(sample)) for sample in ts.SampleDataset(source)]


def in_chunks(data, size=333):
    return [data[start : start + size] for start in range(0, len(data), size)]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_the_tar_parser_never_loses_or_resizes_a_member(format):
    data = tar({"a.txt": b"x" * 600, "d/" * 60 + "b.txt": b"z", "c.txt": b"y" * 512}, format)
    assert_right_or_refused(
        lambda data: [len(m.data) for m in tar_format.read_members(in_chunks(data), "a.tar")],
        data.rstrip(b"\0") + tar_format.END,
    )


def test_the_tar_parser_checks_every_byte_of_a_plain_header():
    def names(data):
        return [member.name for member in tar_format.read_members([data], "a.tar")]

    assert_right_or_refused(names, tar({"a.txt": b"", "b.txt": b""})[:2048])


def test_a_wiped_header_is_not_taken_for_the_end_of_the_tar(tmp_path):
    data = tar({"a.txt": b"first", "b.txt": b"second", "c.txt": b"third"})
    put(tmp_path / "a.tar", data[:1024] + bytes(512) + data[1536:])
    with pytest.raises(ts.DamagedError, match="damaged tar header at byte 1,536"):
        list(ts.SampleDataset(tmp_path))


def test_a_stretch_of_zeros_inside_a_tar_is_not_taken_for_two_joined_tars(tmp_path):
    data = tar({f"{key}.txt": key.encode() for key in "abcdefghijklmnopqrstuvwxyz"})
    put(tmp_path / "a.tar", data[:4096] + bytes(4096) + data[8192:])
    with pytest.raises(ts.DamagedError, match="zeros from byte 4,096"):
        list(ts.SampleDataset(tmp_path))


@pytest.mark.parametrize("name", [name for name in COMPRESSIONS if name != "tar"])
def test_the_zstd_and_gzip_readers_give_the_right_samples_or_raise(name):
    def read(data):
        kind, chunks = compression.sniff(in_chunks(data), "a")
        plain = compression.decompress_stream(chunks, kind, "a")
        return [
            (m.name, only_array(members.decode_sample("a", {"npz": m.data}, "a", None)))
            for m in tar_format.read_members(plain, "a")
        ]

    assert_right_or_refused(read, COMPRESSIONS[name](token_tar(make_documents(3))))


@pytest.mark.parametrize("deflate", [False, True])
def test_the_npz_parser_gives_the_right_arrays_or_raises(deflate):
    def read(data):
        sample = members.decode_sample("a", {"npz": data}, "a.tar", None)
        arrays = {name: (a.dtype, a.tolist()) for name, a in sample["npz"].items()}
        return arrays, sample["meta"], describe("a", [("npz", 0, data)], "a.tar").meta

    codes = np.arange(12, dtype="u2").reshape(2, 6)
    assert_right_or_refused(read, npz(a=codes, _meta=json_array({"n": 1}), deflate=deflate))


@pytest.mark.parametrize("dtype", ["<u2", ">i8", "<U2", [("a", "<u2"), ("b", "u1", (2,))]])
@pytest.mark.parametrize("seed", range(4))
def test_the_npy_parser_raises_on_any_cut_and_never_returns_fewer_bytes(dtype, seed):
    array = np.ones((2, 6), dtype)
    for what, data in damaged(npy(array), seed=seed):
        attempt(what, describe, "a", [("npy", 0, data)], "a.tar")
        found = attempt(what, members.decode_sample, "a", {"npy": data}, "a.tar", None)
        assert found is None or (what[:4] == "byte" and found["npy"].nbytes == array.nbytes), what


@pytest.mark.parametrize(
    "fields",
    [
        "'descr': '<U0', 'fortran_order': False, 'shape': (1000000000000,)",
        "'descr': '|V0', 'fortran_order': False, 'shape': (1000000000000,)",
        "'descr': '<u2', 'fortran_order': False, 'shape': (-1, 0)",
        "'descr': '<u2', 'fortran_order': False, 'shape': (99999999999999999999, 0)",
        "'descr': ('<u2', (3,)), 'fortran_order': False, 'shape': (True, 0)",
        "'descr': 'T', 'fortran_order': False, 'shape': (0,)",
    ],
)
def test_an_impossible_npy_header_is_refused(fields):
    header = ("{" + fields + ", }\n").encode()
    data = b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header
    with pytest.raises(ts.DataError):
        members.decode_sample("a", {"npy": data}, "a.tar", None)


def write_own(folder, format="tar.zst"):
    with ts.ShardWriter(folder, format=format) as writer:
        for key, ids in DOCUMENTS.items():
            writer.write_tokens(ids, key=key, meta={"n": len(ids)})
    return next(folder.glob("shard-*")), next(folder.glob("_index/*.idx"))


def test_tables_index_files_and_manifests_are_right_or_refused_at_every_byte(tmp_path):
    index_file = write_own(tmp_path)[1].read_bytes()
    listing = (tmp_path / "tokenstream.json").read_bytes()
    (entry,) = manifest.decode_manifest(listing, "m").shards

    def read_table(data):
        table = RunTable(data, "t")
        return table.keys, table.meta, [column.tolist() for column in table.arrays("tokens")]

    assert_right_or_refused(read_table, index_file[slice(*index.table_ranges(entry)[0])])
    assert_right_or_refused(lambda data: index.check_index(data, entry, "i") or data, index_file)
    assert_right_or_refused(lambda data: manifest.decode_manifest(data, "m"), listing)


def best_fitted(source):
    return packed(source).items()


def concatenated(source):
    return sorted(pieces(ts.PackedDataset(source, seq_len=1024, packing="concat")))


def assert_readers_are_right_or_refuse(folder, path, cache, count, *, verify_finds_all=False):
    data, refused = path.read_bytes(), 0
    for what, wrong in damaged(data, count):
        path.write_bytes(wrong)
        shutil.rmtree(cache, ignore_errors=True)
        found = [attempt(what, read, folder) for read in (sampled, best_fitted, concatenated)]
        assert all(got is None or sorted(got) == list(DOCUMENTS.items()) for got in found), what
        report = attempt(what, ts.verify, folder)
        if report and not report.unindexed:  # With no index, a renamed array looks whole.
            assert None not in found and not verify_finds_all, what
        refused += None in found
    return refused


@pytest.mark.parametrize("format", ["tar.zst", "tar"])
def test_damage_to_our_own_shards_is_always_found(tmp_path, cache_folder, format):
    shard, _ = write_own(tmp_path, format)
    refused = assert_readers_are_right_or_refuse(
        tmp_path, shard, cache_folder, 40, verify_finds_all=True
    )
    assert refused == 2 * 46


def test_damage_to_our_own_index_or_manifest_never_gives_other_samples(tmp_path, cache_folder):
    index_file = write_own(tmp_path / "a", "tar")[1]
    assert assert_readers_are_right_or_refuse(
        tmp_path / "a", index_file, cache_folder, 40, verify_finds_all=True
    )
    write_own(tmp_path / "b")
    listing = tmp_path / "b/tokenstream.json"
    assert assert_readers_are_right_or_refuse(tmp_path / "b", listing, cache_folder, 40)


@pytest.mark.parametrize("indexed", [False, True], ids=["bare", "indexed"])
@pytest.mark.parametrize("name", COMPRESSIONS)
def test_damage_to_a_foreign_shard_never_gives_other_samples(tmp_path, cache_folder, name, indexed):
    path = put(tmp_path / "a.tar", COMPRESSIONS[name](token_tar(DOCUMENTS)))
    if indexed:
        ts.index(tmp_path)
    assert assert_readers_are_right_or_refuse(tmp_path, path, cache_folder, 16) > 16


def test_damage_to_the_cache_costs_only_time(tmp_path, cache_folder):
    put(tmp_path / "a.tar.zst", zstandard.compress(token_tar(DOCUMENTS)))
    assert packed(tmp_path) == DOCUMENTS
    kept = [path for path in cache_folder.rglob("*.*") if path.stat().st_size]
    assert {path.suffix for path in kept} == {".idx", ".json", ".npz"}
    for path in kept:
        for what, wrong in damaged(path.read_bytes(), 8):
            path.write_bytes(wrong)
            assert packed(tmp_path) == DOCUMENTS, (path, what)


@pytest.mark.parametrize(
    ("member", "old", "new"), [("a.json", b"[17]", b"[18]"), ("a.npy", b"\x11\0", b"\x12\0")]
)
def test_a_changed_value_with_no_checksum_is_found_only_once_indexed(tmp_path, member, old, new):
    data = tar({member: old if member == "a.json" else npy(np.array([17], "u2"))})
    put(tmp_path / "bare/a.tar", data.replace(old, new))
    assert packed(tmp_path / "bare") == {"a": [18]}
    assert ts.verify(tmp_path / "bare").unindexed == 1

    put(tmp_path / "indexed/a.tar", data)
    ts.index(tmp_path / "indexed")
    put(tmp_path / "indexed/a.tar", data.replace(old, new))
    with pytest.raises(ts.DamagedError, match=r"a\.tar does not match its index"):
        packed(tmp_path / "indexed")


UNCHECKED = {
    "rows": {
        f"sample-00000-00000{n}.json": b'{"input_ids": [70000, 12, 0, 5], "lengths": [3, 1]}'
        for n in range(2)
    },
    "npy": {f"{n}.npy": npy(np.array([[7, 8, 9, 10]], "i4")) for n in range(2)},
}


@pytest.mark.parametrize("name", UNCHECKED)
def test_damage_where_there_is_no_checksum_never_shortens_an_epoch(tmp_path, cache_folder, name):
    def samples():
        return len(list(ts.SampleDataset(tmp_path)))

    def rows():
        return len(list(ts.PackedDataset(tmp_path, seq_len=4)))

    first, second = UNCHECKED[name].items()
    for what, data in damaged(second[1]):
        put(tmp_path / "a.tar", tar([first, (second[0], data)]))
        shutil.rmtree(cache_folder, ignore_errors=True)
        assert attempt(what, samples) in (None, 2), what
        assert attempt(what, rows) in (None, 2), what
