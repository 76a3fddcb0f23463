"""What the tests share: small data sets, servers, and scripts that run in other processes."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
GOLDEN = ROOT / "tests" / "golden"
