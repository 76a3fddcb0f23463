"""`tokenstream publish`."""

from typing import Annotated

import typer

from tokenstream.cli.options import Quiet, StorageOptions, storage_options


def publish(
    source: Annotated[str, typer.Argument(metavar="DIR", help="The data set's folder or URL.")],
    api: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="A Kubo node's RPC API. [default: the local node's]"),
    ] = None,
    lighthouse: Annotated[
        bool, typer.Option("--lighthouse", help="Upload to Lighthouse, with LIGHTHOUSE_API_KEY.")
    ] = False,
    storage_option: StorageOptions = None,
    quiet: Quiet = False,
) -> None:
    """Add a data set to IPFS, pin it, and print its ipfs:// URL."""
    from tokenstream.tools.publish import publish as add_and_pin

    options = storage_options(storage_option)
    url = add_and_pin(
        source, api=api, lighthouse=lighthouse, progress=not quiet, storage_options=options
    )
    print(url)
