"""Single requests to an S3 server through s3fs, with no retries of its own."""

import asyncio
import json
import ssl
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import aiohttp
import s3fs
from aiobotocore.session import AioSession
from botocore import exceptions
from botocore.parsers import ResponseParserError
from fsspec.asyn import get_loop, sync

from tokenstream.errors import StorageError
from tokenstream.storage import urls
from tokenstream.storage.http.client import host_of, untrusted
from tokenstream.storage.locks import setup_lock
from tokenstream.storage.retry import Fault, NoKeys, Retrier, Unreachable, timeout_seconds
from tokenstream.storage.s3.errors import failure
from tokenstream.storage.s3.settings import NO_KEYS, r2_arguments, s3_arguments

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
_KEY_SOURCE_ERRORS = (
    exceptions.CredentialRetrievalError,
    exceptions.TokenRetrievalError,
    json.JSONDecodeError,  # From a credential_process.
)
_KEY_OPERATIONS = ("AssumeRole", "AssumeRoleWithWebIdentity", "GetRoleCredentials")
_DIRECTORY_BUCKET = "--x-s3"  # The end of a name on S3 Express.


class S3Client:
    """Connects on first use, and again after a try that found no keys."""

    def __init__(self, protocol: str, options: Mapping[str, Any]) -> None:
        self._protocol, self._options = protocol, options
        self._keys_remedy = NO_KEYS if protocol == "r2" else _NO_S3_KEYS
        self._connections: dict[bool, Any] = {}  # By whether it is for directory buckets.
        self._host = "the server"
        self._system_authorities: str | None = None
        self.refuses_md5: set[str] = set()  # Names of buckets.
        session = self._arguments().get("session") or AioSession(profile=options.get("profile"))
        try:
            self.ca_file: str | None = session.get_config_variable("ca_bundle")
        except exceptions.BotoCoreError as error:
            raise StorageError(f"Cannot use {protocol}://: {error}. {self._keys_remedy}") from None

    def signs_urls(self, bucket: str, retrier: Retrier) -> bool:
        """Amazon's regions, TLS options, proxies and encryption keys need botocore's requests."""
        fs = self._connect(bucket, retrier)
        return not (
            "amazonaws.com" in self._host
            or bucket.endswith(_DIRECTORY_BUCKET)
            or fs.s3_additional_kwargs
            or fs.req_kw  # requester_pays, which older s3fs does not keep
            or "verify" in self._options.get("client_kwargs", {})
            or {"proxies", "client_cert"} & set(fs.config_kwargs)
        )

    def call(self, method: str, retrier: Retrier, **parameters: Any) -> Any:
        fs = self._connect(parameters["Bucket"], retrier)

        async def request() -> Any:
            client = await fs.get_s3(parameters["Bucket"])
            operation = client.meta.method_to_api_mapping[method]
            accepted = client.meta.service_model.operation_model(operation).input_shape.members
            extra = {**fs.req_kw, **fs.s3_additional_kwargs}
            extra = {name: value for name, value in extra.items() if name in accepted}
            return await getattr(client, method)(**{**extra, **parameters})

        retrier.counters.add("requests")
        try:
            return self.wait(request, retrier)
        except _UntrustedError as error:
            if self.ca_file or "verify" in fs.client_kwargs or not self._trust_the_system():
                raise untrusted(retrier, self._host, error) from None
        return self.call(method, retrier, **parameters)

    def sign(self, bucket: str, key: str, seconds: int, retrier: Retrier) -> str:
        fs = self._connect(bucket, retrier)

        async def presign() -> Any:
            client = await fs.get_s3(bucket)
            target = {"Bucket": bucket, "Key": key}
            return await client.generate_presigned_url("get_object", target, seconds)

        return str(self.wait(presign, retrier))

    def soon(self, function: Callable[[], object]) -> None:
        get_loop().call_soon_threadsafe(function)

    def wait(self, work: Callable[[], Awaitable[Any]], retrier: Retrier) -> Any:
        """Run `work` on s3fs's event loop."""
        try:
            return sync(get_loop(), work)
        except exceptions.NoCredentialsError:
            self._connections = {}  # botocore looks for keys only when it connects.
            raise NoKeys("no keys are set", self._keys_remedy) from None
        except Exception as error:
            if _is_from_key_source(error):
                reason = f"getting keys failed ({urls.scrub(str(error)).strip()[:300]})"
                raise NoKeys(reason, "Check the AWS profile or role that gives them.") from None
            raise self._translated(error, retrier) from None

    def _translated(self, error: Exception, retrier: Retrier) -> Exception:
        if isinstance(error, exceptions.ClientError):
            meta, detail = error.response["ResponseMetadata"], error.response.get("Error", {})
            return failure(
                retrier,
                self._host,
                meta.get("HTTPStatusCode", 0),
                detail.get("Code") or "",
                detail.get("Message") or "",
                meta.get("HTTPHeaders", {}).get("retry-after"),
            )
        if isinstance(error, exceptions.SSLError):
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                return _UntrustedError(urls.scrub(str(error)))
            return Unreachable(f"no secure connection to {self._host}")
        if isinstance(error, exceptions.EndpointConnectionError | exceptions.ConnectTimeoutError):
            return Unreachable(f"no connection to {self._host}")
        if isinstance(error, _BROKEN):
            return Fault(f"the connection to {self._host} broke or stalled")
        if isinstance(error, exceptions.BotoCoreError):
            return StorageError(f"Cannot {retrier.action}: {urls.scrub(str(error))}")
        return error

    def _trust_the_system(self) -> bool:
        """botocore takes one file of authorities, its own. Reads of signed URLs trust more."""
        if not self._system_authorities:
            self._system_authorities = ssl.get_default_verify_paths().cafile  # Or SSL_CERT_FILE.
            self._connections = {}
        return self._system_authorities is not None

    def _arguments(self) -> dict[str, Any]:
        return (r2_arguments if self._protocol == "r2" else s3_arguments)(self._options)

    def _connect(self, bucket: str, retrier: Retrier) -> Any:
        is_directory = bucket.endswith(_DIRECTORY_BUCKET)
        if fs := self._connections.get(is_directory):
            return fs
        with setup_lock():
            connections = self._connections
            if is_directory not in connections:
                fs = self._new_file_system(is_directory)
                self._host = host_of(self.wait(fs.set_session, retrier).meta.endpoint_url)
                connections[is_directory] = fs
            return connections[is_directory]

    def _new_file_system(self, is_directory: bool) -> Any:
        arguments = self._arguments()
        arguments["config_kwargs"] = {
            "connect_timeout": timeout_seconds(),
            "read_timeout": timeout_seconds(),
            "max_pool_connections": 128,
            # Signed URLs would get version 2 unasked. S3 Express has a version of its own.
            "signature_version": None if is_directory else "s3v4",
            "retries": {"total_max_attempts": 1},  # Ours know Retry-After, and have a budget.
            **arguments["config_kwargs"],
        }
        if self._system_authorities:
            given = arguments.get("client_kwargs", {})
            arguments["client_kwargs"] = {**given, "verify": self._system_authorities}
        return s3fs.S3FileSystem(**{**arguments, "skip_instance_cache": True})


class _UntrustedError(StorageError):
    """A certificate that the authorities in use do not vouch for."""


def _is_from_key_source(error: Exception) -> bool:
    return (
        isinstance(error, _KEY_SOURCE_ERRORS)
        or getattr(error, "operation_name", None) in _KEY_OPERATIONS
        or (isinstance(error, RuntimeError) and "still expired" in str(error))
    )
