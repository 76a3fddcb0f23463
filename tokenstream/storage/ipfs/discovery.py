"""Finds the user's gateways and node. No public service is ever assumed."""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenstream.errors import StorageError
from tokenstream.storage import urls

_MULTIADDR = re.compile(r"/(ip4|ip6|dns[46]?)/([^/]+)/tcp/(\d+)(/https|/tls/http|/http)?/?")


def find_gateways(options: Mapping[str, Any]) -> list[str]:
    """From the options, the environment or a `gateway` file, as IPIP-280 lays down."""
    named = (
        options.get("gateway")
        or options.get("gateway_addr")
        or os.environ.get("IPFS_GATEWAY", "").strip()
        or os.environ.get("IPFSSPEC_GATEWAYS", "").strip()
        or _gateway_file()
    )
    addresses = named.replace(",", " ").split() if isinstance(named, str) else list(named)
    if not addresses:
        raise StorageError(
            "Cannot use ipfs://: no gateway is set. Start a local node with `ipfs daemon`, set "
            "IPFS_GATEWAY to one or more gateway addresses, or pass gateway in storage_options."
        )
    return [web_address(address).removesuffix("/ipfs") for address in addresses]


def find_node() -> str:
    """The address of the local node's API, which it writes down while it runs."""
    file = _repository() / "api"
    if address := _text(file):
        return web_address(address)
    raise StorageError(
        f"No IPFS node is running here ({file} does not exist). Start one with `ipfs daemon`, "
        "or give another's address with --api."
    )


def web_address(address: str) -> str:
    """An http(s) URL, from one of those, from host:port or from a multiaddr."""
    if match := _MULTIADDR.fullmatch(address):
        family, host, port, transport = match.groups()
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        if family == "ip6":
            host = f"[{host}]"
        scheme = "https" if transport in ("/https", "/tls/http") else "http"
        return f"{scheme}://{host}:{port}"
    if "://" not in address and not address.startswith("/"):
        plain = re.search(r":\d+/?$", address) and not address.endswith(":443")
        address = f"{'http' if plain else 'https'}://{address}"
    if urls.protocol(address) not in ("http", "https") or "?" in address:
        raise ValueError(
            f"{urls.redact(address)} is not a usable address for IPFS. It should look like "
            "http://127.0.0.1:8080, with no query. A token belongs in the option headers."
        )
    return address.rstrip("/")


def _gateway_file() -> str:
    for folder in _config_folders():
        if text := _text(folder / "gateway"):
            return text
    return ""


def _repository() -> Path:
    return Path(os.path.expanduser(os.environ.get("IPFS_PATH") or "~/.ipfs"))


def _config_folders() -> list[Path]:
    config = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    folders = [str(_repository()), "~/.ipfs", f"{config}/ipfs", "/etc/ipfs"]
    if sys.platform == "darwin":
        folders += ["~/Library/Application Support/ipfs", "/Library/Application Support/ipfs"]
    return [Path(os.path.expanduser(folder)) for folder in folders]


def _text(file: Path) -> str:
    with suppress(OSError, ValueError):
        lines = file.read_text(encoding="utf-8-sig").splitlines()
        return " ".join(line for line in lines if not line.lstrip().startswith("#")).strip()
    return ""
