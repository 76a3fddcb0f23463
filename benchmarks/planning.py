"""One machine's planning, by this checkout or by an earlier release. `scale` reports it."""

import hashlib
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch  # noqa: F401  It is imported once, before the forks.

from benchmarks.corpus import BATCH_SIZE, SEQ_LEN
from benchmarks.isolation import ROOT, cpu_seconds

RELEASE_0_1 = "3365a13"

# What a stored plan has in every release.
_COLUMNS = ("runs_tokens", "runs_memory", "runs_group")
_COLUMNS += ("packing_rows", "packing_group", "packing_first_part", "packing_parts")


def unpack(commit: str, folder: Path) -> Path:
    """The package as it was at a commit of this repository."""
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "tokenstream"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def plan(tree: str, url: str, cache: str, shared: str = "", split: bool = False, **options) -> dict:
    """From nothing to the loader's length, with the package in the folder `tree`."""
    os.environ.update(TOKENSTREAM_CACHE=cache, TOKENSTREAM_SHARED_CACHE=shared)
    sys.path.insert(0, tree)
    import tokenstream
    from tokenstream import DataLoader, PackedDataset, Source

    if Path(tokenstream.__file__).parents[1] != Path(tree):
        raise AssertionError(f"{tokenstream.__file__} was imported, which is not in {tree}")
    logging.disable(logging.WARNING)
    started, cpu_before = time.perf_counter(), cpu_seconds()
    source = Source(url).split(0.01)[0] if split else url
    steps = len(
        DataLoader(PackedDataset(source, seq_len=SEQ_LEN, batch_size=BATCH_SIZE, **options))
    )
    seconds, cpu = time.perf_counter() - started, cpu_seconds() - cpu_before
    (path,) = Path(cache, "index", "plans").iterdir()
    with np.load(path) as stored:
        columns = b"".join(stored[name].tobytes() for name in _COLUMNS if name in stored)
    return {"seconds": seconds, "cpu": cpu, "plan": [steps, hashlib.sha256(columns).hexdigest()]}
