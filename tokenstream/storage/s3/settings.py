"""R2's settings: options come first, then the R2 variables, then AWS's variables and profiles."""

import inspect
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from botocore.auth import S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.configloader import load_config
from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError, ProfileNotFound

from tokenstream.errors import StorageError

NO_KEYS = (
    "Set R2_ACCESS_KEY_ID and R2_SECRET_ACCESS_KEY (or AWS_ACCESS_KEY_ID and "
    "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE), or pass key and secret in storage_options."
)
_NO_ENDPOINT = (
    "Set R2_ACCOUNT_ID or R2_ENDPOINT_URL, or pass account_id or endpoint_url in storage_options."
)
_REGION = "auto"
_PLAIN_OPTIONS = {"account_id", "jurisdiction", "endpoint_url", "key", "secret", "token"}
_SESSION_OPTIONS = {"profile", "use_listings_cache", "listings_expiry_time", "max_paths"}


class PlainSettings(NamedTuple):
    """An address and keys for R2, which are enough to sign a read without starting s3fs."""

    endpoint: str
    credentials: Any

    def as_options(self) -> dict[str, Any]:
        """For s3fs, which starts later, when the environment may name another account."""
        keys = self.credentials
        return {"endpoint_url": self.endpoint, "key": keys.access_key, "secret": keys.secret_key}

    def sign(self, bucket: str, key: str, seconds: int) -> str:
        request = AWSRequest("GET", f"{self.endpoint}/{bucket}/{quote(key, safe='/~')}")
        S3SigV4QueryAuth(self.credentials, "s3", _REGION, seconds).add_auth(request)
        return str(request.url)


def plain_settings(options: Mapping[str, Any]) -> PlainSettings | None:
    """None unless the settings are just an address and keys, which need no AWS look-up."""
    if not options.keys() <= _PLAIN_OPTIONS:
        return None
    endpoint = _own_endpoint(options)
    key, secret = _own_keys(options)
    if not (endpoint and key):
        return None
    return PlainSettings(_tidy(endpoint), Credentials(key, secret, options.get("token")))


def profile_ca_bundle() -> str | None:
    """The current profile's `ca_bundle`, found without the cost of starting a botocore session."""
    name = _variable("AWS_DEFAULT_PROFILE") or _variable("AWS_PROFILE") or "default"
    try:
        profiles = load_config(_variable("AWS_CONFIG_FILE") or "~/.aws/config")["profiles"]
    except BotoCoreError:
        return None
    return str(profiles.get(name, {}).get("ca_bundle", "")) or None


def s3_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments for s3fs, with the defaults that suit every S3 server."""
    from s3fs import S3FileSystem

    known = {*inspect.signature(S3FileSystem.__init__).parameters, *_SESSION_OPTIONS}
    if unknown := sorted(options.keys() - known - {"skip_instance_cache"}):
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
    """Arguments for s3fs that reach R2."""
    from aiobotocore.session import AioSession

    names = options.keys() - {"account_id", "jurisdiction"}
    arguments = s3_arguments({name: options[name] for name in names})
    client = {"region_name": _REGION, **options.get("client_kwargs", {})}
    profile = arguments.pop("profile", None)
    session = arguments.get("session") or AioSession(profile=profile)
    try:
        endpoint = (
            client.pop("endpoint_url", None)
            or _own_endpoint(options)
            or _variable("AWS_ENDPOINT_URL_S3")
            or _variable("AWS_ENDPOINT_URL")
            or session.get_scoped_config().get("endpoint_url")
        )
        # Only Amazon's machines answer at these addresses, and never with keys for R2.
        for source in ("iam-role", "container-role"):
            session.get_component("credential_provider").remove(source)
    except ProfileNotFound as error:
        raise StorageError(f"Cannot use r2://: {error}. Check AWS_PROFILE.") from None
    has_other_login = profile or options.get("username") or "aws_access_key_id" in client
    if not (has_other_login or options.get("anon")):
        arguments["key"], arguments["secret"] = _own_keys(options)
    if not endpoint:
        has_keys = arguments.get("key") or _variable("AWS_ACCESS_KEY_ID") or profile
        raise StorageError(
            f"Cannot use r2://: no account is set. {_NO_ENDPOINT}"
            + ("" if has_keys else f" Keys are needed too. {NO_KEYS}")
        )
    return {
        **arguments,
        "client_kwargs": client,
        "session": session,
        "endpoint_url": _tidy(endpoint),
    }


def _own_keys(options: Mapping[str, Any]) -> tuple[str | None, str | None]:
    key_name, secret_name = "key", "secret"
    key, secret = options.get(key_name), options.get(secret_name)
    if not (key or secret):
        key_name, secret_name = "R2_ACCESS_KEY_ID", "R2_SECRET_ACCESS_KEY"
        key, secret = _variable(key_name), _variable(secret_name)
    if bool(key) != bool(secret):
        missing = secret_name if key else key_name
        raise StorageError(f"Cannot use r2://: {missing} is missing. {NO_KEYS}")
    return key, secret


def _own_endpoint(options: Mapping[str, Any]) -> str | None:
    jurisdiction = options.get("jurisdiction") or _variable("R2_JURISDICTION")
    return (
        options.get("endpoint_url")
        or _account_endpoint(options.get("account_id"), jurisdiction)
        or _variable("R2_ENDPOINT_URL")
        or _account_endpoint(_variable("R2_ACCOUNT_ID"), jurisdiction)
    )


def _account_endpoint(account: str | None, jurisdiction: str | None) -> str | None:
    if not account:
        return None
    subdomains = [str(account)]
    if jurisdiction not in (None, "default"):
        subdomains.append(str(jurisdiction))
    if not all(re.fullmatch(r"[0-9A-Za-z-]+", part) for part in subdomains):
        raise ValueError(
            "R2_ACCOUNT_ID and R2_JURISDICTION take letters and digits only. "
            "A whole address belongs in R2_ENDPOINT_URL."
        )
    return f"https://{'.'.join(subdomains).lower()}.r2.cloudflarestorage.com"


def _tidy(endpoint: str) -> str:
    # Cloudflare's dashboard shows the address with the bucket at its end.
    endpoint = re.sub(r"(\.r2\.cloudflarestorage\.com)/.*", r"\1", endpoint).rstrip("/")
    return endpoint if "://" in endpoint else f"https://{endpoint}"


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None
