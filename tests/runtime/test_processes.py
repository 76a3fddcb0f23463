import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tokenstream import DataError, TokenstreamError
from tokenstream.cli.options import storage_options
from tokenstream.runtime.processes import FanOut

# No __main__ guard, as in most scripts that people write.
SCRIPT = """
import os, time
from tokenstream.runtime.processes import FanOut

def work(task):
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(600)

try:
    list(FanOut(workers=2).map(work, range(9)))
except KeyboardInterrupt:
    pass
"""


def test_workers_are_other_processes_that_see_the_current_environment(monkeypatch):
    for value in ("first", "second"):
        monkeypatch.setenv("TOKENSTREAM_CACHE", value)
        results = dict(
            FanOut(workers=2).map(
                lambda n: (n * n, os.environ["TOKENSTREAM_CACHE"], os.getpid()), range(9)
            )
        )
        assert [results[n][:2] for n in range(9)] == [(n * n, value) for n in range(9)]
        assert not any(psutil.pid_exists(pid) for *_, pid in results.values())


@pytest.mark.parametrize(("tasks", "workers"), [(0, 4), (1, 4), (3, 1)])
def test_one_task_or_one_worker_stays_in_this_process(tasks, workers):
    results = FanOut(workers=workers).map(lambda _: os.getpid(), range(tasks))
    assert list(results) == [(n, os.getpid()) for n in range(tasks)]


def fan_out_and_exit():
    sys.exit(sum(result for _, result in FanOut(workers=2).map(abs, [-1, -2, -4])))


def test_a_daemonic_process_can_fan_out():
    process = multiprocessing.get_context("fork").Process(target=fan_out_and_exit, daemon=True)
    process.start()
    process.join()
    assert process.exitcode == 7


def test_tasks_are_drawn_only_as_they_are_needed():
    tasks = iter(range(1000))
    with ThreadPoolExecutor(2) as executor:
        next(FanOut(executor=executor).map(abs, tasks))
        assert next(tasks) == 4
        assert executor.submit(abs, -1).result() == 1


def test_an_error_in_a_worker_keeps_its_type():
    def fail(task):
        raise DataError(f"task {task}")

    with pytest.raises(DataError, match="task"):
        list(FanOut(workers=2).map(fail, range(20)))


def test_a_dead_worker_is_reported():
    with pytest.raises(TokenstreamError, match="worker process died"):
        list(FanOut(workers=2).map(os._exit, [1, 1]))


@pytest.mark.parametrize("stop", ["ctrl-c", "kill"])
def test_no_process_outlives_the_caller(tmp_path, stop):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        assert len({int(job.stdout.readline()) for _ in range(2)}) == 2
        if stop == "kill":
            job.kill()
        else:
            os.killpg(job.pid, signal.SIGINT)
        # Every descendant holds these pipes, so they close only when all have gone.
        _, errors = job.communicate(timeout=60)
    assert b"Traceback" not in errors


def test_wrong_options_are_refused_at_the_call():
    with pytest.raises(ValueError, match="workers must be at least 1"):
        FanOut(workers=0)
    with ThreadPoolExecutor() as executor, pytest.raises(ValueError, match="not both"):
        FanOut(executor=executor, cluster="tcp://127.0.0.1:1")


def test_storage_options_get_their_types():
    pairs = ["anon=True", "secret=123", "timeout=5", 'client_kwargs={"a": 1}', "url=http://h/?a=b"]
    assert storage_options(pairs) == {
        "anon": True,
        "secret": "123",
        "timeout": 5,
        "client_kwargs": {"a": 1},
        "url": "http://h/?a=b",
    }
