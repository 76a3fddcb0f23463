"""Keeps keys, tokens and signed URLs out of messages."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

_SECRET_NAME = re.compile(r"key|secret|token|passw|auth|credential|cookie|headers|sas", re.I)
_VARIABLES = (
    "R2_ACCESS_KEY_ID",
    "R2_SECRET_ACCESS_KEY",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "LIGHTHOUSE_API_KEY",
)
_SHORTEST_SECRET = 12  # Shorter values, such as "test", would also match the names of files.


def scrub(text: str, options: Mapping[str, Any] | None = None) -> str:
    """`text`, which came from a library or a server, without anything that may be secret."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    text = re.sub(r"\?[\w.%-]+=[^\s'\"]*", "", text)
    known = [*_secrets(options or {}, False), *(os.environ.get(name, "") for name in _VARIABLES)]
    for secret in known:
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def cut_chain(error: BaseException) -> None:
    """Forget the library errors behind `error`: they hold whole requests, signatures included."""
    error.__cause__ = error.__context__ = None


def _secrets(value: Any, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, secret or bool(_SECRET_NAME.search(str(name))))
    elif secret and isinstance(value, str):
        yield from (value, *value.split()[1:])  # The token in "Bearer TOKEN" may be quoted alone.
