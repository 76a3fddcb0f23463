"""HTTP requests on plain blocking sockets, which cost little CPU and release the GIL."""

import base64
import http.client
import importlib.util
import ipaddress
import logging
import re
import ssl
import threading
import urllib.request
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import urllib3
from urllib3 import exceptions

from tokenstream._version import __version__
from tokenstream.errors import StorageError
from tokenstream.storage import urls
from tokenstream.storage.backend import Reply
from tokenstream.storage.locks import setup_lock
from tokenstream.storage.retry import Fault, Retrier, Unreachable, is_transient, timeout_seconds

_CHUNK = 2**18  # The most that a broken connection makes us fetch twice.
_CONNECTIONS_KEPT = 64
_REDIRECTS = 10
_NETWORK_ERRORS = (exceptions.HTTPError, http.client.HTTPException, OSError)
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)")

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
    """Pooled connections for one process."""

    def __init__(
        self, headers: Mapping[str, str] | None = None, *, ca_file: str | None = None
    ) -> None:
        self._ca_file = ca_file or None
        self._headers = {str(name): str(value).strip() for name, value in (headers or {}).items()}
        for name, value in self._headers.items():
            if not (value.isascii() and value.isprintable()):
                raise ValueError(f"The value of the header {name} must be one line of ASCII.")
        self._timeout = timeout_seconds()
        self._pools: dict[tuple[str, str], urllib3.PoolManager] = {}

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
        private = {**_login_header(url), **self._headers}  # Not for a host that we are sent on to.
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
                url = urljoin(url, location)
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
        _this_thread.requesting = True
        try:
            raw = self._pool(url).urlopen(
                "GET" if body is None else "POST",
                re.sub(r"^(\w+://)[^/?#]*@", r"\1", url),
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
                raise StorageError(
                    f"Cannot {retrier.action}: the certificate of {host_of(url)} is not trusted "
                    f"({urls.scrub(str(error))}). "
                    "SSL_CERT_FILE names a private authority's certificate."
                ) from None
            raise _fault(error, url) from None
        finally:
            _this_thread.requesting = False
        return Response(raw, url, retrier)

    def _pool(self, url: str) -> urllib3.PoolManager:
        origin = _origin(url)
        if origin not in self._pools:
            with setup_lock():  # Loading certificates is slow, so only one thread should.
                if origin not in self._pools:
                    self._pools[origin] = self._new_pool(url)
        return self._pools[origin]

    def _new_pool(self, url: str) -> urllib3.PoolManager:
        settings: dict[str, Any] = {"maxsize": _CONNECTIONS_KEPT}
        if urlsplit(url).scheme == "https":
            settings["ssl_context"] = _tls_context(self._ca_file)
        proxy = _proxy_for(url)
        if not proxy:
            return urllib3.PoolManager(**settings)
        login = {f"Proxy-{name}": value for name, value in _login_header(proxy).items()}
        return urllib3.ProxyManager(urls.redact(proxy), proxy_headers=login, **settings)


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


def _login_header(url: str) -> dict[str, str]:
    parts = urlsplit(url)
    if parts.username is None:
        return {}
    login = unquote(f"{parts.username}:{parts.password or ''}")
    return {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}


def _proxy_for(url: str) -> str | None:
    parts = urlsplit(url)
    host = parts.hostname or ""
    try:
        loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        loopback = host.rpartition(".")[2] == "localhost"
    proxy = None if loopback else urllib.request.getproxies().get(parts.scheme)
    if not proxy or urllib.request.proxy_bypass(host_of(url)):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _tls_context(ca_file: str | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise StorageError(f"Cannot load the certificates in {ca_file}: {error}.") from None
    if not (ca_file or context.get_ca_certs()) and importlib.util.find_spec("certifi"):
        context.load_verify_locations(importlib.import_module("certifi").where())
    return context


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
