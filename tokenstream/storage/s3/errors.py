"""Sorts an S3 server's error answers by what can be done about them."""

from tokenstream.errors import NotFoundError, StorageError
from tokenstream.storage import urls
from tokenstream.storage.retry import DeniedError, Fault, Retrier, is_transient

_TRANSIENT_CODES = {
    "BadDigest",
    "ClientDisconnect",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
    "XAmzContentSHA256Mismatch",
}


class RefusedError(StorageError):
    """A refusal that the caller may know how to get past."""

    def __init__(self, message: str, status: int = 0, code: str = "") -> None:
        super().__init__(message)
        self.status, self.code = status, code


def failure(
    retrier: Retrier, host: str, status: int, code: str, text: str, retry_after: str | None = None
) -> Exception:
    code = "" if code.isdecimal() else code
    answer = f"{host} answered {status} {code}".rstrip()
    if is_transient(status) or code in _TRANSIENT_CODES:
        return Fault(answer, retry_after)
    message = f"Cannot {retrier.action}: {answer}" + (
        f" ({urls.scrub(text)[:200]})" if text else ""
    )
    if code == "NoSuchBucket":
        return StorageError(f"{message}. Check the bucket's name, account and jurisdiction.")
    if status == 404 and code != "NoSuchUpload":
        return NotFoundError(f"Cannot {retrier.action}: it does not exist.")
    if status in (401, 403):
        kind = DeniedError if status == 403 and code in ("", "AccessDenied") else StorageError
        return kind(f"{message}. Check the keys, and that they allow this on the bucket.")
    return RefusedError(f"{message}.", status, code)
