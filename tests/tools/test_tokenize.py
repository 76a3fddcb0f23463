import json
import os
import shutil
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tokenstream as ts
from tests.support import GOLDEN
from tests.support.text import chat, documents, files, manifest, samples, texts, write_lines
from tokenstream.runtime import progress
from tokenstream.storage import Storage, leases
from tokenstream.tools.tokenize import shuffle, stages
from tokenstream.writers import lease
from tokenstream.writers.claims import Owner

SMALL = {"tokenizer": "bytes", "shard_size": "20kB"}
RECORDS = documents(1200)

# Hangs, for the test to kill it, once it has begun the shard of its fourth task.
STALLING = """
import sys, time
import tokenstream as ts
from tokenstream.tools.tokenize import stages

write = stages.Destination.write

def stall(examples):
    yield from examples
    print(flush=True)
    time.sleep(600)

stages.Destination.write = lambda self, n, e: write(self, n, stall(e) if n == 3 else e)
ts.tokenize(sys.argv[1], sys.argv[2], tokenizer="bytes", shard_size="20kB", workers=1)
"""


@pytest.fixture
def corpus(tmp_path):
    """One file that is handed out in parcels, and many that workers read themselves."""
    write_lines(tmp_path / "in/a.jsonl", RECORDS[:600])
    for n in range(600, 1200, 20):
        write_lines(tmp_path / f"in/b{n:04d}.jsonl", RECORDS[n : n + 20])
    return tmp_path / "in"


@pytest.fixture
def written(monkeypatch):
    """The numbers of the tasks that wrote shards in this process. `fail_at` stops one."""

    class Log(list):
        fail_at = None

    def write(self, number, examples):
        if number == log.fail_at:
            log.fail_at = None
            raise KeyboardInterrupt
        log.append(number)
        return original(self, number, examples)

    log, original = Log(), stages.Destination.write
    monkeypatch.setattr(stages.Destination, "write", write)
    return log


@pytest.mark.parametrize("shuffled", [False, True])
def test_the_bytes_do_not_depend_on_the_workers(corpus, tmp_path, shuffled):
    with ThreadPoolExecutor(3) as threads:
        for n, fan_out in enumerate([{"workers": 1}, {"workers": 2}, {"executor": threads}]):
            summary = ts.tokenize(corpus, tmp_path / str(n), shuffle=shuffled, **SMALL, **fan_out)
    assert files(tmp_path / "0") == files(tmp_path / "1") == files(tmp_path / "2")
    stored, given = texts(tmp_path / "0"), [record["text"] for record in RECORDS]
    assert sorted(stored) == sorted(given)
    assert (stored == given) != shuffled
    assert len(files(tmp_path / "0")) == 2 * summary.shards + 1 > 10
    assert summary.tokens == sum(map(len, given))


