"""Uploads to R2 and S3. An object appears only when all of it has arrived intact."""

import base64
import hashlib
import io
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from time import sleep
from typing import IO, TYPE_CHECKING, Any

from tokenstream.errors import ExistsError, NotFoundError, StorageError
from tokenstream.runtime.threads import prefetch_map
from tokenstream.storage.retry import DeniedError, Fault, Retrier
from tokenstream.storage.s3.errors import RefusedError

if TYPE_CHECKING:
    from tokenstream.storage.s3.client import S3Client

PART_SIZE = 16 * 2**20
COPIED_PART_SIZE = 256 * 2**20  # Servers allow 5 GB, but may stay silent past our time-out.
_MOST_PARTS = 10_000
_PARTS_IN_FLIGHT = 4
_RESTARTS = 3
SETTLE_SECONDS = 2.0


def part_size(size: int, usual: int | None = None) -> int:
    """R2 refuses an upload unless all its parts but the last are equal."""
    usual = usual or PART_SIZE
    return usual * max(1, -(-size // (usual * _MOST_PARTS)))


class Upload:
    def __init__(self, client: "S3Client", bucket: str, key: str, retrier: Retrier) -> None:
        self._client, self._retrier = client, retrier
        self._bucket, self._key = bucket, key

    def create(self, url: str, data: bytes) -> None:
        """Store a small object unless there is one."""
        claim, run = os.urandom(16).hex(), self._retrier.run

        def check_claim() -> None:
            """The object may be our own, from a try whose answer was lost."""
            found = run(lambda: self._call("head_object"))
            if claim not in found.get("Metadata", {}).values():
                raise ExistsError(f"{url} already exists.")

        def put(**condition: str) -> None:
            run(lambda: self._send("put_object", data, Metadata={"claim": claim}, **condition))

        with suppress(NotFoundError, DeniedError, RefusedError):
            check_claim()  # Some servers ignore the condition, and some refuse it.
        try:
            put(IfNoneMatch="*")
        except RefusedError as error:
            if _is_not_implemented(error):
                # Writers that all found no object all write. The last one wins.
                put()
                sleep(SETTLE_SECONDS)
            elif error.status != 412:
                raise
            check_claim()

    def replace(self, file: IO[bytes], size: int) -> None:
        lock = threading.Lock()

        def read_part(start: int, length: int) -> bytes:
            with lock:
                file.seek(start)
                data = file.read(length)
            if len(data) != length:
                raise StorageError(f"Cannot {self._retrier.action}: it was discarded meanwhile.")
            return data

        def send_part(start: int, length: int, **part: Any) -> Any:
            return self._send("upload_part", read_part(start, length), **part)

        if size <= PART_SIZE:
            data = read_part(0, size)
            self._retrier.run(lambda: self._send("put_object", data))
        else:
            self._in_parts(send_part, size, part_size(size))

    def copy(self, bucket: str, key: str, size: int) -> None:
        """Take the bytes from another object on the same server."""
        source = {"Bucket": bucket, "Key": key}

        def copy_whole() -> None:
            _confirmed(self._call("copy_object", CopySource=source).get("CopyObjectResult", {}))

        def copy_part(start: int, length: int, **part: Any) -> Any:
            span = f"bytes={start}-{start + length - 1}"
            answer = self._call("upload_part_copy", CopySource=source, CopySourceRange=span, **part)
            return answer.get("CopyPartResult", {})

        if size <= COPIED_PART_SIZE:
            self._retrier.run(copy_whole)
        else:
            self._in_parts(copy_part, size, part_size(size, COPIED_PART_SIZE))

    def _in_parts(self, send_part: Callable[..., Any], size: int, length: int) -> None:
        for restarts_left in reversed(range(_RESTARTS)):
            try:
                self._try_in_parts(send_part, size, length)
                break
            except RefusedError as error:
                # The server forgot the upload, or completed it and its answer was lost.
                if error.code != "NoSuchUpload" or not restarts_left:
                    raise
        self._abort_leftovers()

    def _try_in_parts(self, send_part: Callable[..., Any], size: int, length: int) -> None:
        run = self._retrier.run
        upload_id = run(lambda: self._call("create_multipart_upload"))["UploadId"]

        def send(number: int) -> dict[str, Any]:
            start = (number - 1) * length
            span = (start, min(length, size - start))
            etag = run(lambda: _confirmed(send_part(*span, UploadId=upload_id, PartNumber=number)))
            return {"PartNumber": number, "ETag": etag}

        try:
            numbers = range(1, -(-size // length) + 1)
            parts = {"Parts": list(prefetch_map(send, numbers, threads=_PARTS_IN_FLIGHT))}
            run(lambda: self._complete(upload_id, parts))
        except BaseException:
            with suppress(Fault, StorageError):
                self._call("abort_multipart_upload", UploadId=upload_id)
            raise

    def _complete(self, upload_id: str, parts: dict[str, Any]) -> None:
        answer = self._call("complete_multipart_upload", UploadId=upload_id, MultipartUpload=parts)
        _confirmed(answer)

    def _abort_leftovers(self) -> None:
        """Free the parts that a killed writer left under this name: they cost, and never show."""
        with suppress(Fault, StorageError):
            found = self._client.call(
                "list_multipart_uploads", self._retrier, Bucket=self._bucket, Prefix=self._key
            )
            for upload in found.get("Uploads", ()):
                if upload["Key"] == self._key:
                    self._call("abort_multipart_upload", UploadId=upload["UploadId"])

    def _send(self, method: str, data: bytes, **parameters: Any) -> Any:
        """With an MD5, except to a bucket that takes none. The signature then covers the bytes."""
        if self._bucket not in self._client.refuses_md5:
            digest = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
            try:
                return self._call(method, Body=io.BytesIO(data), ContentMD5=digest, **parameters)
            except RefusedError as error:
                if not _is_not_implemented(error):
                    raise
        answer = self._call(method, Body=io.BytesIO(data), **parameters)
        self._client.refuses_md5.add(self._bucket)
        return answer

    def _call(self, method: str, **parameters: Any) -> Any:
        return self._client.call(
            method, self._retrier, Bucket=self._bucket, Key=self._key, **parameters
        )


def _is_not_implemented(error: RefusedError) -> bool:
    return error.status == 501 or error.code == "NotImplemented"


def _confirmed(answer: Any) -> str:
    """The ETag in an answer. A call that takes long sends its 200 first, and can still fail."""
    if not answer.get("ETag"):
        raise Fault("the server did not confirm the upload")
    return str(answer["ETag"])
