"""Indexes that are wrong under valid checksums, and what the tools say of a folder that grows."""

import io
import json

import numpy as np
import pytest
import zstandard
from typer.testing import CliRunner

import tokenstream as ts
from tests.support.layouts import (
    COMPRESSIONS,
    add_shard,
    json_array,
    npz,
    packed,
    put,
    rewrite_manifest,
    sampled,
    tar,
)
from tokenstream.catalog.catalog import open_catalog
from tokenstream.catalog.growth import warn_of_unlisted_and_repeated
from tokenstream.cli import app
from tokenstream.formats.index.manifest import checksum, index_name
from tokenstream.storage import Storage


def rewrite_table(folder, change):
    """Change the table of a set with one run, and make every checksum fit."""

    def edit(manifest):
        (entry,) = manifest.shards
        old = (folder / index_name(entry)).read_bytes()
        columns = dict(np.load(io.BytesIO(zstandard.decompress(old[12:]))))
        table = zstandard.compress(npz(**columns | change(columns)))
        entry["runs"]["table_size"], entry["index"] = [len(table)], checksum(old[:12] + table)
        put(folder / index_name(entry), old[:12] + table)

    rewrite_manifest(folder, edit)


def printed(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def at_refresh(folder, caplog):
    caplog.clear()
    locations, storage = [str(folder)], Storage()
    warn_of_unlisted_and_repeated("set", locations, storage, open_catalog(locations, storage))
    return caplog.text


def test_totals_that_disagree_with_the_tables_are_damage_to_every_reader(tmp_path):
    add_shard(tmp_path, "a")
    ts.index(tmp_path)
    rewrite_manifest(tmp_path, lambda m: m.shards[0]["fields"]["tokens"].update(values=[7]))
    for read in (packed, sampled, ts.inspect):
        with pytest.raises(ts.DamagedError, match="index of"):
            read(tmp_path)
    assert not ts.verify(tmp_path).ok


LIES = {
    "keys": lambda c: {"keys": json_array(["b", "a"])},
    "lengths": lambda c: {"array_shape": c["array_shape"][::-1]},
    "array offsets": lambda c: {"array_offset": c["array_offset"] - 8},
    "member offsets": lambda c: {"member_offset": c["member_offset"] - 8},
    "metadata": lambda c: {"meta": json_array([{"n": 2}, {"n": 1}])},
}


@pytest.mark.parametrize("lie", LIES)
@pytest.mark.parametrize("compression", ["tar", "one_frame", "gzip"])
def test_verify_compares_each_table_with_the_shard(tmp_path, compression, lie):
    members = {
        f"{key}.npz": npz(tokens=[n] * n, _meta=json_array({"n": n}))
        for n, key in enumerate("ab", 1)
    }
    path = put(tmp_path / "a.tar", COMPRESSIONS[compression](tar(members)))
    ts.index(tmp_path)
    rewrite_table(tmp_path, lambda columns: {})
    assert ts.verify(tmp_path).ok
    rewrite_table(tmp_path, LIES[lie])
    assert "is wrong about" in ts.verify(tmp_path).damaged[str(path)]


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_the_quick_check_finds_a_changed_byte_but_parses_no_sample(tmp_path, compression):
    members = {"a.npz": npz(tokens=[1]), "b.npz": npz(tokens=[2, 2])}
    path = put(tmp_path / "a.tar", COMPRESSIONS[compression](tar(members)))
    ts.index(tmp_path)
    rewrite_table(tmp_path, lambda columns: {"keys": json_array(["b", "a"])})
    assert not ts.verify(tmp_path).ok
    assert ts.verify(tmp_path, checksums_only=True).samples == 2
    assert CliRunner().invoke(app, ["verify", str(tmp_path), "--checksums-only"]).exit_code == 0
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    assert list(ts.verify(tmp_path, checksums_only=True).damaged) == [str(path)]


def test_verify_finds_samples_that_the_index_leaves_out(tmp_path):
    whole = put(tmp_path / "whole/a.tar", tar({"a.txt": b"1", "b.txt": b"2"})).read_bytes()
    path = put(tmp_path / "set/a.tar", tar({"a.txt": b"1"}))
    ts.index(tmp_path / "set")
    path.write_bytes(whole)
    rewrite_manifest(path.parent, lambda m: m.shards[0]["runs"].update(checksum=[checksum(whole)]))
    assert "'b.txt', which it does not list" in ts.verify(path.parent).damaged[str(path)]


@pytest.mark.parametrize("source", ["data", "data/tokenstream.json", "index"])
def test_shards_that_came_after_the_index_are_named(tmp_path, caplog, source):
    add_shard(tmp_path / "data", "a")
    ts.index(tmp_path / "data", out=tmp_path / "index" if source == "index" else None)
    assert not at_refresh(tmp_path / source, caplog)
    add_shard(tmp_path / "data", "b")
    assert "b.tar.zst, are not in the manifest" in at_refresh(tmp_path / source, caplog)
    assert ts.inspect(tmp_path / source).unlisted_shards == 1
    assert ts.verify(tmp_path / source).unlisted == [f"{tmp_path}/data/b.tar.zst"]


def test_the_index_of_a_pattern_does_not_miss_the_other_shards(tmp_path):
    add_shard(tmp_path / "data", "a"), add_shard(tmp_path / "data", "b")
    ts.index(f"{tmp_path}/data/a*", out=tmp_path / "index")
    assert ts.verify(tmp_path / "index").unlisted == []


@pytest.mark.parametrize("indexed", [False, True])
def test_a_video_that_was_written_twice_is_named(tmp_path, caplog, indexed):
    for videos, repeated in {("u", "v"): [], ("w", "v"): ["v"]}.items():
        with ts.CodecShardWriter(tmp_path) as writer:
            for video in videos:
                writer.add_video(video, [np.ones((1, 5), int)] * 2)
        if indexed:
            ts.index(tmp_path)
        assert ts.verify(tmp_path).repeated_videos == repeated
        assert json.loads(printed("inspect", tmp_path, "--json"))["repeated_videos"] == repeated
        texts = printed("verify", tmp_path), printed("inspect", tmp_path)
        for text in (*texts, at_refresh(tmp_path, caplog), at_refresh(tmp_path, caplog)):
            assert ("more than once: 1, such as 'v'" in text) == bool(repeated)
