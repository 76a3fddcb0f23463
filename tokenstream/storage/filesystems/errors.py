"""Sorts the errors of fsspec's file systems by what can be done about them.

Classes go by name, since their libraries need not be installed.
"""

import errno
import os
from collections.abc import Mapping
from typing import Any

from tokenstream.errors import NotFoundError, StorageError
from tokenstream.storage import urls
from tokenstream.storage.retry import Fault, Unreachable, is_transient

_NO_CONNECTION = {"ServiceRequestError", "NewConnectionError", "gaierror"}  # Azure, urllib3, DNS
_BROKEN_CONNECTION = {
    *("ConnectionError", "TimeoutError", "EOFError", "IncompleteRead"),  # Python and requests
    *("Timeout", "ChunkedEncodingError", "ProtocolError"),  # requests and urllib3
    *("ClientConnectionError", "ClientPayloadError", "TransportError"),  # aiohttp and httpx
    *("ServiceResponseError", "IncompleteReadError"),  # Azure
}
# The Hub answers so for what is private too, and its library adds a hint.
_NO_REPOSITORY = {"RepositoryNotFoundError", "RevisionNotFoundError", "BucketNotFoundError"}
_MOST_CAUSES = 8


class NoRepositoryError(NotFoundError):
    """It may only be private, so it is never reported as an absent file or an empty folder."""


def failure(
    error: Exception, url: str, action: str, options: Mapping[str, Any], *, opened: bool
) -> Exception:
    """Our error for a library's. `opened` is False when the file system could not be made."""
    causes = _causes(error)
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    reason = urls.scrub(f"{type(error).__name__}: {error}", options)
    if kinds & _NO_REPOSITORY:
        return NoRepositoryError(f"Cannot {action}: {reason}")
    if _means_absence(error, url, opened):
        return NotFoundError(f"Cannot {action}: it does not exist.")
    if _is_worth_retrying(causes, kinds) and "CERTIFICATE_VERIFY_FAILED" not in reason:
        # requests keeps the cause only in its text.
        is_unreachable = kinds & _NO_CONNECTION or "NewConnectionError" in reason
        return Unreachable(reason) if is_unreachable else Fault(reason)
    if not opened and isinstance(error, ValueError | TypeError):
        return ValueError(f"Cannot {action}: {reason}")
    return StorageError(f"Cannot {action}: {reason}")


def _means_absence(error: Exception, url: str, opened: bool) -> bool:
    """What is missing may be another file, such as one with keys."""
    if not isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError):
        return False
    if error.filename is not None:
        return os.path.basename(str(error.filename)) in url
    return opened or "::" in url  # Making a chained file system opens its archive.


def _is_worth_retrying(causes: list[BaseException], kinds: set[str]) -> bool:
    for cause in causes:
        for answer in (getattr(cause, "response", None), cause):
            for name in ("status", "status_code", "code"):
                status = getattr(answer, name, None)
                if isinstance(status, int) and status >= 400:
                    return is_transient(status)
        if getattr(cause, "errno", None) in (errno.EIO, errno.EBUSY, errno.ENETUNREACH):
            return True
    return bool(kinds & (_NO_CONNECTION | _BROKEN_CONNECTION))


def _causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    while len(causes) < _MOST_CAUSES and (cause := causes[-1].__cause__) is not None:
        causes.append(cause)
    return causes
