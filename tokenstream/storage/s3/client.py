"""Single requests to an S3 server through s3fs, with no retries of its own."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import aiohttp
import s3fs
from botocore import exceptions
from botocore.parsers import ResponseParserError
from fsspec.asyn import sync

from tokenstream.errors import StorageError
from tokenstream.storage import urls
from tokenstream.storage.http.client import host_of
from tokenstream.storage.retry import Fault, Retrier, Unreachable, timeout_seconds
from tokenstream.storage.s3.errors import failure
from tokenstream.storage.s3.settings import NO_KEYS, ca_bundle, r2_arguments, s3_arguments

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


class S3Client:
    def __init__(self, protocol: str, options: Mapping[str, Any]) -> None:
        self._keys_remedy = NO_KEYS if protocol == "r2" else _NO_S3_KEYS
        arguments = r2_arguments(options) if protocol == "r2" else s3_arguments(options)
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
            self._host = host_of(self._fs.connect().meta.endpoint_url)
        except exceptions.BotoCoreError as error:
            raise StorageError(f"Cannot use {protocol}://: {error}. {self._keys_remedy}") from None
        self.ca_file = ca_bundle(self._fs.session.get_config_variable("ca_bundle"))
        # Amazon's regions, TLS options, proxies and encryption keys need botocore's own requests.
        self.signs_urls = not (
            "amazonaws.com" in self._host
            or self._fs.s3_additional_kwargs
            or self._fs.requester_pays
            or "verify" in self._fs.client_kwargs
            or {"proxies", "client_cert"} & set(self._fs.config_kwargs)
        )

    def call(self, method: str, retrier: Retrier, **parameters: Any) -> Any:
        async def request() -> Any:
            client = await self._fs.get_s3(parameters["Bucket"])
            operation = client.meta.method_to_api_mapping[method]
            accepted = client.meta.service_model.operation_model(operation).input_shape.members
            extra = {**self._fs.req_kw, **self._fs.s3_additional_kwargs}
            extra = {name: value for name, value in extra.items() if name in accepted}
            return await getattr(client, method)(**{**extra, **parameters})

        retrier.counters.add("requests")
        return self.wait(request, retrier)

    def sign(self, bucket: str, key: str, seconds: int, retrier: Retrier) -> str:
        async def presign() -> Any:
            client = await self._fs.get_s3(bucket)
            target = {"Bucket": bucket, "Key": key}
            return await client.generate_presigned_url("get_object", target, seconds)

        return str(self.wait(presign, retrier))

    def soon(self, function: Callable[[], object]) -> None:
        self._fs.loop.call_soon_threadsafe(function)

    def wait(self, work: Callable[[], Awaitable[Any]], retrier: Retrier) -> Any:
        """Run `work` on s3fs's event loop."""
        try:
            return sync(self._fs.loop, work)
        except exceptions.ClientError as error:
            meta, detail = error.response["ResponseMetadata"], error.response.get("Error", {})
            raise failure(
                retrier,
                self._host,
                meta.get("HTTPStatusCode", 0),
                detail.get("Code") or "",
                detail.get("Message") or "",
                meta.get("HTTPHeaders", {}).get("retry-after"),
            ) from None
        except exceptions.NoCredentialsError:
            raise StorageError(
                f"Cannot {retrier.action}: no keys are set. {self._keys_remedy}"
            ) from None
        except exceptions.SSLError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise StorageError(f"Cannot {retrier.action}: {urls.scrub(str(error))}") from None
            raise Unreachable(f"no secure connection to {self._host}") from None
        except (exceptions.EndpointConnectionError, exceptions.ConnectTimeoutError):
            raise Unreachable(f"no connection to {self._host}") from None
        except _BROKEN:
            raise Fault(f"the connection to {self._host} broke or stalled") from None
        except exceptions.BotoCoreError as error:
            raise StorageError(f"Cannot {retrier.action}: {urls.scrub(str(error))}") from None
