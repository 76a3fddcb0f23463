"""The errors raised for faults in data or storage.

Each takes one message and nothing else, so that it crosses process boundaries intact.
"""

import importlib
from types import ModuleType


class TokenstreamError(Exception):
    """A fault in data or storage. A wrong argument raises ValueError or TypeError instead."""


class DataError(TokenstreamError):
    """Data that cannot be used as it is, or with the options given."""


class DamagedError(DataError):
    """Bytes that are cut short, altered or malformed."""

    cause: str | None = None  # the message without its remedy, for a caller that has a better one


class VersionError(DataError):
    """A stored format that is newer than this release."""


class StateError(TokenstreamError, ValueError):
    """A loader state that belongs to other data or other options."""


class StorageError(TokenstreamError):
    """Storage that refused a request, or did not answer it within the retry budget."""


class NotFoundError(StorageError):
    """A file or data set that does not exist."""


class ExistsError(StorageError):
    """An output that would replace something."""


def damaged(cause: str, remedy: str) -> DamagedError:
    error = DamagedError(f"{cause}. {remedy}")
    error.cause = cause
    return error


def check_version(what: str, found: object, newest: int) -> None:
    """Refuse a format version that this release cannot read. `what` names the format and file."""
    if type(found) is not int or found < 1:
        raise DamagedError(f"{what} has the invalid version {found!r}. Restore it from a copy.")
    if found > newest:
        raise VersionError(
            f"{what} has version {found}, and this release reads up to version {newest}. "
            "Upgrade tokenstream."
        )


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, from tokenstream's '{extra}' extra. "
            f'In a checkout of tokenstream, run: pip install ".[{extra}]"'
        ) from error
