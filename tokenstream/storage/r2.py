"""Turns R2's settings into arguments for s3fs."""

import os
import re
from collections.abc import Mapping
from typing import Any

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


def s3_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """`options` with the defaults that suit every S3 server."""
    config = {
        # R2 and others have refused the checksums that botocore adds unasked.
        "request_checksum_calculation": "when_required",
        "response_checksum_validation": "when_required",
        **options.get("config_kwargs", {}),
    }
    return {"fixed_upload_size": True, **options, "config_kwargs": config}


def r2_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options come first, then the R2 variables, then AWS's variables and profiles."""
    arguments = s3_arguments(options)
    client = arguments["client_kwargs"] = dict(arguments.get("client_kwargs", {}))
    profile = arguments.pop("profile", None)
    session = arguments["session"] = arguments.get("session") or AioSession(profile=profile)
    try:
        endpoint = _endpoint(arguments, client, session)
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


def _endpoint(arguments: dict[str, Any], client: dict[str, Any], session: Any) -> str | None:
    account = arguments.pop("account_id", None)
    jurisdiction = arguments.pop("jurisdiction", None) or _variable("R2_JURISDICTION")
    endpoint: str | None = (
        client.pop("endpoint_url", None)
        or arguments.get("endpoint_url")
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
    labels = [account, *([] if jurisdiction in (None, "default") else [str(jurisdiction)])]
    if not all(re.fullmatch(r"[0-9A-Za-z-]+", label) for label in labels):
        raise ValueError(
            "R2_ACCOUNT_ID and R2_JURISDICTION take letters and digits only. "
            "A whole address belongs in R2_ENDPOINT_URL."
        )
    return f"https://{'.'.join(labels).lower()}.r2.cloudflarestorage.com"


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None
