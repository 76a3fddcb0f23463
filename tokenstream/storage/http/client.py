"""HTTP requests on plain blocking sockets, which cost little CPU and release the GIL."""

import http.client
import logging
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urljoin, urlsplit

import urllib3
from urllib3 import exceptions

from tokenstream._version import __version__
from tokenstream.errors import StorageError
from tokenstream.storage import urls
from tokenstream.storage.backend import Reply
from tokenstream.storage.http.pools import Pools, login_header
from tokenstream.storage.retry import Fault, Retrier, Unreachable, is_transient, timeout_seconds

_CHUNK = 2**19  # The most that a broken connection makes us fetch twice.
_REDIRECTS = 10
_NETWORK_ERRORS = (exceptions.HTTPError, http.client.HTTPException, OSError)
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)")
_LOGIN = re.compile(r"^(\w+://)[^/?#]*@")
_BELOW_LOCALHOST = re.compile(r"^http://[\w.-]+\.(?=localhost(:\d+)?/)")

_this_thread = threading.local()


def _hide_our_requests(record: logging.LogRecord) -> bool:
    """urllib3 logs each URL in full, and ours may be signed."""
    return not getattr(_this_thread, "requesting", False)


logging.getLogger("urllib3.connectionpool").addFilter(_hide_our_requests)
logging.getLogger("urllib3.connection").addFilter(_hide_our_requests)


class Response:
    """A reply whose body is still to be read. Network errors become `Fault`s."""

    def __init__(self, raw: Any, url: str, retrier: Retrier) -> None:
        self._raw, self._retrier = raw, retrier
        self.url = url
        self.status: int = raw.status
        self.headers: Mapping[str, str] = raw.headers

    def read(self, size: int = _CHUNK) -> bytes:
        """`size` bytes, or fewer at the end."""
        try:
            data: bytes = self._raw.read(size, decode_content=False)
        except _NETWORK_ERRORS as error:
            raise _fault(error, self.url) from None
        self._retrier.counters.add("bytes_fetched", len(data))
        return data

    def chunks(self) -> Iterator[bytes]:
        return iter(self.read, b"")

    def text(self, limit: int = 4096) -> str:
        """The start of an error page. Closes the response."""
        try:
            return self.read(limit).decode(errors="replace")
        except Fault:
            return ""
        finally:
            self.close()

    def describe(self) -> str:
        phrase = http.client.responses.get(self.status, "")
        return f"{host_of(self.url)} answered {self.status} {phrase}".rstrip()

    def close(self) -> None:
        """A connection is used again only if its body was read to the end."""
        self._raw.close()
        self._raw.release_conn()


class HTTPClient:
    """Pooled connections for one process. `Pools` tells which authorities are trusted."""

    def __init__(
        self,
        headers: Mapping[str, str] | None = None,
        *,
        ca_file: str | None = None,
        also_trusted: Iterable[str | None] = (),
    ) -> None:
        self._headers = {str(name): str(value).strip() for name, value in (headers or {}).items()}
        for name, value in self._headers.items():
            if not (value.isascii() and value.isprintable()):
                raise ValueError(f"The value of the header {name} must be one line of ASCII.")
        self._timeout = timeout_seconds()
        self._pools = Pools(ca_file or None, also_trusted)

    def request(
        self,
        url: str,
        retrier: Retrier,
        headers: Mapping[str, str] | None = None,
        *,
        body: Iterable[bytes] | None = None,
        timeout: float | None = None,
    ) -> Response:
        """One attempt at a GET, or with `body` a POST. A status worth retrying is a `Fault`."""
        first_origin = _origin(url)
        private = {**login_header(url), **self._headers}  # Not for a host that we are sent on to.
        for _ in range(_REDIRECTS):
            sent = {
                "User-Agent": f"tokenstream/{__version__}",
                "Accept-Encoding": "identity",
                **(private if _origin(url) == first_origin else {}),
                **(headers or {}),
            }
            response = self._send(url, retrier, sent, body, timeout or self._timeout)
            location = response.headers.get("Location")
            # Kubo answers a POST that it refuses with 500, and says why in the body.
            is_refused_post = body is not None and response.status == 500
            if body is None and location and response.status in (301, 302, 303, 307, 308):
                response.text()
                url = _redirected(url, location, retrier)
            elif is_transient(response.status) and not is_refused_post:
                response.text()
                raise Fault(response.describe(), response.headers.get("Retry-After"))
            else:
                return response
        raise StorageError(f"Cannot {retrier.action}: the server redirects without end.")

    def _send(
        self, url: str, retrier: Retrier, headers: dict[str, str], body: Any, timeout: float
    ) -> Response:
        retrier.counters.add("requests")
        target = _LOGIN.sub(r"\1", url)
        if _BELOW_LOCALHOST.match(target):
            # Kubo redirects to CID.ipfs.localhost. Such names mean this machine (RFC 6761), but
            # many resolvers do not know them, and each would take a connection of its own.
            headers = {**headers, "Host": host_of(target)}
            target = _BELOW_LOCALHOST.sub("http://", target)
        _this_thread.requesting = True
        try:
            raw = self._pools.urlopen(
                "GET" if body is None else "POST",
                target,
                headers=headers,
                body=body,
                timeout=urllib3.Timeout(connect=self._timeout, read=timeout),
                retries=False,
                redirect=False,
                preload_content=False,
                decode_content=False,
                enforce_content_length=True,
            )
        except exceptions.LocationValueError:
            raise ValueError(f"{urls.redact(url)} is not a valid web address.") from None
        except _NETWORK_ERRORS as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise untrusted(retrier, host_of(url), error) from None
            raise _fault(error, url) from None
        finally:
            _this_thread.requesting = False
        return Response(raw, url, retrier)


