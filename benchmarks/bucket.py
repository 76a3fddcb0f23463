"""MinIO behind a proxy that delays each request."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.isolation import ROOT
from tests.support import daemons

BUCKET = "benchmark"
DELAY_SECONDS = 0.05


@contextmanager
def delayed_minio(
    folder: Path, delay: float = DELAY_SECONDS
) -> Iterator[tuple[daemons.S3Server, dict[str, str]]]:
    """The server, and the variables that point every S3 client at a slow proxy in front of it."""
    with daemons.S3Server(folder) as server:
        with suppress(server.client.exceptions.BucketAlreadyOwnedByYou):
            server.client.create_bucket(Bucket=BUCKET)
        command = [sys.executable, "-m", "tests.support.proxy", server.url]
        with subprocess.Popen(
            [*command, "--delay", str(delay)],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as proxy:
            url = proxy.stdout.readline().strip()
            variables = {
                "AWS_ENDPOINT_URL": url,
                "S3_ENDPOINT_URL": url,
                "AWS_ACCESS_KEY_ID": daemons.KEY,
                "AWS_SECRET_ACCESS_KEY": daemons.SECRET,
                "AWS_DEFAULT_REGION": "us-east-1",
            }
            yield server, variables


def uploaded(server: daemons.S3Server, folder: Path) -> tuple[str, Path]:
    """The URL of a copy of a `Store`'s folder, made once, and where the server keeps it."""
    prefix, receipt = (
        f"{folder.parent.name}/{folder.name}",
        Path(f"{folder}.in-{server.folder.name}"),
    )
    if not receipt.exists():
        for path in filter(Path.is_file, folder.rglob("*")):
            server.client.upload_file(str(path), BUCKET, f"{prefix}/{path.relative_to(folder)}")
        receipt.touch()
    return f"s3://{BUCKET}/{prefix}", server.folder / "data" / BUCKET / prefix
