"""How far a manifest is believed when its `base` says that the shards are somewhere else.

Whoever wrote a remote manifest must not choose which of our files are read, or where our
credentials are sent.
"""

import os
from collections.abc import Sequence

from tokenstream.errors import DataError
from tokenstream.storage import Storage, urls

TRUST_VARIABLE = "TOKENSTREAM_TRUSTED_BASES"

# Whatever the bucket, their requests go to the endpoint that the user has set up.
_BUCKETS = ("s3", "s3a", "r2", "gs", "gcs", "hf")
_PUBLIC = ("http", "https", "ipfs")


def follow(base: str, folder: str, storage: Storage, locations: Sequence[str]) -> None:
    """Make `storage` safe for reading `base`, which the manifest in `folder` names; or raise.

    `locations` are all that the user named, whose hosts keep their credentials.
    """
    if needs_trust(base, folder):
        raise DataError(
            f"The manifest in {urls.redact(folder)} says that its shards are in "
            f"{urls.redact(base)}, where a remote manifest may not lead. If that is right, set "
            f"{TRUST_VARIABLE} to that folder, or read a local copy of the manifest's folder."
        )
    if urls.protocol(base) in _PUBLIC and not _is_named_by_user(base, folder):
        named = [_origin(urls.redact(location)) for location in locations]
        if _origin(base) not in named:
            storage.withhold_options(base)


def needs_trust(base: str, folder: str) -> bool:
    """Whether a manifest in `folder` is refused unless the user vouches for `base`."""
    if _is_named_by_user(base, folder):
        return False
    is_plain = not _chain(base) and base == urls.redact(base)
    return not (is_plain and urls.protocol(base) in (*_BUCKETS, *_PUBLIC))


def _is_named_by_user(base: str, folder: str) -> bool:
    trusted = [urls.normalize(url) for url in os.environ.get(TRUST_VARIABLE, "").split(",") if url]
    if base in (folder, *trusted) or urls.is_local(folder) or urls.protocol(folder) == "memory":
        return True
    return _origin(base) == _origin(urls.redact(folder))


def _origin(url: str) -> tuple[list[str], str]:
    return url.split("/")[:3], _chain(url)


def _chain(url: str) -> str:
    """What an fsspec URL such as "zip://a::file:///b.zip" is read from."""
    return "" if urls.protocol(url) in ("http", "https") else url.partition("::")[2]