def untrusted(retrier: Retrier, host: str, error: BaseException) -> StorageError:
    return StorageError(
        f"Cannot {retrier.action}: the certificate of {host} is not trusted "
        f"({urls.scrub(str(error))}). SSL_CERT_FILE names a private authority's certificate."
    )


def range_header(start: int, end: int | None) -> dict[str, str]:
    if start == 0 and end is None:
        return {}
    return {"Range": f"bytes={start}-{'' if end is None else end - 1}"}


def reply_of(response: Response, start: int) -> Reply:
    """What a 200, 206 or 416 holds from `start` on, whether or not the range was honoured."""
    headers = response.headers
    version = version_of(headers.get("ETag") or headers.get("Last-Modified") or "")
    if response.status == 200:
        length = headers.get("Content-Length", "")
        size = int(length) if length.isdecimal() else None
        return Reply(_skip(response.chunks(), start), size, version, response.close, ranged=False)
    content_range = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", "").strip())
    first, total = content_range.groups() if content_range else (None, "*")
    size = None if total == "*" else int(total)
    if response.status == 416:
        response.text()
        return Reply(iter(()), size if start else 0, "")
    if first is None or int(first) > start:
        response.close()
        raise Fault(f"{host_of(response.url)} sent another range than the one asked for")
    return Reply(_skip(response.chunks(), start - int(first)), size, version, response.close)


def version_of(etag: str) -> str:
    return etag.removeprefix("W/").strip('"')


def host_of(url: str) -> str:
    return _origin(url)[1]


def _skip(chunks: Iterator[bytes], count: int) -> Iterator[bytes]:
    for chunk in chunks:
        if count < len(chunk):
            yield chunk[count:]
        count = max(0, count - len(chunk))


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.rpartition("@")[2]


def _redirected(url: str, location: str, retrier: Retrier) -> str:
    with suppress(ValueError):
        target = urljoin(url, location)
        parts = urllib3.util.parse_url(target)
        if parts.scheme in ("http", "https") and parts.host:
            return target
    raise StorageError(f"Cannot {retrier.action}: {host_of(url)} redirects to an invalid address.")


def _fault(error: BaseException, url: str) -> Fault:
    host = host_of(url)
    if isinstance(error, exceptions.ConnectTimeoutError | exceptions.ProxyError):
        reason = getattr(error.__context__, "strerror", None) or "no answer"
        return Unreachable(f"no connection to {host} ({reason})")
    if isinstance(error, exceptions.TimeoutError | TimeoutError):
        return Fault(f"{host} stopped answering")
    if isinstance(error, exceptions.SSLError):
        return Unreachable(f"no secure connection to {host} ({urls.scrub(str(error))})")
    return Fault(f"the connection to {host} broke")
