"""Long runs stay flat, and stopped ones leave nothing behind."""

import contextlib
import copy
import gc
import gzip
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import psutil
import pytest

import tokenstream as ts
from tests.support import audio_sets, layouts, pretokenized
from tests.support.streams import stream, write


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """4 MB of tokens, so that a window leaked on each pass would show."""
    rng = np.random.default_rng(0)
    documents = {f"d{n}": rng.integers(50_000, size=2000) for n in range(1000)}
    return write(tmp_path_factory.mktemp("data"), documents)


def usage():
    gc.collect()
    me = psutil.Process()
    family = [me, *(child for child in me.children() if child.pid not in usage.strangers)]
    return {
        "megabytes": sum(process.memory_full_info().uss for process in family) / 1e6,
        "threads": threading.active_count(),
        "files": sum(process.num_fds() for process in family),
        "processes": len(family),
    }


def assert_flat(action, times):
    usage.strangers = {child.pid for child in psutil.Process().children()}
    for _ in range(times // 4):
        action()
    before = usage()
    for _ in range(times):
        action()
    after = usage()
    assert after["megabytes"] - before["megabytes"] < 40
    assert after["processes"] == before["processes"]
    # A queue's feeder thread, and its pipe, may be about to end at either moment.
    assert after["threads"] - before["threads"] <= 2 and after["files"] - before["files"] <= 8


@pytest.mark.parametrize("persistent", [False, True])
def test_twenty_epochs_with_two_workers_stay_flat(url, persistent):
    data = ts.PackedDataset(url, seq_len=4096, batch_size=32)
    loader = ts.DataLoader(data, num_workers=2, persistent_workers=persistent)
    assert_flat(lambda: sum(1 for _ in loader), times=20)
    assert loader.epoch == 25


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_two_hundred_early_breaks_stay_flat(url, workers):
    loader = ts.DataLoader(ts.PackedDataset(url, seq_len=4096, batch_size=1, lanes=2), **workers)
    assert_flat(lambda: next(iter(loader)), times=200)
    assert loader.rows == 250


def pretokenized_set(writer, folder):
    written = writer(folder, pretokenized.documents())
    return ts.PackedDataset(written.source(), seq_len=64)


def gzipped_set(folder):
    layouts.put(folder / "a.tar.gz", gzip.compress(layouts.token_tar(layouts.make_documents(40))))
    return ts.PackedDataset(folder, seq_len=64)


def audio_set(folder):
    audio_sets.nemo_set(folder)
    return ts.AudioDataset(folder, batch_seconds=2)


DATA_SETS = {
    "order 1": lambda url, _: ts.PackedDataset(url, seq_len=4096, order=1),
    "order 2": lambda url, _: ts.PackedDataset(url, seq_len=4096, order=2),
    "best_fit": lambda url, _: ts.PackedDataset(url, seq_len=4096, packing="best_fit"),
    "samples": lambda url, _: ts.SampleDataset(url),
    "gzip": lambda _, folder: gzipped_set(folder),
    "flat": lambda _, folder: pretokenized_set(pretokenized.nanogpt, folder),
    "arrow": lambda _, folder: pretokenized_set(pretokenized.padded_arrow, folder),
    "parquet": lambda _, folder: pretokenized_set(pretokenized.parquet, folder),
    "audio": lambda _, folder: audio_set(folder),
}


@pytest.mark.parametrize("kind", DATA_SETS)
def test_a_pass_frees_its_memory_without_the_cycle_collector(url, tmp_path, kind):
    """Large runs turn the collector off, since its pauses hold up all ranks."""
    loader = ts.DataLoader(DATA_SETS[kind](url, tmp_path))
    assert sum(1 for _ in loader) > 1
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        sum(1 for _ in loader)
        next(iter(loader))
        gc.collect()
        left = {type(each) for each in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not {each for each in left if each.__module__.startswith("tokenstream")}


def test_a_break_and_the_last_batch_each_end_the_threads(url):
    def readers():
        for thread in threading.enumerate():
            if thread.name == "tokenstream-fill":
                thread.join(timeout=10)
        return [thread for thread in threading.enumerate() if thread.name == "tokenstream-fill"]

    loader = ts.DataLoader(ts.PackedDataset(url, seq_len=4096, batch_size=64))
    for _ in loader:
        break
    assert not readers()
    batches = iter(loader)
    for _ in range(len(loader) - 1):
        next(batches)
    assert not readers()


ENDLESS = """
import json, multiprocessing, sys, tokenstream as ts
loader = ts.DataLoader(ts.PackedDataset(sys.argv[1], seq_len=4096), num_workers=int(sys.argv[2]))
for step, batch in enumerate(batch for _ in range(100_000) for batch in loader):
    if step == 3:
        print(json.dumps([child.pid for child in multiprocessing.active_children()]), flush=True)
"""


@pytest.mark.parametrize(
    ("workers", "stop"), [(0, signal.SIGINT), (2, signal.SIGINT), (2, signal.SIGKILL)]
)
def test_a_stopped_run_leaves_no_process_and_blocks_no_other(url, workers, stop):
    run = subprocess.Popen(
        [sys.executable, "-c", ENDLESS, url, str(workers)],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        children = json.loads(run.stdout.readline())
        beside = stream([next(iter(ts.PackedDataset(url, seq_len=64)))])
        os.killpg(run.pid, stop)  # as a terminal sends Ctrl-C
        assert run.wait(timeout=60) == -stop and len(children) == workers
    finally:
        run.kill()
        run.stdout.close()

    def survivors():
        group = []
        for process in psutil.process_iter(["status"]):
            with contextlib.suppress(ProcessLookupError):
                if os.getpgid(process.pid) == run.pid and process.info["status"] != "zombie":
                    group.append(process.pid)
        return group

    for _ in range(100):
        if survivors():
            time.sleep(0.1)
    assert not survivors()
    assert stream([next(iter(ts.PackedDataset(url, seq_len=64)))]) == beside


LEAVES_ITERATORS = """
import sys, torch
import tokenstream as ts

kinds = [ts.PackedDataset(sys.argv[1], seq_len=32), ts.SampleDataset(sys.argv[1])]
kinds.append(ts.AudioDataset(sys.argv[2], batch_seconds=2))
loaders = [ts.DataLoader(data, num_workers=workers) for data in kinds for workers in (0, 1)]
iterators = [iter(source) for source in [*loaders, *kinds]]
for iterator in iterators:
    next(iterator)
"""


def test_a_script_that_leaves_its_iterators_open_exits_quietly(url, tmp_path):
    audio_sets.nemo_set(tmp_path)
    command = [sys.executable, "-c", LEAVES_ITERATORS, url, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_loader_recovers_from_a_killed_persistent_worker(url):
    expected = stream(ts.DataLoader(ts.PackedDataset(url, seq_len=4096, batch_size=32)))
    data = ts.PackedDataset(url, seq_len=4096, batch_size=32)
    loader = ts.DataLoader(data, num_workers=1, persistent_workers=True)
    strangers = psutil.Process().children()
    rows = stream([next(iter(loader))])
    (worker,) = [child for child in psutil.Process().children() if child not in strangers]
    with pytest.raises(RuntimeError, match="worker"):
        worker.kill()
        for _ in range(100):  # torch raises from its signal handler, wherever we are.
            time.sleep(0.05)
    with contextlib.suppress(RuntimeError):  # The first pass may be the one that finds it dead.
        rows += stream(loader)
    if loader.epoch == 0:
        rows += stream(loader)
    assert rows == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_a_forked_child_cannot_continue_a_loaders_iterator_but_can_start_its_own(url, workers):
    data = ts.PackedDataset(url, seq_len=4096, batch_size=32, lanes=1)
    loader = ts.DataLoader(data, num_workers=workers, persistent_workers=bool(workers))
    expected = stream(data)
    ours, bare = iter(loader), iter(data)
    next(ours), next(bare)

    def child():
        with pytest.raises(RuntimeError, match="parent process"):
            next(ours)
        assert stream(loader) == stream(bare) == expected[32:]

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0
    assert stream(ours) == expected[32:]


def test_a_copy_of_a_data_set_or_a_loader_has_its_own_epoch_and_position(url):
    data = ts.PackedDataset(url, seq_len=4096, batch_size=64)
    before, twin = stream(data), copy.copy(data)
    twin.set_epoch(3)
    assert stream(data) == before != stream(twin)
    loader = ts.DataLoader(data)
    next(iter(copy.copy(loader)))
    assert loader.rows == 0


def test_an_iterator_keeps_its_data_set_alive(url):
    data = ts.PackedDataset(url, seq_len=4096)
    alive, batches = weakref.ref(data), iter(data)
    del data
    gc.collect()
    assert alive() is not None and next(batches).num_targets
