"""Files on a web server."""

import html
import itertools
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from tokenstream.errors import NotFoundError, StorageError
from tokenstream.runtime.threads import prefetch_map
from tokenstream.storage import urls
from tokenstream.storage.backend import Backend, FileInfo, Reply
from tokenstream.storage.http.client import HTTPClient, Response, range_header, reply_of
from tokenstream.storage.retry import DeniedError, Fault, Retrier

_PAGE = re.compile(rb"\s*(<\?xml[^>]*>\s*)?<(!doctype html|html|head|body|pre|!--)", re.IGNORECASE)
_LINK = re.compile(r"""<a\s[^>]*?href=["']([^"'?#]+)["']""", re.IGNORECASE)
_PROBE_BYTES = 256
_DEEPEST_FOLDER = 32


class HTTPBackend(Backend):
    def __init__(self, options: Mapping[str, Any]) -> None:
        headers = options.get("headers") or options.get("client_kwargs", {}).get("headers")
        self._client = HTTPClient(headers)

    def get(self, url: str, start: int, end: int | None, retrier: Retrier) -> Reply:
        response = self._request(url, retrier, range_header(start, end))
        reply = reply_of(response, start)
        wants_html = urls.name(url).endswith((".html", ".htm"))
        if start or wants_html or not _is_html(response):
            return reply
        # Folders, login forms and many "not found" pages come with the status 200.
        first = next(reply.chunks, b"")
        if _PAGE.match(first) or urlsplit(response.url).path.endswith("/"):
            reply.close()
            raise NotFoundError(f"{urls.redact(url)} is a web page, not a file.")
        return reply._replace(chunks=itertools.chain([first], reply.chunks))

    def stat(self, url: str, retrier: Retrier) -> FileInfo | None:
        def attempt() -> FileInfo:
            # Not HEAD: a signed URL is good for one method only.
            reply = self.get(url, 0, _PROBE_BYTES, retrier)
            if reply.size is None and reply.ranged:
                reply.close()
                reply = self.get(url, 0, None, retrier)
            try:
                if reply.size is None:
                    return FileInfo(url, sum(map(len, reply.chunks)), reply.version)
                with suppress(Fault):
                    next(reply.chunks, None)  # Frees the connection for the next request.
                return FileInfo(url, reply.size, reply.version)
            finally:
                reply.close()

        try:
            return retrier.run(attempt)
        except NotFoundError:
            return None

    def files(self, url: str, retrier: Retrier, *, deep: bool) -> list[FileInfo]:
        def describe(link: str) -> FileInfo:
            return self.stat(link, retrier) or FileInfo(link, 0, "")

        return list(prefetch_map(describe, self._links(url, retrier, deep, 0), threads=16))

    def hides_absence(self, url: str, retrier: Retrier) -> bool:
        return True  # A bucket or a CDN may be behind any address.

    def _links(self, url: str, retrier: Retrier, deep: bool, depth: int) -> list[str]:
        """The files that a server's page for a folder links to."""
        path, mark, query = url.partition("?")
        folder = path.rstrip("/") + "/"

        def attempt() -> str:
            response = self._request(folder + mark + query, retrier, {})
            try:
                page = b"".join(response.chunks()) if _is_html(response) else b""
            finally:
                response.close()
            return page.decode(errors="replace")

        if depth > _DEEPEST_FOLDER:
            raise StorageError(f"Cannot {retrier.action}: its folders link to each other.")
        try:
            page = retrier.run(attempt)
        except NotFoundError:
            return []
        found = []
        for link in sorted({urljoin(folder, html.unescape(to)) for to in _LINK.findall(page)}):
            name = unquote(link[len(folder) :]).rstrip("/")
            if not link.startswith(folder) or not name or "/" in name:
                continue
            if not link.endswith("/"):
                found.append(urls.join(url, name))
            elif deep:
                found += self._links(urls.join(url, name), retrier, deep, depth + 1)
        return found

    def _request(self, url: str, retrier: Retrier, headers: Mapping[str, str]) -> Response:
        response = self._client.request(url, retrier, headers)
        if response.status in (200, 206, 416):
            return response
        response.text()
        if response.status in (404, 410):
            raise NotFoundError(f"{urls.redact(url)} does not exist ({response.describe()}).")
        message = f"Cannot {retrier.action}: {response.describe()}."
        if response.status in (401, 403):
            kind = DeniedError if response.status == 403 else StorageError
            raise kind(
                f"{message} Check the address and that any signature in it is still valid, or "
                'give a login with storage_options={"headers": {"Authorization": ...}}.'
            )
        raise StorageError(message)


def _is_html(response: Response) -> bool:
    return response.headers.get("Content-Type", "").startswith("text/html")
