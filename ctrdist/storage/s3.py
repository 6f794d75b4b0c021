"""S3. Arrow 27 reads ranges and deletes; boto3 does what Arrow can't.

Arrow's uploads queue without bound, end at 105 GB and can't be aborted. It reads an object with
two requests, between which the object may be replaced, and it lists whole folders only.
"""

import base64
import collections
import contextlib
import errno
import functools
import hashlib
import io
import random
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from pyarrow import fs

from ctrdist.storage.fences import check_fences
from ctrdist.storage.s3_clients import Access, arrow_client, attempts, current_access

T = TypeVar("T")
PART_BYTES = 2**24
PARTS_PER_SIZE = 1000
"""Parts then double in size, so that S3's 10,000 parts hold its largest object, of 5 TB."""
_PARTS_UNDER_WAY = 8
_TRANSIENT_CODES = ("RequestTimeout", "BadDigest", "ExpiredToken", "OperationAborted")
"""Client errors after which the same request may succeed."""
_WRITES = ("put_object", "create_multipart_upload", "complete_multipart_upload")
_ERRNOS = {404: errno.ENOENT, 409: errno.EEXIST, 412: errno.EEXIST, 501: errno.ENOTSUP}
"""409 and 412 answer a request whose condition failed, and 501 one that the store doesn't know."""
_jitter = random.SystemRandom()


class TaggedContent(NamedTuple):
    content: bytes
    etag: str


def names(uri: str) -> bool:
    return uri.startswith("s3://")


def file_system(bucket: str) -> fs.FileSystem:
    """It is another one once the credentials have been renewed."""
    return _retried(lambda access: arrow_client(access, access.keys(), _region_of(bucket, access)))


def read(uri: str) -> bytes:
    """In one request, so it is all of one version."""
    return read_tagged(uri).content


def read_tagged(uri: str) -> TaggedContent:
    answer = _request("get_object", uri)
    return TaggedContent(bytes(answer["Body"]), answer["ETag"])


def write_if(uri: str, tag: str | None, content: bytes) -> None:
    """Writes only if the object has this ETag or, with None, does not exist."""
    condition = {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}
    _request_if(condition, "put_object", uri, Body=content)


def remove_if(uri: str, tag: str) -> None:
    _request_if({"IfMatch": tag}, "delete_object", uri)


def entries(folder: str, prefix: str) -> Iterator[fs.FileInfo]:
    """The files and folders directly in a folder whose names start with `prefix`."""
    bucket, _, start = f"{folder}/{prefix}".removeprefix("s3://").partition("/")
    options = {"Prefix": start, "Delimiter": "/"}
    while True:
        page = _request("list_objects_v2", f"s3://{bucket}", **options)
        for item in page.get("CommonPrefixes", ()):
            yield fs.FileInfo(f"{bucket}/{item['Prefix'][:-1]}", fs.FileType.Directory)
        for item in page.get("Contents", ()):
            if not item["Key"].endswith("/"):  # which marks the folder itself
                modified = round(item["LastModified"].timestamp() * 1000) * 10**6  # as Arrow has it
                facts = {"size": item["Size"], "mtime_ns": modified}
                yield fs.FileInfo(f"{bucket}/{item['Key']}", fs.FileType.File, **facts)
        if not page.get("IsTruncated"):
            return
        options["ContinuationToken"] = page["NextContinuationToken"]


