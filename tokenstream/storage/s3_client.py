"""Single requests to an S3 server through s3fs, with their failures sorted."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import aiohttp
import s3fs
from botocore import exceptions
from botocore.parsers import ResponseParserError
from fsspec.asyn import sync

from tokenstream.errors import NotFoundError, StorageError
from tokenstream.storage import r2
from tokenstream.storage.retry import (
    DeniedError,
    Effort,
    Fault,
    Unreachable,
    is_transient,
    timeout_seconds,
)
from tokenstream.storage.secrecy import scrub

_TRANSIENT_CODES = {
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
    "XAmzContentSHA256Mismatch",
}
_BROKEN = (
    exceptions.HTTPClientError,
    exceptions.ConnectionError,
    exceptions.IncompleteReadError,
    ResponseParserError,
    aiohttp.ClientError,
    asyncio.TimeoutError,
    OSError,
)
_NO_S3_KEYS = (
    "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or pass key and secret in "
    "storage_options. For a public bucket, pass anon=True there."
)
_SIGNATURE_VALID_SECONDS = 900
_SIGNATURE_REUSED_SECONDS = 60  # botocore renews temporary keys well over a minute early.


class RefusedError(StorageError):
    """A refusal that the caller may know how to get past."""

    status = 0
    code = ""


class S3Client:
    def __init__(self, protocol: str, options: Mapping[str, Any]) -> None:
        self._keys_remedy = r2.NO_KEYS if protocol == "r2" else _NO_S3_KEYS
        arguments = r2.r2_arguments(options) if protocol == "r2" else r2.s3_arguments(options)
        arguments["config_kwargs"] = {
            "connect_timeout": timeout_seconds(),
            "read_timeout": timeout_seconds(),
            "max_pool_connections": 64,
            "signature_version": "s3v4",
            "retries": {"total_max_attempts": 1},  # Ours know Retry-After, and have a budget.
            **arguments["config_kwargs"],
        }
        self._fs = s3fs.S3FileSystem(**{**arguments, "skip_instance_cache": True})
        try:
            self.endpoint: str = self._fs.connect().meta.endpoint_url
        except exceptions.BotoCoreError as error:
            raise StorageError(f"Cannot use {protocol}://: {error}. {self._keys_remedy}") from None
        self._signed: dict[tuple[str, str], tuple[float, str]] = {}
        # Regions, private certificates, proxies and encryption keys need botocore's own requests.
        self.signs_urls = not (
            "amazonaws.com" in self.endpoint
            or self._fs.s3_additional_kwargs
            or self._fs.requester_pays
            or "verify" in self._fs.client_kwargs
            or self._fs.session.get_config_variable("ca_bundle")
            or {"proxies", "client_cert"} & set(self._fs.config_kwargs)
        )

    def call(self, method: str, effort: Effort, **parameters: Any) -> Any:
        async def request() -> Any:
            client = await self._fs.get_s3(parameters["Bucket"])
            operation = client.meta.method_to_api_mapping[method]
            accepted = client.meta.service_model.operation_model(operation).input_shape.members
            extra = {**self._fs.req_kw, **self._fs.s3_additional_kwargs}
            extra = {name: value for name, value in extra.items() if name in accepted}
            return await getattr(client, method)(**{**extra, **parameters})

        effort.counters.add("requests")
        return self.wait(request, effort)

    def signed_url(self, bucket: str, key: str, effort: Effort) -> str:
        async def sign() -> Any:
            client = await self._fs.get_s3(bucket)
            return await client.generate_presigned_url(
                "get_object", {"Bucket": bucket, "Key": key}, _SIGNATURE_VALID_SECONDS
            )

        made, url = self._signed.get((bucket, key), (0.0, ""))
        if not 0 <= time.time() - made < _SIGNATURE_REUSED_SECONDS:
            if len(self._signed) > 4096:
                self._signed.clear()
            made, url = self._signed[bucket, key] = time.time(), self.wait(sign, effort)
        return url

    def soon(self, function: Callable[[], object]) -> None:
        self._fs.loop.call_soon_threadsafe(function)

    def wait(self, work: Callable[[], Awaitable[Any]], effort: Effort) -> Any:
        """Run `work` on s3fs's event loop."""
        try:
            return sync(self._fs.loop, work)
        except exceptions.ClientError as error:
            meta, detail = error.response["ResponseMetadata"], error.response.get("Error", {})
            raise self.failure(
                effort,
                meta.get("HTTPStatusCode", 0),
                detail.get("Code") or "",
                detail.get("Message") or "",
                meta.get("HTTPHeaders", {}).get("retry-after"),
            ) from None
        except exceptions.NoCredentialsError:
            raise StorageError(
                f"Cannot {effort.action}: no keys are set. {self._keys_remedy}"
            ) from None
        except exceptions.SSLError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise StorageError(f"Cannot {effort.action}: {scrub(str(error))}") from None
            raise Unreachable(f"no secure connection to {scrub(self.endpoint)}") from None
        except (exceptions.EndpointConnectionError, exceptions.ConnectTimeoutError):
            raise Unreachable(f"no connection to {scrub(self.endpoint)}") from None
        except _BROKEN:
            raise Fault(f"the connection to {scrub(self.endpoint)} broke or stalled") from None
        except exceptions.BotoCoreError as error:
            raise StorageError(f"Cannot {effort.action}: {scrub(str(error))}") from None

    def failure(
        self, effort: Effort, status: int, code: str, text: str, retry_after: str | None = None
    ) -> Exception:
        code = "" if code.isdecimal() else code
        answer = scrub(f"{self.endpoint} answered {status} {code}".rstrip())
        if is_transient(status) or code in _TRANSIENT_CODES:
            return Fault(answer, retry_after)
        message = f"Cannot {effort.action}: {answer}" + (f" ({scrub(text[:200])})" if text else "")
        if code == "NoSuchBucket":
            return StorageError(f"{message}. Check the bucket's name, account and jurisdiction.")
        if status == 404 and code != "NoSuchUpload":
            return NotFoundError(f"Cannot {effort.action}: it does not exist.")
        if status in (401, 403):
            kind = DeniedError if status == 403 and code in ("", "AccessDenied") else StorageError
            return kind(f"{message}. Check the keys, and that they allow this on the bucket.")
        refused = RefusedError(f"{message}.")
        refused.status, refused.code = status, code
        return refused
