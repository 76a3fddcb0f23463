import email.utils
import multiprocessing
import random
import subprocess
import sys
import threading
import time

import pytest

from tests.support.daemons import free_ports
from tokenstream.errors import DamagedError, NotFoundError, StorageError
from tokenstream.storage import Storage, retry

SIZE = 2_000_000


@pytest.fixture(params=["signed", "botocore"])
def stored(request, bucket, s3_proxy, noise, monkeypatch):
    monkeypatch.setenv("TOKENSTREAM_TIMEOUT", "2")
    options = {} if request.param == "signed" else {"client_kwargs": {"verify": True}}
    Storage(options).write(f"{bucket}/a.tar", noise(SIZE))
    s3_proxy.requests.clear()
    return Storage(options), f"{bucket}/a.tar"


def matching(wanted):
    def check(data):
        if data != wanted:
            raise DamagedError("a.tar fails its checksum")

    return check


def test_every_fault_costs_time_and_no_data(stored, s3_proxy, noise):
    storage, url = stored
    faults = ("429", "reset", "500", "503", "stall", "lost", "corrupt")
    s3_proxy.fail_next(*faults)
    wanted = noise(SIZE)[5:]
    assert storage.read_range(url, 5, SIZE, check=matching(wanted)) == wanted
    assert sum(s3_proxy.injected.values()) == len(faults)
    assert storage.counters.totals()["retries"] >= len(faults) - 1  # aiohttp resends "lost".


def test_a_broken_read_continues_from_the_byte_reached(stored, s3_proxy, noise):
    storage, url = stored
    s3_proxy.fail_next("stall")
    assert storage.read(url) == noise(SIZE)
    first, second = s3_proxy.requests
    assert "Range" not in first.headers
    assert SIZE // 4 < int(second.headers["Range"][6:-1]) <= SIZE // 2


def test_a_read_is_not_continued_in_a_replaced_object(stored, s3_proxy, s3_server, noise):
    storage, url = stored

    def replace_after_first(request):
        if len(s3_proxy.requests) == 1:
            return "stall"
        s3_server.client.put_object(Bucket=url.split("/")[2], Key="a.tar", Body=noise(SIZE, 1))

    s3_proxy.rule = replace_after_first
    with pytest.raises(DamagedError, match=r"a\.tar was replaced"):
        storage.read_range(url, 0, SIZE)


def test_retry_after_is_honoured(stored, s3_proxy, monkeypatch):
    storage, url = stored
    waits, sleep, caller = [], time.sleep, threading.current_thread()
    monkeypatch.setattr(
        time,
        "sleep",
        lambda s: waits.append(s) if threading.current_thread() is caller else sleep(s),
    )
    for header in ("40", email.utils.formatdate(time.time() + 70, usegmt=True)):
        s3_proxy.retry_after = header
        s3_proxy.fail_next("429")
        storage.read_range(url, 0, 10)
    assert len(waits) == 2 and min(waits) >= 40


def test_waits_grow_with_jitter_and_leave_the_global_seed_alone(monkeypatch):
    waits, state = [], random.getstate()
    monkeypatch.setattr(retry.time, "sleep", waits.append)
    backoff = retry.Backoff(retry.Retrier("read", Storage().counters))
    for _ in range(30):
        backoff.wait(retry.Fault("busy"))
    assert waits[:10] == sorted(waits[:10]) and waits[9] > 100 * waits[0]
    assert len(set(waits[20:])) == 10 and max(waits) <= 15
    assert random.getstate() == state


def test_a_spent_budget_names_the_file_the_cause_and_the_remedy(stored, s3_proxy, monkeypatch):
    storage, url = stored
    monkeypatch.setenv("TOKENSTREAM_RETRY_SECONDS", "0.1")
    s3_proxy.rule = lambda request: "503"
    for operation in (storage.read, storage.stat, storage.list, storage.remove):
        with pytest.raises(StorageError, match=r"a\.tar.*503.*TOKENSTREAM_RETRY_SECONDS") as caught:
            operation(url)
        assert not isinstance(caught.value, NotFoundError)


@pytest.mark.parametrize("status", ["403", "404"])
def test_a_refusal_is_not_retried(stored, s3_proxy, status):
    storage, url = stored
    s3_proxy.rule = lambda request: status
    with pytest.raises(StorageError, match=r"a\.tar") as caught:
        storage.read(url)
    assert isinstance(caught.value, NotFoundError) == (status == "404")
    assert len(s3_proxy.requests) == 1


def test_lasting_damage_is_raised_and_never_cached(stored, s3_proxy):
    storage, url = stored
    with pytest.raises(DamagedError, match="fails its checksum"):
        storage.read_range(url, 0, 10, check=matching(b"other"), cache_key="k")
    assert len(s3_proxy.requests) == retry.WRONG_BYTES_TRIES
    assert storage.cache.get("k") is None


def test_a_server_that_never_answered_is_not_waited_for_long(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_CONTACT_SECONDS", 0.05)
    with pytest.raises(StorageError, match=r"no connection to 127\.0\.0\.1.*Check the address"):
        Storage().read(f"http://127.0.0.1:{free_ports(1)[0]}/a.tar")


def _read_in_child(storage, url, results):
    results.put((storage.stat(url).size, storage.read_range(url, 0, 10, cache_key="held")))


def test_a_child_forked_in_mid_read_works_and_so_does_its_parent(stored, s3_proxy, noise):
    storage, url = stored
    s3_proxy.fail_next("stall")
    reading = threading.Thread(
        target=storage.read_range, args=(url, 0, 10), kwargs={"cache_key": "held"}
    )
    reading.start()
    while not s3_proxy.requests:
        time.sleep(0.01)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=_read_in_child, args=(storage, url, results))
    child.start()
    assert results.get(timeout=120) == (SIZE, noise(SIZE)[:10])
    child.join()
    reading.join()
    assert storage.stat(url).size == SIZE


def test_a_stalled_read_does_not_block_exit(bucket, s3_proxy, noise, monkeypatch):
    Storage().write(f"{bucket}/a", noise(5 * 2**20))
    monkeypatch.setenv("TOKENSTREAM_TIMEOUT", "10000")
    s3_proxy.rule = lambda request: "stall"
    script = (
        "import sys; from tokenstream.storage import Storage\n"
        "from tokenstream.runtime import threads\n"
        "pool, storage = threads.ThreadPool(2, 'test'), Storage()\n"
        "pool.submit(storage.read, sys.argv[1]); pool.submit(storage.stat, sys.argv[1]); input()"
    )
    command = [sys.executable, "-c", script, f"{bucket}/a"]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE)
    while s3_proxy.injected["stall"] < 2 and child.poll() is None:
        time.sleep(0.02)
    assert child.communicate(b"\n", timeout=120)[1] == b""
    assert child.returncode == 0