def test_a_shuffle_mixes_the_whole_corpus_as_the_seed_says(tmp_path):
    orders = []
    for seed in (0, 1):
        ts.tokenize(RECORDS, tmp_path / str(seed), shuffle=True, seed=seed, workers=1, **SMALL)
        orders.append([int(text.split()[0]) for text in texts(tmp_path / str(seed))])
    assert orders[0] != orders[1]
    for order in orders:
        assert abs(np.corrcoef(order, range(1200))[0, 1]) < 0.1
        assert 0.45 < np.mean(np.diff(order) > 0) < 0.55
        assert {n // 120 for n in order[:100]} == set(range(10))


def test_a_shuffle_keeps_masks_and_metadata(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "_SPILL_BYTES", 2000)
    records = [{**chat("Q" * n, f"A{n}"), "n": n} for n in range(60)]
    stored = []
    for shuffled in (False, True):
        ts.tokenize(
            records, tmp_path, tokenizer="bytes", meta="n", shuffle=shuffled, overwrite=True
        )
        stored.append(samples(tmp_path))
    np.testing.assert_equal(*stored)


def test_memory_stays_bounded_while_shuffling_a_stream(tmp_path):
    rng = np.random.default_rng(0)
    stream = (rng.bytes(50_000).hex() for _ in range(400))
    ts.tokenize(RECORDS[:1], tmp_path / "imports", tokenizer="bytes")
    tracemalloc.start()
    try:
        summary = ts.tokenize(
            stream, tmp_path / "out", tokenizer="bytes", shuffle=True, shard_size="1MB", workers=1
        )
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert summary.tokens == 40_000_000
    assert peak < 20_000_000


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("source", ["files", "generator"])
def test_a_rerun_continues_where_the_last_stopped(corpus, tmp_path, written, source, shuffled):
    def run(out):
        inputs = corpus if source == "files" else iter(RECORDS)
        ts.tokenize(inputs, tmp_path / out, shuffle=shuffled, workers=1, **SMALL)

    written.fail_at = 3
    with pytest.raises(KeyboardInterrupt):
        run("broken")
    assert not (tmp_path / "broken/tokenstream.json").exists()
    run("broken")
    assert written == list(range(len(written)))
    run("unbroken")
    assert files(tmp_path / "broken") == files(tmp_path / "unbroken")


def test_a_rerun_after_kill_needs_no_cleaning_up(corpus, tmp_path, written):
    command = [sys.executable, "-c", STALLING, corpus, tmp_path / "killed"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
        assert job.stdout.readline()
        job.kill()
    assert {"tokenstream.unfinished", "tokenstream.lease"} <= files(tmp_path / "killed").keys()
    ts.tokenize(corpus, tmp_path / "killed", workers=1, **SMALL)
    assert written[0] == 3
    ts.tokenize(corpus, tmp_path / "unbroken", workers=1, **SMALL)
    assert files(tmp_path / "killed") == files(tmp_path / "unbroken")


def test_a_rerun_redoes_only_tasks_whose_input_or_files_changed(corpus, tmp_path, written):
    out = tmp_path / "out"
    (corpus / "z.jsonl").write_text("{broken")
    with pytest.raises(ts.DataError, match=r"z\.jsonl, line 1"):
        ts.tokenize(corpus, out, workers=1, **SMALL)
    last = written[-1]
    (corpus / "z.jsonl").write_text('{"text": "mended"}')
    (out / "shard-00001-000.tar.zst").unlink()
    receipt = out / "_index/job-tokenize-00002.json"
    receipt.write_text(receipt.read_text().replace('"tokens": ', '"tokens": 1'))
    written.clear()
    ts.tokenize(corpus, out, workers=1, **SMALL)
    assert written == [1, 2, last]
    ts.tokenize(corpus, tmp_path / "fresh", workers=1, **SMALL)
    assert files(out) == files(tmp_path / "fresh")


def test_interrupted_work_is_not_mixed_into_another_job(tmp_path, written):
    written.fail_at = 4
    with pytest.raises(KeyboardInterrupt):
        ts.tokenize(RECORDS, tmp_path / "out", workers=1, **SMALL)
    with pytest.raises(ts.ExistsError, match="interrupted"):
        ts.tokenize(RECORDS, tmp_path / "out", tokenizer="bytes")
    for out in ("out", "fresh"):
        ts.tokenize(RECORDS[-5:], tmp_path / out, **SMALL)
    assert files(tmp_path / "out") == files(tmp_path / "fresh")


def test_an_output_that_is_up_to_date_is_left_alone(tmp_path, written):
    path = write_lines(tmp_path / "a.jsonl", [*RECORDS[:5], {"text": ""}])
    for n, source in enumerate([lambda: path, lambda: RECORDS[:5], lambda: iter(RECORDS[:5])]):
        first = ts.tokenize(source(), tmp_path / str(n), tokenizer="bytes")
        os.utime(path, (n, n))
        again = ts.tokenize(source(), tmp_path / str(n), tokenizer="bytes", workers=3)
        assert vars(again) == vars(first) | {"up_to_date": True}
    assert ts.tokenize(path, tmp_path / "0", tokenizer="bytes", overwrite=True).up_to_date
    assert written == [0, 0, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [("input", "other inputs"), ("option", "another shuffle"), ("shard", "lost or altered shard")],
)
def test_an_output_that_is_out_of_date_is_replaced_only_when_asked(tmp_path, change, message):
    path, out = write_lines(tmp_path / "a.jsonl", [{"text": "old"}]), tmp_path / "out"
    ts.tokenize(path, out, tokenizer="bytes")
    if change == "input":
        write_lines(path, [{"text": "new"}])
    if change == "shard":
        next(out.glob("shard-*")).write_bytes(b"cut")
    before = files(out)
    with pytest.raises(ts.ExistsError, match=f"{message}.*overwrite"):
        ts.tokenize(path, out, tokenizer="bytes", shuffle=change == "option")
    assert files(out) == before
    ts.tokenize(path, out, tokenizer="bytes", shuffle=change == "option", overwrite=True)
    assert texts(out) == ["new" if change == "input" else "old"]


def test_a_generator_loses_nothing_to_the_comparison(tmp_path):
    ts.tokenize(iter(["old"]), tmp_path, tokenizer="bytes")
    ts.tokenize(iter(["new", "text"]), tmp_path, tokenizer="bytes", overwrite=True)
    assert texts(tmp_path) == ["new", "text"]
    assert manifest(tmp_path)["info"]["eos_id"] == 256


def test_a_data_set_from_another_writer_is_not_replaced(tmp_path):
    with ts.ShardWriter(tmp_path) as writer:
        writer.write_tokens([1])
    before = files(tmp_path)
    with pytest.raises(ts.ExistsError):
        ts.tokenize(RECORDS, tmp_path, tokenizer="bytes")
    assert files(tmp_path) == before


def test_of_ranks_that_call_at_once_one_does_the_work(corpus, tmp_path):
    script = (
        "import sys, tokenstream as ts; ts.tokenize; print(flush=True); input(); "
        "print(ts.tokenize(*sys.argv[1:], tokenizer='bytes', shard_size='20kB', workers=1, "
        "overwrite=True).up_to_date, {'torch', 'transformers'} & sys.modules.keys())"
    )
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", script, corpus, tmp_path / "out"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "TOKENSTREAM_CACHE": str(tmp_path / machine)},
        )
        for machine in ("one", "one", "two")
    ]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    printed = sorted(rank.communicate()[0].strip() for rank in ranks)
    assert printed == ["False set()", "True set()", "True set()"]
    ts.tokenize(corpus, tmp_path / "alone", workers=1, **SMALL)
    assert files(tmp_path / "out") == files(tmp_path / "alone")


