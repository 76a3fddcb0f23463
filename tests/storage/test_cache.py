import errno
import multiprocessing
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from typer.testing import CliRunner

from tokenstream.cli import app
from tokenstream.errors import DamagedError
from tokenstream.storage import Cache, Storage

BLOCK = 100_000
HEX = "0123456789abcdef"
KEY = f"run-{HEX}"
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def remote(website, proxy_to, noise):
    folder, url = website
    (folder / "a").write_bytes(noise(BLOCK))
    proxy = proxy_to(url)
    return f"{proxy.url}/a", proxy


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def size_of(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.stat(os.path.join(parent, name)).st_size
    return total


def test_processes_and_threads_that_ask_at_once_fetch_once(remote, noise):
    url, proxy = remote
    proxy.delay = 0.3

    def read_on_threads():
        with ThreadPoolExecutor(3) as pool:
            reads = [pool.submit(Storage().read_range, url, 0, BLOCK, cache_key=KEY) for _ in "abc"]
        assert [read.result() for read in reads] == [noise(BLOCK)] * 3

    children = [FORK.Process(target=read_on_threads) for _ in range(3)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0, 0]
    assert len(proxy.requests) == 1


def test_four_processes_keep_a_small_cache_within_its_limit(cache_folder, monkeypatch, noise):
    monkeypatch.setenv("TOKENSTREAM_CACHE_SIZE", "1MB")

    def churn(seed):
        cache = Cache()
        for number in range(150):
            key = (seed * 11 + number * 7) % 60
            data = noise(BLOCK, key)
            assert cache.get(f"{KEY}-{key}") in (None, data)
            cache.put(f"{KEY}-{key}", data)

    children, sizes = [FORK.Process(target=churn, args=(seed,)) for seed in range(4)], []
    for child in children:
        child.start()
    while any(child.is_alive() for child in children):
        sizes.append(size_of(cache_folder))
        time.sleep(0.002)
    assert [child.exitcode for child in children] == [0] * 4
    assert 500_000 < size_of(cache_folder) <= 1_000_000
    assert max(sizes) <= 1_000_000 + 4 * BLOCK


def test_the_least_recently_used_entry_goes_first(cache_folder, monkeypatch):
    monkeypatch.setenv("TOKENSTREAM_CACHE_SIZE", "380kB")
    cache, (a, b, c, d) = Cache(), (f"{KEY}-{number}" for number in range(4))
    for age, key in enumerate((a, b, c)):
        cache.put(key, bytes(BLOCK))
        os.utime(cache_folder / "blocks-v1" / key, (age, age))
    cache.get(a)
    cache.put(d, bytes(BLOCK))
    cache.put("too-large", bytes(4 * BLOCK))
    assert sorted(path.name for path in cache_folder.glob("blocks-v1/[!.]*")) == [a, c, d]


@pytest.mark.parametrize("damage", ["flipped", "cut", "empty", "other content"])
def test_a_damaged_entry_is_fetched_again(remote, cache_folder, noise, damage):
    (url, proxy), storage, data = remote, Storage(), noise(BLOCK)

    def read():
        def check(found):
            if found != data:
                raise DamagedError("wrong")

        needed = check if damage == "other content" else None
        return storage.read_range(url, 0, BLOCK, cache_key=KEY, check=needed)

    read()
    entry = cache_folder / "blocks-v1" / KEY
    stored = entry.read_bytes()
    if damage == "other content":
        storage.cache.put(KEY, bytes(BLOCK))
    else:
        flipped = stored[:-1] + bytes([stored[-1] ^ 1])
        entry.write_bytes({"flipped": flipped, "cut": stored[:-1], "empty": b""}[damage])
    assert read() == read() == data
    totals = storage.counters.totals()
    assert (len(proxy.requests), totals["cache_misses"], totals["cache_hits"]) == (2, 2, 1)


@pytest.mark.parametrize("trouble", ["nearly full", "full", "no folder"])
def test_a_disk_that_takes_nothing_falls_back_to_streaming(
    remote, noise, trouble, cache_folder, monkeypatch, caplog
):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if trouble == "nearly full":
        usage = shutil.disk_usage(cache_folder)._replace(total=10**12, free=10**9)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    elif trouble == "full":
        monkeypatch.setattr(os, "pwrite", full)
    else:
        (cache_folder / "file").touch()
        monkeypatch.setenv("TOKENSTREAM_CACHE", str(cache_folder / "file" / "cache"))
    (url, proxy), storage = remote, Storage()
    for _ in range(2):
        assert storage.read_range(url, 0, BLOCK, cache_key=KEY) == noise(BLOCK)
    assert len(proxy.requests) == 2
    assert caplog.text.count("streamed without it") == 1


def test_local_files_and_a_cache_that_is_off_store_nothing(
    remote, website, cache_folder, monkeypatch
):
    Storage().read_range(f"{website[0]}/a", 0, BLOCK, cache_key=KEY)
    for setting in ("0", "off"):
        monkeypatch.setenv("TOKENSTREAM_CACHE_SIZE", setting)
        Storage().read_range(remote[0], 0, BLOCK, cache_key=KEY)
    assert os.listdir(cache_folder) == []
    monkeypatch.setenv("TOKENSTREAM_CACHE_SIZE", "plenty")
    with pytest.raises(ValueError, match="TOKENSTREAM_CACHE_SIZE"):
        Storage().read_range(remote[0], 0, BLOCK, cache_key=KEY)


def test_a_killed_holder_blocks_nobody(cache_folder):
    held = FORK.Event()

    def hold():
        with Cache().lock(KEY):
            held.set()
            threading.Event().wait()

    child = FORK.Process(target=hold)
    child.start()
    held.wait()
    with Cache().lock(KEY, timeout=0.02) as acquired:
        assert not acquired
    child.kill()
    with Cache().lock(KEY) as acquired:
        assert acquired
    child.join()
    assert os.listdir(cache_folder / "locks") == []


def test_the_command_shows_the_cache_and_clears_only_its_own_files(cache_folder):
    def run(*arguments):
        result = CliRunner().invoke(app, ["cache", *arguments])
        assert result.exit_code == 0
        return result.output

    Cache().put(KEY, bytes(BLOCK))
    Storage().write(f"{cache_folder}/index/plans/{HEX}.npz", bytes(2000))
    (cache_folder / "notes.txt").write_text("mine")
    assert run().splitlines() == [
        f"folder:  {cache_folder}",
        "limit:   20.0 GB",
        "blocks:  100.0 kB in 1 file",
        "indexes: 2.0 kB in 1 file",
    ]
    assert "100.0 kB" in run("clear", "--keep-indexes")
    assert "2.0 kB" in run("clear")
    assert os.listdir(cache_folder) == ["notes.txt"]


def test_neither_eviction_nor_clearing_touches_a_users_files(cache_folder, monkeypatch, noise):
    monkeypatch.setenv("TOKENSTREAM_CACHE_SIZE", "250kB")
    names = ["usage", "locks/mine", "index/a.json", "index/plans/q3.npz", "index/locks/mine"]
    names += ["blocks-v1/notes", f"blocks-v1/{KEY}/inner", f"index/photos/{HEX}.json"]
    names += ["index/tokenstream.json", f"index/_index/{HEX}.idx"]  # A data set called "index".
    for name in names:
        Storage().write(f"{cache_folder}/{name}", b"mine")
    cache = Cache()
    for number in range(5):
        cache.put(f"k{number}", noise(BLOCK))
    assert cache.get("k4") == noise(BLOCK) and cache.get("k0") is None
    assert [usage.files for usage in cache.usage()] == [2, 0]
    cache.clear()
    left = {str(p.relative_to(cache_folder)): p.read_bytes() for p in files_in(cache_folder)}
    assert left == dict.fromkeys(names, b"mine")


def test_all_that_release_0_1_left_is_cleared(cache_folder):
    names = [f"blocks-v1/table-{HEX}-3", f"locks/{KEY}", "locks/_usage", f"index/checks/{HEX}"]
    names += [f"index/_index/{HEX}.idx", f"index/_index/snapshots/{HEX}.json"]
    names += [f"index/clips/{HEX}.v1", f"index/locks/clips/{HEX}.v1", f"index/shards/{HEX}.json"]
    names += [f"index/locks/lease-{HEX}.name", f"index/plans/.{HEX}.npz.{HEX}.partial", "usage"]
    for name in names:
        Storage().write(f"{cache_folder}/{name}", b"0" * 20)
    Cache().clear()
    assert os.listdir(cache_folder) == []
