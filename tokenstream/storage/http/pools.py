"""Where a request's connection comes from: its proxy, its trusted authorities and its pool."""

import base64
import importlib.util
import ipaddress
import os
import ssl
import urllib.request
from collections.abc import Iterable
from functools import lru_cache
from typing import Any
from urllib.parse import unquote, urlsplit

import urllib3

from tokenstream.errors import StorageError
from tokenstream.storage import urls
from tokenstream.storage.locks import setup_lock

_CONNECTIONS_FOR_EACH_HOST = 128
_HOSTS_KEPT = 16  # A gateway may have a host for each block.
_ROUTES_KEPT = 256

# A signed URL is long and slow to parse, and serves many ranges.
_parse_url = lru_cache(1024)(urllib3.util.parse_url)


class Pools:
    """Trusts the authorities in `ca_file` alone, or else the usual ones and `also_trusted`."""

    def __init__(self, ca_file: str | None, also_trusted: Iterable[str | None]) -> None:
        self._ca_file = ca_file
        self._also_trusted = [os.environ.get("REQUESTS_CA_BUNDLE"), *also_trusted]
        self._managers: dict[tuple[str, str | None], urllib3.PoolManager] = {}
        self._manager = lru_cache(_ROUTES_KEPT)(self._find_manager)

    def urlopen(self, method: str, url: str, **options: Any) -> Any:
        parts = _parse_url(url)
        manager = self._manager(parts.scheme or "", parts.netloc or "")
        if manager.proxy:
            return manager.urlopen(method, url, **options)
        pool = manager.connection_from_host(parts.host, parts.port, parts.scheme)
        return pool.urlopen(method, parts.request_uri, assert_same_host=False, **options)

    def _find_manager(self, scheme: str, host: str) -> urllib3.PoolManager:
        route = scheme, _proxy_for(scheme, host)
        if route not in self._managers:
            with setup_lock():  # Loading certificates is slow, so only one thread should.
                if route not in self._managers:
                    self._managers[route] = self._new_manager(*route)
        return self._managers[route]

    def _new_manager(self, scheme: str, proxy: str | None) -> urllib3.PoolManager:
        tls = self._tls_context() if scheme == "https" else None
        size = _CONNECTIONS_FOR_EACH_HOST
        if not proxy:
            return urllib3.PoolManager(_HOSTS_KEPT, maxsize=size, ssl_context=tls)
        login = {f"Proxy-{name}": value for name, value in login_header(proxy).items()}
        return urllib3.ProxyManager(
            urls.redact(proxy), _HOSTS_KEPT, proxy_headers=login, maxsize=size, ssl_context=tls
        )

    def _tls_context(self) -> ssl.SSLContext:
        path = self._ca_file
        try:
            context = ssl.create_default_context(cafile=path)
            if self._ca_file:
                return context
            if not context.get_ca_certs() and importlib.util.find_spec("certifi"):
                context.load_verify_locations(importlib.import_module("certifi").where())
            for path in filter(None, self._also_trusted):
                if os.path.isdir(path):
                    context.load_verify_locations(capath=path)
                elif os.path.exists(path):  # It may be set for another machine or program.
                    context.load_verify_locations(cafile=path)
        except OSError as error:
            raise StorageError(f"Cannot load the certificates in {path}: {error}.") from None
        return context


def login_header(url: str) -> dict[str, str]:
    parts = urlsplit(url)
    if parts.username is None:
        return {}
    login = unquote(f"{parts.username}:{parts.password or ''}")
    return {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}


def _proxy_for(scheme: str, host: str) -> str | None:
    name = urlsplit(f"//{host}").hostname or ""
    try:
        loopback = ipaddress.ip_address(name).is_loopback
    except ValueError:
        loopback = name.rpartition(".")[2] == "localhost"
    proxy = None if loopback else urllib.request.getproxies().get(scheme)
    if not proxy or urllib.request.proxy_bypass(host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
