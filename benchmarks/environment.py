"""The peers' virtual environment, and the folder that a benchmark works in."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.isolation import ROOT

_REQUIREMENTS = ROOT / "benchmarks" / "peers-requirements.txt"
PEERS_VENV = ROOT / ".venv-peers"

# No peer may look for updates, report its use, or ask a cloud for credentials.
_OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}


def peers_python() -> Path:
    """The Python that has the peers. They are installed on first use, which takes about 7 GB."""
    python, installed = PEERS_VENV / "bin" / "python", PEERS_VENV / ".installed"
    wanted = _REQUIREMENTS.read_text()
    if not installed.exists() or installed.read_text() != wanted:
        print(f"Installing the peers in {PEERS_VENV}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", PEERS_VENV], check=True)
        pip = [python, "-m", "pip", "install", "--quiet", "--requirement", _REQUIREMENTS]
        subprocess.run(pip, check=True, stdout=sys.stderr)
        installed.write_text(wanted)
    return python


def offline_variables(scratch: Path) -> dict[str, str]:
    """Environment variables that keep a loader away from the network and the user's accounts."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "R2_", "S3_"))}
    return {**kept, **_OFFLINE, "HOME": str(scratch), "HF_HOME": str(scratch / "huggingface")}


def parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--folder", type=Path, help="where to make the temporary data")
    return parser


def count(text: str) -> int:
    """A number on the command line, such as 60e6."""
    return int(float(text))


@contextmanager
def scratch_folder(parent: Path | None) -> Iterator[Path]:
    if parent:
        parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=parent) as folder:
        yield Path(folder).resolve()
