"""Objects on R2, S3 and servers like them.

s3fs lists, writes and removes. A read takes the cheapest way that its settings allow:

1. A URL that `PlainSettings` signs. That spares each process about 0.35 s of starting s3fs.
2. A URL that s3fs signs, for the settings that only it can look up, such as a profile.
3. s3fs's own request, for those that a URL cannot carry (`S3Client.signs_urls`). It costs 2 to 3
   times the CPU of fetching a signed URL on a plain socket.

All three take their address and keys from settings.py. Only s3fs can find a bucket's
region, so reads take the third way once a server says that a signature names the wrong one.
"""

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import IO, TYPE_CHECKING, Any

from botocore.httpsession import get_cert_path

from tokenstream.errors import NotFoundError, StorageError
from tokenstream.storage import urls
from tokenstream.storage.backend import Backend, FileInfo, Reply
from tokenstream.storage.http.client import HTTPClient, host_of, range_header, reply_of, version_of
from tokenstream.storage.locks import setup_lock
from tokenstream.storage.retry import DeniedError, Retrier
from tokenstream.storage.s3.errors import RefusedError, failure
from tokenstream.storage.s3.settings import plain_settings, profile_ca_bundle
from tokenstream.storage.s3.upload import Upload

if TYPE_CHECKING:
    from tokenstream.storage.s3.client import S3Client

_SIGNATURE_VALID_SECONDS = 900
_SIGNATURE_REUSED_SECONDS = 60  # botocore renews temporary keys well over a minute early.
_SIGNATURES_KEPT = 4096
_WRONG_REGION = ("AuthorizationHeaderMalformed", "AuthorizationQueryParametersError")


