"""Runs each measurement in a process of its own, in any virtual environment. Linux only.

Importing torch and a loader takes longer than most measurements. So a server imports one module
once, and forks for each call of a function in it: no call sees another's caches, threads or heap.
"""

import atexit
import gc
import importlib
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[1]

_SAMPLE_SECONDS = 0.1


class Failed(Exception):
    """A measurement that raised, died or hung."""


class Runner:
    def __init__(
        self,
        module: str,
        scratch: Path,
        python: str | Path = sys.executable,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._log = tempfile.TemporaryFile("a+", dir=scratch)  # noqa: SIM115
        self._server = subprocess.Popen(
            [python, "-m", "benchmarks.isolation", module],
            cwd=ROOT,
            env={**(environment or os.environ), "TMPDIR": str(scratch), "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )

    def call(
        self,
        function: str,
        *,
        watch_memory: bool = False,
        timeout_seconds: float = 1200,
        **arguments: Any,
    ) -> dict:
        """The function's result, and `added_mb`: how far its process's RSS rose.

        `watch_memory` adds `peak_mb`, for that process and its workers together. Watching takes
        processor time, so do not report the speed of such a call.
        """
        request = json.dumps([function, arguments, watch_memory, timeout_seconds], default=str)
        with suppress(BrokenPipeError):
            print(request, file=self._server.stdin, flush=True)
        if not (line := self._server.stdout.readline()):
            self._log.seek(0)
            raise Failed(f"The benchmark's process ended:\n{self._log.read()[-3000:]}")
        result = json.loads(line)
        if "error" in result:
            raise Failed(f"{function}({arguments}) failed:\n{result['error']}")
        return result

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        _kill_below(self._server.pid)
        self._server.kill()
        self._server.communicate()
        self._log.close()


def cpu_seconds() -> float:
    """Used so far by this process and all its workers, alive or not."""
    total = time.process_time() + sum(os.times()[2:4])
    with suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # Spares a search if none.
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:4])
    return total


def _megabytes(path: str, *fields: str) -> float:
    found = re.findall(rf"^(?:{'|'.join(fields)}):\s*(\d+) kB", Path(path).read_text(), re.M)
    return sum(map(int, found)) * 1024 / 1e6


def _tree_megabytes() -> float:
    """Shared pages count once. Mapped files do not count, as the system can drop them."""
    total = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(OSError):
            total += _megabytes(f"/proc/{process.pid}/smaps_rollup", "Pss_Anon", "Pss_Shmem")
    return total


def _kill_below(pid: int) -> None:
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()


def _measure(function: Callable[..., dict], arguments: dict, reply: Connection) -> None:
    before = _megabytes("/proc/self/status", "VmRSS")
    try:
        result = function(**arguments)
        result["added_mb"] = _megabytes("/proc/self/status", "VmHWM") - before
    except Exception:
        result = {"error": traceback.format_exc()}
    atexit._run_exitfuncs()  # Some peers free their shared memory there.
    _kill_below(os.getpid())
    reply.send(result)


def _fork(
    function: Callable[..., dict], arguments: dict, watch_memory: bool, timeout_seconds: float
) -> dict:
    replies, reply = multiprocessing.Pipe(duplex=False)
    before = peak = _tree_megabytes()
    child = multiprocessing.get_context("fork").Process(
        target=_measure, args=(function, arguments, reply)
    )
    child.start()
    deadline = time.monotonic() + timeout_seconds
    while not replies.poll(_SAMPLE_SECONDS) and child.is_alive() and time.monotonic() < deadline:
        if watch_memory:
            peak = max(peak, _tree_megabytes())
    result = replies.recv() if replies.poll() else {"error": "It hung, or its process died."}
    _kill_below(os.getpid())
    child.join()
    return {**result, "peak_mb": peak - before} if watch_memory else result


def _serve(module_name: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints goes to the log.
    module = importlib.import_module(module_name)
    gc.freeze()  # Or each child's first collection would copy the whole inherited heap.
    for line in sys.stdin:
        name, *request = json.loads(line)
        result = _fork(getattr(module, name), *request)
        print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