def test_another_machines_lease_is_taken_over_only_once_it_stops_changing(tmp_path, monkeypatch):
    clock, renewals, path = [0.0], iter(range(200)), tmp_path / lease.LEASE_NAME
    path.write_text("first")

    class Time:
        time = monotonic = staticmethod(lambda: clock[0])

        @staticmethod
        def sleep(seconds):
            clock[0] += seconds
            if (renewal := next(renewals, None)) is not None:
                path.write_text(json.dumps({"machine": "other", "time": renewal}))

    monkeypatch.setattr(leases, "time", Time)
    with lease.lease(Storage(), str(tmp_path), Owner(Storage(), str(tmp_path))):
        assert 260 <= clock[0] < 280
    assert not path.exists()


def test_a_held_lease_is_renewed(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_TIMING", leases.Timing(renew=0.01, expire=60, poll=1))
    with lease.lease(Storage(), str(tmp_path), Owner(Storage(), str(tmp_path))):
        first = (tmp_path / lease.LEASE_NAME).read_text()
        while (tmp_path / lease.LEASE_NAME).read_text() == first:
            time.sleep(0.01)
    assert not any(thread.name == "tokenstream-lease" for thread in threading.enumerate())


def test_progress_shows_the_time_left(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LOG_INTERVAL_SECONDS", 0)
    ts.tokenize(corpus, tmp_path / "shown", workers=1, **SMALL)
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) > 3
    assert lines[-1] == "Tokenizing: 100%, 0 s left"
    ts.tokenize(corpus, tmp_path / "quiet", workers=1, progress=False, **SMALL)
    assert not capsys.readouterr().err


def test_the_manifests_note_and_the_shuffled_order_stay_as_released(tmp_path):
    """A change to either would make every finished data set look out of date."""
    golden = json.loads((GOLDEN / "tokenize.json").read_text())
    ts.tokenize(golden["records"], tmp_path, tokenizer="bytes", shuffle=True, seed=7)
    assert manifest(tmp_path)["info"] == golden["info"] | {"order": 2, "shuffled": True}
    assert list(samples(tmp_path)) == golden["keys"]


def test_a_set_of_the_first_release_is_up_to_date_whatever_columns_it_passed_over(tmp_path, caplog):
    golden = GOLDEN / "tokenize_unread_columns"
    records = json.loads((golden / "records.json").read_text())
    out = shutil.copytree(golden / "set", tmp_path / "set")
    options = {"tokenizer": "bytes", "chat_template": "plain"}
    assert ts.tokenize(iter(records), out, **options).up_to_date
    assert "kept as release 0.1 wrote it" in caplog.text
    with pytest.raises(ts.ExistsError, match="other inputs"):
        ts.tokenize(records[1:], out, **options)
    assert not ts.tokenize(records, out, overwrite=True, **options).up_to_date
    with pytest.raises(ts.ExistsError, match="other inputs"):
        ts.tokenize([record | {"label": True} for record in records], out, **options)
