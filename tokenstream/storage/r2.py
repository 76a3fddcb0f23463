"""Turns R2's settings into arguments for s3fs."""

import inspect
import os
import re
from collections.abc import Mapping
from typing import Any

import s3fs
from aiobotocore.session import AioSession
from botocore.exceptions import ProfileNotFound

from tokenstream.errors import StorageError

NO_KEYS = (
    "Set R2_ACCESS_KEY_ID and R2_SECRET_ACCESS_KEY (or AWS_ACCESS_KEY_ID and "
    "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE), or pass key and secret in storage_options."
)
_NO_ENDPOINT = (
    "Set R2_ACCOUNT_ID or R2_ENDPOINT_URL, or pass account_id or endpoint_url in storage_options."
)
_S3FS_OPTIONS = {
    *inspect.signature(s3fs.S3FileSystem.__init__).parameters,
    *("profile", "skip_instance_cache", "use_listings_cache", "listings_expiry_time", "max_paths"),
}


def s3_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """`options` with the defaults that suit every S3 server."""
    if unknown := sorted(options.keys() - _S3FS_OPTIONS):
        raise TypeError(
            f"Unknown storage_options for a bucket: {', '.join(unknown)}. The usual ones are "
            "endpoint_url, key, secret, token, profile, anon, client_kwargs and config_kwargs."
        )
    config = {
        # R2 and others have refused the checksums that botocore adds unasked.
        "request_checksum_calculation": "when_required",
        "response_checksum_validation": "when_required",
        **options.get("config_kwargs", {}),
    }
    return {"fixed_upload_size": True, **options, "config_kwargs": config}


def r2_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options come first, then the R2 variables, then AWS's variables and profiles."""
    rest = dict(options)
    account, jurisdiction = rest.pop("account_id", None), rest.pop("jurisdiction", None)
    arguments = s3_arguments(rest)
    client = arguments["client_kwargs"] = dict(arguments.get("client_kwargs", {}))
    profile = arguments.pop("profile", None)
    session = arguments["session"] = arguments.get("session") or AioSession(profile=profile)
    try:
        named = client.pop("endpoint_url", None) or arguments.get("endpoint_url")
        endpoint = _endpoint(named, account, jurisdiction or _variable("R2_JURISDICTION"), session)
        # Only Amazon's machines answer at these addresses, and never with keys for R2.
        for source in ("iam-role", "container-role"):
            session.get_component("credential_provider").remove(source)
    except ProfileNotFound as error:
        raise StorageError(f"Cannot use r2://: {error}. Check AWS_PROFILE.") from None

    given = ("key", "secret", "username", "anon")
    if not (profile or "aws_access_key_id" in client or any(map(arguments.get, given))):
        arguments["key"] = _variable("R2_ACCESS_KEY_ID")
        arguments["secret"] = _variable("R2_SECRET_ACCESS_KEY")
    if bool(arguments.get("key")) != bool(arguments.get("secret")):
        missing = "R2_SECRET_ACCESS_KEY" if arguments.get("key") else "R2_ACCESS_KEY_ID"
        raise StorageError(f"Cannot use r2://: {missing} is missing. {NO_KEYS}")
    if not endpoint:
        has_keys = arguments.get("key") or _variable("AWS_ACCESS_KEY_ID") or profile
        raise StorageError(
            f"Cannot use r2://: no account is set. {_NO_ENDPOINT}"
            + ("" if has_keys else f" Keys are needed too. {NO_KEYS}")
        )
    arguments["endpoint_url"] = endpoint
    client.setdefault("region_name", "auto")
    return arguments


def _endpoint(
    named: str | None, account: str | None, jurisdiction: str | None, session: Any
) -> str | None:
    endpoint: str | None = (
        named
        or _account_endpoint(account, jurisdiction)
        or _variable("R2_ENDPOINT_URL")
        or _account_endpoint(_variable("R2_ACCOUNT_ID"), jurisdiction)
        or _variable("AWS_ENDPOINT_URL_S3")
        or _variable("AWS_ENDPOINT_URL")
        or session.get_scoped_config().get("endpoint_url")
    )
    if not endpoint:
        return None
    # Cloudflare's dashboard shows the address with the bucket at its end.
    endpoint = re.sub(r"(\.r2\.cloudflarestorage\.com)/.*", r"\1", endpoint)
    return endpoint if "://" in endpoint else f"https://{endpoint}"


def _account_endpoint(account: str | None, jurisdiction: str | None) -> str | None:
    if not account:
        return None
    labels = [str(account), *([] if jurisdiction in (None, "default") else [str(jurisdiction)])]
    if not all(re.fullmatch(r"[0-9A-Za-z-]+", label) for label in labels):
        raise ValueError(
            "R2_ACCOUNT_ID and R2_JURISDICTION take letters and digits only. "
            "A whole address belongs in R2_ENDPOINT_URL."
        )
    return f"https://{'.'.join(labels).lower()}.r2.cloudflarestorage.com"


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None
