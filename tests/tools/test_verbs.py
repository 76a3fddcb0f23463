"""inspect, verify and convert."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest
import zstandard
from typer.testing import CliRunner

import tokenstream as ts
from tests.support.layouts import (
    COMPRESSIONS,
    add_shard,
    arrays,
    command,
    files,
    make_documents,
    npy,
    npz,
    packed,
    pieces,
    plain_members,
    put,
    sampled,
    tar,
    token_tar,
)
from tokenstream.cli import app
from tokenstream.storage import Storage
from tokenstream.tools.convert import stages as converting
from tokenstream.tools.convert.tasks import Converter


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def speech(tmp_path):
    with ts.CodecShardWriter(tmp_path / "speech", videos_per_shard=2, one_frame=True) as writer:
        for number, language in enumerate(["hi", "hi", "ta"]):
            segments = [np.full((1, length), 65_535 - number) for length in (50, 100, 300)]
            writer.add_video(f"v.{number}", segments, language=language)
    return tmp_path / "speech"


def test_inspect_counts_what_a_source_holds(speech):
    found = ts.inspect(speech, examples=4)
    assert (found.shards, found.samples, found.field, found.tokens) == (2, 9, "xcodec2", 1350)
    assert found.size == sum(map(len, files(speech).values()))
    assert found.hours == pytest.approx(27 / 3600)
    assert found.languages == {"hi": 6, "ta": 3} and found.members == {"npz": 9}
    assert found.fields == {"xcodec2": {"dtypes": ["uint16"], "samples": 9, "values": 1350}}
    assert found.lengths == {"min": 50, "median": 100, "mean": 150, "max": 300}
    assert [tuple(part.values()) for part in found.histogram] == [
        (33, 64, 3),
        (65, 128, 3),
        (129, 256, 0),
        (257, 512, 3),
    ]
    assert found.info == {"codecs": ["xcodec2_fast"], "sample_rate": 16_000}
    assert [example["shape"] for example in found.examples] == [
        [1, 50],
        [1, 100],
        [1, 300],
        [1, 50],
    ]


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_inspect_tells_the_padding_that_the_loader_then_has(speech, packing):
    loader = ts.DataLoader(ts.PackedDataset(speech, seq_len=170, packing=packing))
    rows = len(list(loader))
    assert ts.inspect(speech, seq_len=170).packing[packing] == {
        "rows": rows,
        "padding": pytest.approx(loader.stats()["padding"]),
        "overlong": 3,
    }


def test_inspect_decodes_samples_and_keeps_their_text_harmless(tmp_path):
    with ts.ShardWriter(tmp_path) as writer:
        meta = {"language": "\x1b[2J\n", "score": float("nan")}
        writer.write_tokens(list("[bold]né\x1b[31m".encode()), meta=meta)
    shown = invoke("inspect", tmp_path, "--tokenizer", "bytes", "--seq-len", 8).output
    assert r"'[bold]né\x1b[31m'" in shown and "\x1b" not in shown
    assert "2 rows, 12.50% padding" in shown
    printed = invoke("inspect", tmp_path, "--json").output
    assert json.loads(printed, parse_constant=pytest.fail) == asdict(ts.inspect(tmp_path))


def test_inspect_describes_sources_that_cannot_be_packed_as_they_are(tmp_path):
    pictures = ts.inspect(put(tmp_path / "a.tar", tar({"a.jpg": b"x", "a.cls": b"1"})), seq_len=4)
    assert (pictures.tokens, pictures.members, pictures.packing) == (None, {"jpg": 1, "cls": 1}, {})
    assert ts.inspect(put(tmp_path / "empty.tar", tar({}))).samples == 0
    path = put(tmp_path / "b.npz", npz(coarse=np.ones((2, 5), int), fine=np.ones((8, 5), int)))
    assert "several arrays" in ts.inspect(path).notes[0]
    fine = ts.inspect(ts.Source(path, field="fine"), seq_len=4)
    assert (fine.tokens, fine.lengths["max"]) == (40, 5) and "codebooks=" in fine.notes[0]
    shown = invoke("inspect", path, "--field", "fine", "--codebooks", "interleave", "--seq-len", 4)
    assert "10 rows" in shown.output


def test_verify_lists_every_damaged_shard_and_exits_non_zero(tmp_path):
    for name in "abcde":
        add_shard(tmp_path, name)
    ts.index(tmp_path)
    assert invoke("verify", tmp_path).exit_code == 0
    data = files(tmp_path)
    put(tmp_path / "a.tar.zst", data["a.tar.zst"][:-1])
    put(tmp_path / "c.tar.zst", data["c.tar.zst"][:-1] + bytes([data["c.tar.zst"][-1] ^ 1]))
    (tmp_path / "e.tar.zst").unlink()
    add_shard(tmp_path, "new")
    put(tmp_path / "partial.tar.zst", data["b.tar.zst"][:100])
    report = ts.verify(tmp_path)
    assert list(report.damaged) == [f"{tmp_path}/{n}.tar.zst" for n in ("a", "c", "e", "partial")]
    assert (report.ok, report.shards, report.samples, report.unindexed) == (False, 7, 18, 1)
    assert len(report.unlisted) == 2
    run = command("verify", tmp_path, "--workers", 2)
    assert run.returncode == 1 and "Traceback" not in run.stderr
    assert [line[9:] for line in run.stdout.splitlines() if line[:9] == "damaged: "] == [
        *report.damaged
    ]


def test_verify_reads_the_bucket_and_not_the_cache(bucket, s3_proxy):
    with ts.ShardWriter(f"{bucket}/set") as writer:
        writer.write_tokens([1, 2], key="a")
    url = f"{bucket}/set/shard-00000.tar.zst"
    s3_proxy.fail_next("corrupt", when=lambda r: r.method == "GET" and r.path.endswith(".zst"))
    assert ts.verify(f"{bucket}/set").ok and s3_proxy.injected["corrupt"] == 1
    assert packed(f"{bucket}/set") == {"a": [1, 2]}
    Storage().write(url, Storage().read(url)[::-1])
    assert list(ts.verify(f"{bucket}/set").damaged) == [url]


def test_verify_finds_rot_in_a_shard_that_only_this_machine_has_indexed(tmp_path):
    path = put(tmp_path / "a.tar", tar({"a.json": b"[17]"}))
    packed(path)
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"[17]", b"[18]"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "differs from when this machine indexed it" in ts.verify(path).damaged[str(path)]


def shard_members(folder):
    return [plain_members(path.read_bytes()) for path in sorted(folder.glob("shard*"))]


def test_convert_turns_one_frame_into_blocks_and_back_with_every_member_intact(tmp_path):
    rng = np.random.default_rng(0)
    members = {f"s/{n}.NPY": npy(rng.integers(999, size=40_000)) for n in range(5)}
    members["manifest.json"] = b'{"shard_id": "x"}'
    put(tmp_path / "in/a.tar.zst", zstandard.compress(tar(members)))
    report = ts.convert(tmp_path / "in", tmp_path / "blocks")
    assert (report.shards, report.samples_read, report.samples_written) == (1, 5, 5)
    ts.convert(tmp_path / "blocks", tmp_path / "frame", one_frame=True)
    ts.convert(tmp_path / "frame", tmp_path / "tar", format="tar")
    for name, first_frame in {"blocks": range(1_000_000), "frame": range(1_600_000, 2**21)}.items():
        data = (tmp_path / name / "shard-00000.tar.zst").read_bytes()
        assert zstandard.frame_content_size(data) in first_frame
    for name in ("blocks", "frame", "tar"):
        assert [list(found.items()) for found in shard_members(tmp_path / name)] == [
            list(members.items())
        ]
        assert ts.verify(tmp_path / name).unindexed == 0
        assert packed(tmp_path / name, 40_000) == packed(tmp_path / "in", 40_000)


def test_codec_shards_survive_a_trip_through_the_token_layout(speech, tmp_path):
    def segments(folder):
        members = {name: data for found in shard_members(folder) for name, data in found.items()}
        return {name: data for name, data in members.items() if name != "manifest.json"}

    ts.convert(speech, tmp_path / "tokens", layout="tokens", eos_id=70_000)
    assert packed(tmp_path / "tokens", 512) == packed(speech, 512, eos_id=70_000)
    assert list(arrays(next(iter(segments(tmp_path / "tokens").values())))) == ["tokens", "_meta"]
    ts.convert(tmp_path / "tokens", tmp_path / "codec", layout="codec")
    assert segments(tmp_path / "codec") == segments(speech)
    before, after = (
        [json.loads(found["manifest.json"])["videos"] for found in shard_members(folder)]
        for folder in (speech, tmp_path / "codec")
    )
    assert before == after


def test_documents_survive_a_trip_through_packed_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(converting, "_TASK_SIZE", 1)
    documents = make_documents(1300, longest=8)
    with ts.ShardWriter(tmp_path / "in", eos_id=70_000, bos_id=0, tokenizer="x") as writer:
        for key, ids in documents.items():
            writer.write_tokens(ids, key=key)
            if key == "doc1279":
                writer.next_shard()
    ts.convert(tmp_path / "in", tmp_path / "rows", layout="packed_json", seq_len=9)
    ts.convert(tmp_path / "rows", tmp_path / "wider", layout="packed_json", seq_len=32)
    ts.convert(tmp_path / "wider", tmp_path / "back", layout="tokens")
    for number, found in enumerate(shard_members(tmp_path / "rows")):
        assert list(found) == [f"sample-{number:05d}-{n:06d}.json" for n in range(len(found))]
    wanted = sorted([0, *ids, 70_000] for ids in documents.values())
    for name, seq_len in {"rows": 9, "wider": 32}.items():
        found = pieces(ts.PackedDataset(tmp_path / name, seq_len=seq_len, batch_size=64))
        assert sorted(ids for _, ids in found) == wanted
    assert sorted(packed(tmp_path / "back").values()) == wanted


def test_packed_shards_are_numbered_without_gaps_across_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(converting, "_TASK_SIZE", 1)
    for name, count in {"a": 1025, "b": 0, "c": 2}.items():
        put(tmp_path / f"in/{name}.tar", tar({f"{n}.json": b"[5]" for n in range(count)}))
    ts.convert(tmp_path / "in", tmp_path / "out", layout="packed_json", seq_len=2)
    assert [(len(found), min(found)) for found in shard_members(tmp_path / "out")] == [
        (1024, "sample-00000-000000.json"),
        (1, "sample-00001-000000.json"),
        (2, "sample-00002-000000.json"),
    ]


def test_foreign_packed_rows_are_cut_at_a_given_eos(tmp_path):
    put(tmp_path / "in/a.tar", tar({"sample-00000-000000.json": b'{"input_ids":[4,0,5,6,0,0,0]}'}))
    invoke("convert", tmp_path / "in", "--out", tmp_path / "out", "--layout=tokens", "--eos-id=0")
    assert sorted(packed(tmp_path / "out").values()) == [[4, 0], [5, 6, 0]]


def test_loose_token_files_are_gathered_and_their_batches_unfolded(tmp_path, caplog):
    for name in ("a.v1", "b"):
        tokens = {"codes": [[1, 2], [3, 4]], "global": [[9], [9]]}
        ts.save_tokens(tmp_path / f"in/{name}.npz", tokens, codec_name="x", sample_rate=1)
    assert ts.convert(tmp_path / "in", tmp_path / "tar").shards == 1
    assert list(sampled(tmp_path / "tar", "tokens_codes")) == ["a_v1", "b"]
    ts.convert(ts.Source(tmp_path / "in", field="tokens_codes"), tmp_path / "out", layout="tokens")
    assert packed(tmp_path / "out") == {
        f"{key}-{n}": ids for key in ("a_v1", "b") for n, ids in enumerate([[1, 2], [3, 4]])
    }
    assert "leaving out the arrays ['tokens_global']" in caplog.text


def test_convert_applies_where_and_keeps_or_refuses_masks(tmp_path):
    with ts.ShardWriter(tmp_path / "in") as writer:
        for n in range(3):
            writer.write_tokens([1, 2, 3], key=f"k{n}", loss_mask=[0, 0, 1], meta={"n": n})
    ts.convert(ts.Source(tmp_path / "in", where={"n": 1}), tmp_path / "one", layout="tokens")
    (sample,) = ts.SampleDataset(tmp_path / "one")
    assert (sample["meta"], sample["npz"]["loss_mask"].tolist()) == ({"n": 1}, [0, 0, 1])
    with pytest.raises(ts.DataError, match="loss mask"):
        ts.convert(tmp_path / "in", tmp_path / "rows", layout="packed_json", seq_len=4)
    with pytest.raises(ts.DataError, match="gives no samples"):
        ts.convert(ts.Source(tmp_path / "in", where={"n": 7}), tmp_path / "none")
    assert not files(tmp_path / "rows") and not files(tmp_path / "none")


def test_the_output_does_not_depend_on_workers_and_the_verbs_load_no_torch(speech, tmp_path):
    ts.convert(speech, tmp_path / "alone", layout="tokens")
    with ThreadPoolExecutor(2) as pool:
        ts.convert(speech, tmp_path / "threads", layout="tokens", executor=pool)
        assert ts.verify(tmp_path / "threads", executor=pool).samples == 9
    run = command("convert", speech, "--out", tmp_path / "two", "--layout=tokens", "--workers=2")
    assert run.returncode == 0, run.stderr
    assert files(tmp_path / "alone") == files(tmp_path / "threads") == files(tmp_path / "two")
    assert command("inspect", speech, "--seq-len", 64).returncode == 0


def test_index_verify_and_convert_run_on_a_dask_cluster(speech, tmp_path):
    import distributed

    with distributed.LocalCluster(
        n_workers=1,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        local_directory=tmp_path / "dask",
    ) as cluster:
        assert ts.index(speech, cluster=cluster.scheduler_address).scanned == 2
        assert ts.verify(speech, cluster=cluster.scheduler_address).samples == 9
        ts.convert(speech, tmp_path / "cluster", cluster=cluster.scheduler_address)
    ts.convert(speech, tmp_path / "alone")
    assert files(tmp_path / "cluster") == files(tmp_path / "alone")


def test_convert_stops_at_damage_and_a_rerun_does_only_the_rest(tmp_path, monkeypatch):
    documents = add_shard(tmp_path / "in", "a") | add_shard(tmp_path / "in", "b")
    whole = files(tmp_path / "in")["b.tar.zst"]
    put(tmp_path / "in/b.tar.zst", whole[:-9])
    with pytest.raises(ts.DamagedError, match=r"b\.tar\.zst"):
        ts.convert(tmp_path / "in", tmp_path / "out")
    with pytest.raises(ts.DataError, match="unfinished"):
        packed(tmp_path / "out")
    put(tmp_path / "in/b.tar.zst", whole)
    done, write = [], Converter.write_shard
    monkeypatch.setattr(Converter, "write_shard", lambda s, n, w: done.append(n) or write(s, n, w))
    ts.convert(tmp_path / "in", tmp_path / "out")
    assert done == [1] and packed(tmp_path / "out") == documents
    with pytest.raises(ts.ExistsError, match="--overwrite"):
        ts.convert(tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize("compression", ["tar", "one_frame", "gzip"])
def test_convert_never_gives_a_changed_shard_a_fresh_checksum(tmp_path, compression):
    put(tmp_path / "in/a.tar", COMPRESSIONS[compression](tar({"a.json": b"[17]"})))
    ts.index(tmp_path / "in")
    put(tmp_path / "in/a.tar", COMPRESSIONS[compression](tar({"a.json": b"[18]"})))
    with pytest.raises(ts.DamagedError, match="does not match its index"):
        ts.convert(tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize("out", ["in", "in/out", ".", "link"])
def test_convert_never_writes_over_or_into_its_source(tmp_path, out):
    put(tmp_path / "in/shard-00000.tar", token_tar({"a": [1]}))
    (tmp_path / "link").symlink_to(tmp_path / "in")
    before = files(tmp_path / "in")
    with pytest.raises(ValueError, match="overlaps the source"):
        ts.convert(tmp_path / "in", tmp_path / out, overwrite=True)
    assert files(tmp_path / "in") == before
