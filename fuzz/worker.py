"""One target under atheris. It saves an input for each place that fails, and goes on."""

import importlib
import json
import logging
import os
import random
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path

import atheris

from fuzz.mutations import mutate_json

HANG_CPU_SECONDS = 10
HANG_WALL_SECONDS = 300  # for a wait, or a loop in C, which the CPU timer does not interrupt
MOST_MEGABYTES = 1500
LONGEST_INPUT = 16_384


class Hang(BaseException):
    """Not an Exception, so that no parser takes it for a fault in the data."""


def raise_hang(*_: object) -> None:
    raise Hang(f"one input took over {HANG_CPU_SECONDS} s of CPU time")


class Worker:
    def __init__(self, name: str, seconds: float, folder: Path, scratch: Path) -> None:
        self._folder = folder
        self._executions = 0
        self._failed_places: set[tuple[object, ...]] = set()
        os.environ["TOKENSTREAM_CACHE"] = str(scratch / "cache")
        with atheris.instrument_imports(include=["tokenstream", "braceexpand"]):
            self._ours = importlib.import_module("tokenstream.errors").TokenstreamError
            self._target = importlib.import_module(f"fuzz.targets.{name}").Target(scratch)
            self._seeds = self._target.seeds()
            for seed in self._seeds:  # Running them imports all that is imported late.
                self._target.run(seed)
        self._deadline = time.process_time() + seconds

    def fuzz(self) -> None:
        corpus = self._folder / "corpus"
        corpus.mkdir(exist_ok=True)
        for number, seed in enumerate(self._seeds):
            (corpus / f"seed-{number}").write_bytes(seed)
        flags = [
            f"-max_len={LONGEST_INPUT}",
            f"-timeout={HANG_WALL_SECONDS}",
            f"-rss_limit_mb={MOST_MEGABYTES}",
            f"-artifact_prefix={self._folder}/",
        ]
        signal.signal(signal.SIGPROF, raise_hang)
        atheris.Setup(["fuzz", str(corpus), *flags], self._execute, custom_mutator=self._mutate)
        atheris.Fuzz()

    def _mutate(self, data: bytes, longest: int, seed: int) -> bytes:
        if self._target.takes_json and seed % 4:
            mutated = mutate_json(data, random.Random(seed))
            if mutated != data:
                return mutated[:longest]
        return atheris.Mutate(data, longest)

    def _execute(self, data: bytes) -> None:
        signal.setitimer(signal.ITIMER_PROF, HANG_CPU_SECONDS)
        try:
            self._target.run(data)
        except self._ours:
            pass
        except (Exception, Hang) as error:
            self._save_finding(data, error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        self._executions += 1
        is_over = time.process_time() > self._deadline
        if is_over or not self._executions % 1000:
            counts = {"executions": self._executions, "findings": len(self._failed_places)}
            (self._folder / "report.json").write_text(json.dumps(counts))
        if is_over:
            os._exit(0)

    def _save_finding(self, data: bytes, error: BaseException) -> None:
        frames = traceback.extract_tb(error.__traceback__)
        place = (type(error), frames[-1].filename, frames[-1].lineno)
        if place not in self._failed_places:
            self._failed_places.add(place)
            path = self._folder / f"finding-{len(self._failed_places)}"
            path.write_bytes(data)
            print(f"FINDING {path}", *traceback.format_exception(error), sep="\n", flush=True)


if __name__ == "__main__":
    logging.disable()
    warnings.simplefilter("ignore")
    name, seconds, folder, scratch = sys.argv[1:]
    Worker(name, float(seconds), Path(folder), Path(scratch)).fuzz()
