"""What a loader with no workers costs the training thread.

Each arm is a process that runs the same steps: on a loader's batches, or on one ready batch. They
take short turns, so the machine's drift cancels. Between its turns an arm is stopped, threads and
all, so a loader can neither work ahead for free nor slow the steps that it is compared with.
"""

import json
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from itertools import repeat
from pathlib import Path

import torch

from benchmarks.corpus import SEQ_LEN, TRAINING_BATCH_SIZE

_CALLS = 4000
_TURN = 20  # steps

Batches = Callable[[], Iterable[Mapping]]


def time_steps(loaders: dict[str, Batches], steps: int) -> dict:
    """Each loader's times, and those of two arms with a ready batch, which share its steps."""
    ready = {"input_ids": torch.zeros(TRAINING_BATCH_SIZE, SEQ_LEN, dtype=torch.int64)}
    arms = {name: (batches, steps, _TURN) for name, batches in loaders.items()}
    half = (lambda: repeat(ready), -(-steps // 2), _TURN // 2)
    arms = {"ready": half, **arms, "ready again": half}
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        paths = {name: Path(folder, str(number)) for number, name in enumerate(arms)}
        running = []
        for name, arm in arms.items():
            running.append(fork.Process(target=_run_arm, args=(*arm, paths[name])))
            running[-1].start()
            _stops(running[-1].pid)
        while running:
            for process in list(running):
                os.kill(process.pid, signal.SIGCONT)
                if not _stops(process.pid):
                    running.remove(process)
                    process.join()
                    if process.exitcode:
                        raise RuntimeError(f"An arm ended with the status {process.exitcode}.")
        return {"arms": {n: json.loads((p / "times").read_text()) for n, p in paths.items()}}


def _stops(pid: int) -> bool:
    """Wait for the end of a turn. False if the process has ended."""
    return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_code == os.CLD_STOPPED


def _run_arm(make_batches: Batches, steps: int, turn: int, folder: Path) -> None:
    folder.mkdir()
    torch.set_num_threads(1)
    os.environ["TOKENSTREAM_CACHE"] = str(folder / "cache")
    weights = torch.eye(32)
    _step(weights, torch.zeros(TRAINING_BATCH_SIZE, SEQ_LEN, dtype=torch.int64))  # torch's start-up
    batches, waits, seconds = None, [], []
    others = time.process_time() - time.thread_time()
    for number in range(steps):
        if number % turn == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        started = time.perf_counter()
        if batches is None:
            batches = iter(make_batches())
        batch = next(batches)
        waits.append(time.perf_counter() - started)
        _step(weights, batch["input_ids"])
        seconds.append(time.perf_counter() - started)
    others = time.process_time() - time.thread_time() - others
    times = {"seconds": seconds, "waits": waits, "other_threads_seconds": others}
    (folder / "times").write_text(json.dumps(times))


def _step(weights: torch.Tensor, ids: torch.Tensor) -> None:
    """Small calls, as when Python launches kernels on a GPU. Each lets go of the GIL."""
    hidden = ids[:, : len(weights)].float()
    for _ in range(_CALLS // 2):
        hidden = torch.relu(hidden @ weights)