class S3Backend(Backend):
    def __init__(self, protocol: str, options: Mapping[str, Any]) -> None:
        self._protocol, self._options = protocol, dict(options)
        self._started: S3Client | None = None
        self._signed: dict[tuple[str, str], tuple[float, str]] = {}
        self._plain = plain_settings(options) if protocol == "r2" else None
        if self._plain:
            self._options.update(self._plain.as_options())
        self._region_is_wrong = False
        self._http = HTTPClient(
            ca_file=os.environ.get("AWS_CA_BUNDLE") if self._plain else self._client.ca_file,
            # SSL_CERT_FILE replaces the system's authorities, so botocore's own are added.
            also_trusted=[
                profile_ca_bundle(),
                os.environ.get("SSL_CERT_FILE") and get_cert_path(True),
            ],
        )

    @property
    def _client(self) -> "S3Client":
        if self._started is None:
            with setup_lock():
                from tokenstream.storage.s3.client import S3Client

                self._started = self._started or S3Client(self._protocol, self._options)
        return self._started

    def get(self, url: str, start: int, end: int | None, retrier: Retrier) -> Reply:
        bucket, key = _locate(url)
        if not key:
            raise NotFoundError(f"{url} is a bucket, not a file.")
        if self._region_is_wrong or not (self._plain or self._client.signs_urls(bucket, retrier)):
            return self._get_through_s3fs(bucket, key, start, end, retrier)
        signed = self._signed_url(bucket, key, retrier)
        response = self._http.request(signed, retrier, range_header(start, end))
        if response.status in (200, 206, 416):
            return reply_of(response, start)
        fields = dict(re.findall(r"<(Code|Message)>([^<]*)", response.text()))
        code, text = fields.get("Code", ""), fields.get("Message", "")
        if code in _WRONG_REGION:
            self._region_is_wrong = True
            return self._get_through_s3fs(bucket, key, start, end, retrier)
        raise failure(retrier, host_of(signed), response.status, code, text)

    def stat(self, url: str, retrier: Retrier) -> FileInfo | None:
        bucket, key = _locate(url)
        if not key:
            return None
        try:
            head = retrier.run(
                partial(self._client.call, "head_object", retrier, Bucket=bucket, Key=key)
            )
        except NotFoundError:
            return None
        except (DeniedError, RefusedError):
            # The refusal of a HEAD gives no reason, and a GET may even be allowed.
            with closing(retrier.run(partial(self.get, url, 0, 1, retrier))) as reply:
                if reply.size is None:
                    raise
                return FileInfo(url, reply.size, reply.version)
        return FileInfo(url, head["ContentLength"], version_of(head.get("ETag", "")))

    def files(self, url: str, retrier: Retrier, *, deep: bool) -> list[FileInfo]:
        bucket, key = _locate(url)
        prefix = f"{key}/" if key else ""
        query = {"Bucket": bucket, "Prefix": prefix}
        if not deep:
            query["Delimiter"] = "/"
        found: list[FileInfo] = []
        while True:
            page = retrier.run(partial(self._client.call, "list_objects_v2", retrier, **query))
            found += (
                FileInfo(
                    urls.join(url, entry["Key"][len(prefix) :]),
                    entry["Size"],
                    version_of(entry.get("ETag", "")),
                )
                for entry in page.get("Contents", ())
                if not entry["Key"].endswith("/")  # A console's mark for an empty folder.
            )
            if not page.get("IsTruncated"):
                return found
            query["ContinuationToken"] = page["NextContinuationToken"]

    def hides_absence(self, url: str, retrier: Retrier) -> bool:
        """S3 says 403 for a missing key to those who may not list. On R2, readers may list."""
        if urls.protocol(url) == "r2":
            return False
        bucket, key = _locate(url)
        query = {"Bucket": bucket, "Prefix": key, "MaxKeys": 1}
        try:
            page = retrier.run(partial(self._client.call, "list_objects_v2", retrier, **query))
        except DeniedError:
            return True
        return all(entry["Key"] != key for entry in page.get("Contents", ()))

    def check_writable(self, url: str) -> None:
        if not _locate(url)[1]:
            raise StorageError(f"Cannot write to {url}: it is a bucket, not a file.")

    def put(
        self, url: str, file: IO[bytes], size: int, retrier: Retrier, *, exclusive: bool
    ) -> None:
        upload = Upload(self._client, *_locate(url), retrier)
        if exclusive:
            file.seek(0)
            upload.create(url, file.read())
        else:
            upload.replace(file, size)

    def copy(self, source: str, target: str, retrier: Retrier) -> bool:
        info = self.stat(source, retrier)
        if info is None:
            raise NotFoundError(f"{source} does not exist.")
        try:
            Upload(self._client, *_locate(target), retrier).copy(*_locate(source), info.size)
        except (DeniedError, RefusedError):
            return False  # Some servers and policies allow a read and a write, and no copy.
        return True

    def remove(self, url: str, retrier: Retrier) -> None:
        bucket, key = _locate(url)
        with suppress(NotFoundError):
            retrier.run(
                partial(self._client.call, "delete_object", retrier, Bucket=bucket, Key=key)
            )

    def _signed_url(self, bucket: str, key: str, retrier: Retrier) -> str:
        signed_at, url = self._signed.get((bucket, key), (0.0, ""))
        if not 0 <= time.time() - signed_at < _SIGNATURE_REUSED_SECONDS:
            if self._plain:
                url = self._plain.sign(bucket, key, _SIGNATURE_VALID_SECONDS)
            else:
                url = self._client.sign(bucket, key, _SIGNATURE_VALID_SECONDS, retrier)
            if len(self._signed) > _SIGNATURES_KEPT:
                self._signed.clear()
            self._signed[bucket, key] = time.time(), url
        return url

    def _get_through_s3fs(
        self, bucket: str, key: str, start: int, end: int | None, retrier: Retrier
    ) -> Reply:
        wanted = range_header(start, end)
        try:
            answer = self._client.call("get_object", retrier, Bucket=bucket, Key=key, **wanted)
        except RefusedError as error:
            if error.status != 416:
                raise
            return Reply(iter(()), None if start else 0, "")
        body, span = answer["Body"], answer.get("ContentRange")
        if start and not (span or "").startswith(f"bytes {start}-"):
            self._client.soon(body.close)
            raise StorageError(f"Cannot {retrier.action}: the server does not serve ranges.")

        def chunks() -> Iterator[bytes]:
            while chunk := self._client.wait(partial(body.read, 2**22), retrier):
                retrier.counters.add("bytes_fetched", len(chunk))
                yield chunk

        size = int(span.rpartition("/")[2]) if span else answer["ContentLength"]
        version = version_of(answer.get("ETag", ""))
        return Reply(chunks(), size, version, partial(self._client.soon, body.close))


def _locate(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket):
        raise ValueError(
            f"{urls.redact(url)} must have the form {urls.protocol(url)}://bucket/prefix. "
            "Keys belong in the environment or in storage_options."
        )
    return bucket, key
