"""Objects on R2, S3 and servers like them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import IO, Any

from tokenstream.errors import NotFoundError, StorageError
from tokenstream.storage import urls, web
from tokenstream.storage.backend import Backend, FileInfo, Reply
from tokenstream.storage.retry import DeniedError, Effort
from tokenstream.storage.s3_client import RefusedError, S3Client
from tokenstream.storage.s3_upload import Upload


class S3Backend(Backend):
    def __init__(self, protocol: str, options: Mapping[str, Any]) -> None:
        self._client = S3Client(protocol, options)
        self._web = web.Client()

    def get(self, url: str, start: int, end: int | None, effort: Effort) -> Reply:
        bucket, key = _locate(url)
        if not key:
            raise NotFoundError(f"{url} is a bucket, not a file.")
        if not self._client.signs_urls:
            return self._get_through_botocore(bucket, key, start, end, effort)
        # s3fs signs, and a plain socket carries the bytes: an event loop costs far more CPU.
        signed = self._client.signed_url(bucket, key, effort)
        response = self._web.request(signed, effort, web.range_header(start, end))
        if response.status in (200, 206, 416):
            return web.reply_of(response, start)
        fields = dict(re.findall(r"<(Code|Message)>([^<]*)", response.text()))
        raise self._client.failure(
            effort, response.status, fields.get("Code", ""), fields.get("Message", "")
        )

    def stat(self, url: str, effort: Effort) -> FileInfo | None:
        bucket, key = _locate(url)
        if not key:
            return None
        try:
            head = effort.run(
                partial(self._client.call, "head_object", effort, Bucket=bucket, Key=key)
            )
        except NotFoundError:
            return None
        except (DeniedError, RefusedError):
            effort.run(partial(self.get, url, 0, 1, effort)).close()  # Only a GET says why.
            raise
        return FileInfo(url, head["ContentLength"], web.version_of(head.get("ETag", "")))

    def files(self, url: str, effort: Effort, *, deep: bool) -> list[FileInfo]:
        bucket, key = _locate(url)
        prefix = f"{key}/" if key else ""
        query = {"Bucket": bucket, "Prefix": prefix, **({} if deep else {"Delimiter": "/"})}
        found: list[FileInfo] = []
        while True:
            page = effort.run(partial(self._client.call, "list_objects_v2", effort, **query))
            found += (
                FileInfo(
                    urls.join(url, entry["Key"][len(prefix) :]),
                    entry["Size"],
                    web.version_of(entry.get("ETag", "")),
                )
                for entry in page.get("Contents", ())
                if not entry["Key"].endswith("/")  # A console's mark for an empty folder.
            )
            if not page.get("IsTruncated"):
                return found
            query["ContinuationToken"] = page["NextContinuationToken"]

    def hides_absence(self, url: str, effort: Effort) -> bool:
        """S3 says 403 for a missing key to those who may not list. On R2, readers may list."""
        if urls.protocol(url) == "r2":
            return False
        bucket, key = _locate(url)
        query = {"Bucket": bucket, "Prefix": key, "MaxKeys": 1}
        try:
            page = effort.run(partial(self._client.call, "list_objects_v2", effort, **query))
        except DeniedError:
            return True
        return all(entry["Key"] != key for entry in page.get("Contents", ()))

    def check_writable(self, url: str) -> None:
        if not _locate(url)[1]:
            raise StorageError(f"Cannot write to {url}: it is a bucket, not a file.")

    def put(self, url: str, file: IO[bytes], size: int, effort: Effort, *, exclusive: bool) -> None:
        upload = Upload(self._client, *_locate(url), effort)
        if exclusive:
            file.seek(0)
            upload.create(url, file.read())
        else:
            upload.replace(file, size)

    def remove(self, url: str, effort: Effort) -> None:
        bucket, key = _locate(url)
        with suppress(NotFoundError):
            effort.run(partial(self._client.call, "delete_object", effort, Bucket=bucket, Key=key))

    def _get_through_botocore(
        self, bucket: str, key: str, start: int, end: int | None, effort: Effort
    ) -> Reply:
        wanted = web.range_header(start, end)
        try:
            answer = self._client.call("get_object", effort, Bucket=bucket, Key=key, **wanted)
        except RefusedError as error:
            if error.status != 416:
                raise
            return Reply(iter(()), None if start else 0, "")
        body, span = answer["Body"], answer.get("ContentRange")
        if start and not (span or "").startswith(f"bytes {start}-"):
            self._client.soon(body.close)
            raise StorageError(f"Cannot {effort.action}: the server does not serve ranges.")

        def chunks() -> Iterator[bytes]:
            while chunk := self._client.wait(partial(body.read, 2**22), effort):
                effort.counters.add("bytes_fetched", len(chunk))
                yield chunk

        size = int(span.rpartition("/")[2]) if span else answer["ContentLength"]
        version = web.version_of(answer.get("ETag", ""))
        return Reply(chunks(), size, version, partial(self._client.soon, body.close))


def _locate(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket):
        raise ValueError(
            f"{urls.redact(url)} must have the form {urls.protocol(url)}://bucket/prefix. "
            "Keys belong in the environment or in storage_options."
        )
    return bucket, key
