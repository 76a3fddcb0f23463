"""`tokenstream index`"""

from typing import Annotated

import typer

from tokenstream.cli.options import Cluster, Quiet, StorageOptions, Workers, storage_options
from tokenstream.errors import printable


def index(
    url: Annotated[
        str, typer.Argument(help="A folder or prefix of shards; with --out, a pattern.")
    ],
    out: Annotated[
        str | None, typer.Option(metavar="URL", help="Store the index here, not beside the shards.")
    ] = None,
    workers: Workers = None,
    cluster: Cluster = None,
    quiet: Quiet = False,
    options: StorageOptions = None,
) -> None:
    """Index shards that others wrote. Only new shards are scanned."""
    import tokenstream as ts

    report = ts.index(
        url,
        out=out,
        workers=workers,
        cluster=cluster,
        progress=not quiet,
        storage_options=storage_options(options),
    )
    print(f"{report.samples:,} samples in {report.shards:,} shards, {report.scanned:,} scanned now")
    print(f"Snapshot {report.snapshot}. Read it from {printable(report.url)}")
