"""Options that several verbs share.

Use them as `workers: Workers = None`, and pass `StorageOptions` through `storage_options()`.
"""

import json
import logging
from typing import Annotated, Any

import typer

Workers = Annotated[
    int | None,
    typer.Option("--workers", min=1, metavar="N", help="Local processes. [default: one a core]"),
]
Cluster = Annotated[
    str | None,
    typer.Option("--cluster", metavar="ADDRESS", help="Run on the Dask scheduler at this address."),
]
StorageOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-option",
        metavar="KEY=VALUE",
        help="An fsspec option, such as anon=true or endpoint_url=URL. Repeat it for more.",
    ),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing output.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]

# A credential that happens to be all digits is still text.
_ALWAYS_TEXT = {"key", "secret", "token", "username", "password"}

_log = logging.getLogger("tokenstream")


def storage_options(pairs: list[str] | None) -> dict[str, Any] | None:
    """The values of --storage-option as a mapping. Booleans, numbers and JSON get their types."""
    return {
        key: value if key in _ALWAYS_TEXT else typed(value)
        for key, value in key_values(pairs, "--storage-option").items()
    } or None


def key_values(pairs: list[str] | None, option: str, *, once: bool = False) -> dict[str, str]:
    """The KEY=VALUE arguments of a repeated option. With `once`, a key takes one value."""
    values: dict[str, str] = {}
    for pair in pairs or []:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            # The argument is not echoed, since it may be a secret.
            raise typer.BadParameter("write it as KEY=VALUE", param_hint=option)
        if values.get(key, value) != value:
            if once:
                raise typer.BadParameter(
                    f"{key!r} is given twice, and takes one value", param_hint=option
                )
            _log.warning("%s %s= is given more than once. Only the last is used.", option, key)
        values[key] = value
    return values


def typed(value: str) -> Any:
    """JSON, such as false or 3, or else text."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except (ValueError, RecursionError):
        return value
