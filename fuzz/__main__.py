"""Fuzz each target in a process of its own, and print a line for each."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from fuzz.targets import NAMES


def fuzz(name: str, seconds: float, folder: Path) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    report = folder / "report.json"
    report.write_text(json.dumps({"executions": 0, "findings": 0}))
    with tempfile.TemporaryDirectory() as scratch, open(folder / "log", "wb") as log:
        command = [sys.executable, "-m", "fuzz.worker", name, str(seconds), folder, scratch]
        worker = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(worker.pid, 0)
        worker.returncode = os.waitstatus_to_exitcode(status)
    counts = json.loads(report.read_text())
    is_ok = not (worker.returncode or counts["findings"])
    cause = "it died" if worker.returncode else f"{counts['findings']} findings"
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"{name:<9} {counts['executions']:>11,} executions "
        f"{usage.ru_utime + usage.ru_stime:>5.0f} CPU s {peak / 1e6:>6,.0f} MB  "
        + ("ok" if is_ok else f"FAILED: {cause}, see {folder / 'log'}"),
        flush=True,
    )
    return is_ok


def main() -> int:
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(NAMES)}")
    parser.add_argument("--seconds", type=float, default=600, help="CPU time for each target")
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path(__file__).parent / "runs",
        help="where corpora, logs and findings are kept",
    )
    options = parser.parse_args()
    if unknown := set(options.targets) - set(NAMES):
        parser.error(f"there is no target {min(unknown)!r}; choose from {', '.join(NAMES)}")
    names = options.targets or NAMES
    results = [fuzz(name, options.seconds, options.folder / name) for name in names]
    return 0 if all(results) else 1


sys.exit(main())
