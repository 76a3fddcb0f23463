"""Chooses the backend for a URL, and keeps each process's connections its own."""

import os
from collections.abc import Mapping
from typing import Any

from tokenstream.storage import urls
from tokenstream.storage.backend import Backend
from tokenstream.storage.locks import setup_lock

_KINDS = {"r2": "r2", "s3": "s3", "s3a": "s3", "http": "https", "https": "https", "ipfs": "ipfs"}
_GATEWAY = ("gateway", "gateway_addr")
_NOT_FOR_S3 = {"headers", *_GATEWAY}
# The variables that a backend reads when it is made begin with one of these.
_SETTINGS = (
    "R2_",
    "AWS_",
    "IPFS",
    "SSL_CERT",
    "REQUESTS_CA_BUNDLE",
    "TOKENSTREAM_TIMEOUT",
    "HOME",
    "XDG_CONFIG_HOME",
)

_backends: dict[str, Backend] = {}
_inherited: list[Backend] = []


def kind_of(url: str) -> str:
    return _KINDS.get(urls.protocol(url), "fsspec")


def backend_for(url: str, options: Mapping[str, Any], *, bare: bool = False) -> Backend:
    """Equal settings share a backend: making one can take a second.

    A `bare` one gets no option that could hold a login.
    """
    kind, chosen = kind_of(url), _options_for(url, options)
    if bare:
        chosen = {name: chosen[name] for name in _GATEWAY if name in chosen}
    settings = [item for item in os.environ.items() if item[0].startswith(_SETTINGS)]
    identity = repr((kind, chosen, sorted(settings)))
    with setup_lock():
        if identity not in _backends:
            _backends[identity] = _make(kind, chosen)
        return _backends[identity]


def _options_for(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Options apply to every URL, except those under a protocol's name: {"r2": {...}}."""
    protocol = urls.protocol(url)
    if kind_of(url) == "fsspec" and "::" in url:
        return dict(options)
    nested = {name for name in (*_KINDS, protocol) if isinstance(options.get(name), Mapping)}
    common = {name: value for name, value in options.items() if name not in nested}
    for name in (protocol, kind_of(url)):
        if name in nested:
            return {**common, **options[name]}
    return common


def _make(kind: str, options: dict[str, Any]) -> Backend:
    # Imported here, so that local data loads no network library.
    if kind in ("r2", "s3"):
        from tokenstream.storage.s3.backend import S3Backend

        return S3Backend(kind, {name: options[name] for name in options.keys() - _NOT_FOR_S3})
    if kind == "https":
        from tokenstream.storage.http.backend import HTTPBackend

        return HTTPBackend(options)
    if kind == "ipfs":
        from tokenstream.storage.ipfs.backend import IPFSBackend

        return IPFSBackend(options)
    from tokenstream.storage.fsspec_backend import FsspecBackend

    return FsspecBackend(options)


def _after_fork() -> None:
    # Kept and never used: collecting them would close connections that the parent still needs.
    _inherited.extend(_backends.values())
    _backends.clear()


os.register_at_fork(after_in_child=_after_fork)