class Upload(io.RawIOBase):
    """Replaces the object at `commit`, and not before. `write` waits for a slow store."""

    def __init__(self, uri: str) -> None:
        self._request = functools.partial(_request, uri=uri)
        self._id: str | None = None
        self._mark = {"upload": uuid.uuid4().hex}
        """Metadata by which the object is known to be this upload's."""
        self._unsent = bytearray()
        self._written = 0
        self._parts: list[Future[Any]] = []
        self._under_way: collections.deque[Future[Any]] = collections.deque()
        self._pool = ThreadPoolExecutor(_PARTS_UNDER_WAY)

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._written

    def write(self, content: Any) -> int:
        view = memoryview(content).cast("B")
        rest = view
        while len(rest) > self._room_in_part:
            room = self._room_in_part
            self._unsent += rest[:room]
            rest = rest[room:]
            self._send_part()
        self._unsent += rest
        self._written += len(view)
        return len(view)

    def commit(self) -> None:
        if not self._id:
            self._request("put_object", Body=self._unsent)
            return
        self._send_part()
        parts = [
            {"PartNumber": number, "ETag": part.result()["ETag"]}
            for number, part in enumerate(self._parts, 1)
        ]
        try:
            self._request(
                "complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": parts}
            )
        except FileNotFoundError:  # the upload is gone too if an earlier try's answer was lost
            if self._request("head_object")["Metadata"] != self._mark:
                raise
        self._id = None

    def close(self) -> None:
        """Drops the parts of an upload that was not committed."""
        self._pool.shutdown(cancel_futures=True)
        unfinished, self._id = self._id, None
        if unfinished:
            with contextlib.suppress(OSError):
                self._request("abort_multipart_upload", UploadId=unfinished)
        super().close()

    @property
    def _room_in_part(self) -> int:
        return PART_BYTES * self._growth - len(self._unsent)

    @property
    def _growth(self) -> int:
        """The size of the next part, as a multiple of the first."""
        return int(2 ** (len(self._parts) // PARTS_PER_SIZE))

    def _send_part(self) -> None:
        if not self._id:
            self._id = self._request("create_multipart_upload", Metadata=self._mark)["UploadId"]
        while len(self._under_way) * self._growth >= _PARTS_UNDER_WAY:
            self._under_way.popleft().result()
        part = {"UploadId": self._id, "PartNumber": len(self._parts) + 1, "Body": self._unsent}
        self._parts.append(self._pool.submit(self._request, "upload_part", **part))
        self._under_way.append(self._parts[-1])
        self._unsent = bytearray()


def _request_if(condition: dict[str, str], operation: str, uri: str, **options: Any) -> None:
    """Does nothing if the condition fails. A store that refuses conditions is asked without."""
    try:
        _request(operation, uri, **condition, **options)
    except OSError as error:
        is_gone = error.errno == errno.ENOENT and "IfMatch" in condition
        if error.errno == errno.ENOTSUP:
            _request(operation, uri, **options)
        elif error.errno != errno.EEXIST and not is_gone:
            raise


def _request(operation: str, uri: str, **options: Any) -> dict[str, Any]:
    """Reads any body in full."""
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    address = {"Bucket": bucket, "Key": key} if key else {"Bucket": bucket}
    if "Body" in options:  # a bucket with Object Lock demands a checksum
        digest = hashlib.md5(options["Body"], usedforsecurity=False).digest()
        options["ContentMD5"] = base64.b64encode(digest).decode()

    def send(access: Access) -> dict[str, Any]:
        if operation in _WRITES:  # before each try, as an outage may outlast a lease
            check_fences(uri)
        answer = dict(getattr(access.client, operation)(**address, **options))
        if "Body" in answer:
            answer["Body"] = answer["Body"].read()
        return answer

    return _retried(send)


@functools.cache
def _region_of(bucket: str, access: Access) -> str:
    """Arrow follows no redirection, so it must be told. S3 tells even those whom it refuses."""
    from botocore.exceptions import ClientError

    try:
        answer = access.client.head_bucket(Bucket=bucket)
    except ClientError as error:
        if _is_transient(error.response):
            raise
        answer = error.response
    headers = answer["ResponseMetadata"]["HTTPHeaders"]
    return str(headers.get("x-amz-bucket-region") or access.client.meta.region_name)


def _retried(act: Callable[[Access], T]) -> T:
    """Fails with the OSError that a disk would give.

    botocore's own retries don't cover the body, and their quota lasts seconds in an outage.
    """
    from botocore import exceptions

    bad_settings = (
        exceptions.ConfigParseError,
        exceptions.InvalidConfigError,
        exceptions.PartialCredentialsError,
        exceptions.ProfileNotFound,
    )
    for attempt in range(attempts()):
        if attempt:
            time.sleep(min(2**attempt / 8, 15) * _jitter.uniform(0.5, 1))
        try:
            access = current_access()
            return act(access)
        except bad_settings as error:
            raise OSError(errno.EACCES, str(error)) from None
        except exceptions.ClientError as error:
            failure = str(error)
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            if status == 403 and not access.credentials:
                failure += "; no AWS credentials were found"
            if not _is_transient(error.response):
                raise OSError(_ERRNOS.get(status, errno.EPERM), failure) from None
        except exceptions.BotoCoreError as error:
            failure = str(error)
    raise OSError(errno.EIO, failure)


def _is_transient(answer: dict[str, Any]) -> bool:
    status = answer["ResponseMetadata"]["HTTPStatusCode"]
    code = answer["Error"].get("Code")
    return bool(status == 429 or code in _TRANSIENT_CODES or (status >= 500 and status != 501))
