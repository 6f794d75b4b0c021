"""An S3 on loopback that is as slow to answer as a real one, and can be down.

Its buckets are the sub-folders of a folder. It has S3's limits on parts and on a listing's page,
its conditional writes, its regions, and the checksums that a bucket with Object Lock demands.
"""

import base64
import contextlib
import hashlib
import os
import re
import shutil
import threading
import time
import uuid
from datetime import UTC, datetime
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape, unescape


class Request(NamedTuple):
    method: str
    key: str
    query: dict


class FarStore(ThreadingHTTPServer):
    request_queue_size = 256
    least_part, most_parts, page = 5 * 2**20, 10_000, 1000
    conditions = "kept"
    """Or, as in some stores that speak S3, "ignored" or "refused"."""
    is_locked = False
    completions_to_lose = 0
    """So many uploads are completed, and then answered with an error."""

    def __init__(self, folder, delay=0.02):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.delay = Path(folder), delay
        self.uploads = self.folder / ".uploads"
        self.uploads.mkdir(parents=True, exist_ok=True)
        self.requests, self.refused, self.bytes_sent, self.keys_listed = [], 0, 0, 0
        self.regions = {}
        """Of any bucket that answers only requests that are signed for its region."""
        self.signers = []
        """Each request's access key and region, or None if it was not signed."""
        self.marks = {}
        """The `upload` metadata, by an upload's id or an object's key."""
        self.most_at_once = self._at_once = 0
        self._back_at, self._lock = 0, threading.Lock()
        self.changing = threading.Lock()
        self.before = lambda request: None
        """Called before each answer. If it returns a status, the request fails with that."""
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "test-key",
            "AWS_SECRET_ACCESS_KEY": "test-secret",
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "*",
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def go_down(self, seconds):
        self._back_at = time.monotonic() + seconds

    def handle_error(self, request, address):
        """Clients that are killed leave broken pipes."""

    @contextlib.contextmanager
    def admitted(self, request):
        """Gives the status to fail with, if any."""
        with self._lock:
            self.requests.append(request)
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        try:
            time.sleep(self.delay)
            failure = 503 if time.monotonic() < self._back_at else self.before(request)
            self.refused += bool(failure)
            yield failure
        finally:
            with self._lock:
                self._at_once -= 1


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *words):
        pass

    def serve(self):
        url = urlsplit(self.path)
        bucket, _, key = unquote(url.path)[1:].partition("/")
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.bucket = self.server.folder / bucket
        method = "LIST" if "list-type" in self.query else self.command
        signed = re.search(r"Credential=(.*?)/\d+/(.*?)/", self.headers.get("Authorization", ""))
        self.server.signers.append(signed and signed.groups())
        self.region = self.server.regions.get(bucket)
        with self.server.admitted(Request(method, key, self.query)) as failure:
            if self.region and signed and signed[2] != self.region:
                self.fail(301, "PermanentRedirect")
            elif failure:
                self.fail(failure, {403: "AccessDenied"}.get(failure, "SlowDown"))
            elif not self.bucket.is_dir():
                self.fail(404, "NoSuchBucket")
            elif method in ("PUT", "DELETE") and "uploadId" not in self.query:
                with self.server.changing:
                    if refusal := self.failed_condition(key):
                        self.fail(*refusal)
                    else:
                        getattr(self, method.lower())(key)
            else:
                getattr(self, method.lower())(key)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def failed_condition(self, key):
        tag, must_be_new = self.headers.get("If-Match"), self.headers.get("If-None-Match") == "*"
        if not (tag or must_be_new) or self.server.conditions == "ignored":
            return None
        if self.server.conditions == "refused":
            return 501, "NotImplemented"
        if not (path := self.bucket / key).is_file():
            return (404, "NoSuchKey") if tag else None
        return None if tag == _etag(path.stat()) else (412, "PreconditionFailed")

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        if self.region:
            self.send_header("x-amz-bucket-region", self.region)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if body and self.command != "HEAD":
            self.wfile.write(body)

    def xml(self, root, content, status=200):
        self.answer(status, f"<{root}>{content}</{root}>".encode())

    def fail(self, status, code):
        self.xml("Error", f"<Code>{code}</Code><Message>{code}</Message>", status)

    def get(self, key):
        if not key:
            return self.answer(200)
        try:
            file = (self.bucket / key).open("rb")
        except OSError:
            return self.fail(404, "NoSuchKey")
        with file:
            stat = os.fstat(file.fileno())
            facts = {"ETag": _etag(stat), "Last_Modified": formatdate(stat.st_mtime, usegmt=True)}
            if mark := self.server.marks.get(key):
                facts["x_amz_meta_upload"] = mark
            start, stop = 0, stat.st_size
            if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                start, stop = int(part[1]), min(int(part[2]) + 1, stop)
                if start >= stop:
                    return self.fail(416, "InvalidRange")
                facts["Content_Range"] = f"bytes {start}-{stop - 1}/{stat.st_size}"
            self.answer(206 if part else 200, Content_Length=stop - start, **facts)
            if self.command == "GET" and stop:
                self.server.bytes_sent += stop - start
                self.connection.sendfile(file, start, stop - start)

    head = get

    def list(self, _):
        prefix, entries = self.query.get("prefix", ""), {}
        for folder, _, names in os.walk(self.bucket / prefix.rpartition("/")[0]):
            for path in (Path(folder, name) for name in names):
                if not (key := path.relative_to(self.bucket).as_posix()).startswith(prefix):
                    continue
                if self.query.get("delimiter") and "/" in key[len(prefix) :]:
                    key = key[: key.index("/", len(prefix)) + 1]
                    entries[key] = (
                        f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>"
                    )
                    continue
                with contextlib.suppress(FileNotFoundError):
                    stat = path.stat()
                    when = datetime.fromtimestamp(stat.st_mtime, UTC).isoformat("T", "milliseconds")
                    entries[key] = (
                        f"<Contents><Key>{escape(key)}</Key><Size>{stat.st_size}</Size>"
                        f"<LastModified>{when[:-6]}Z</LastModified></Contents>"
                    )
        left = sorted(key for key in entries if key > self.query.get("continuation-token", ""))
        page = left[: min(int(self.query.get("max-keys", 1000)), self.server.page)]
        self.server.keys_listed += len(page)
        more = len(left) > len(page)
        head = f"<KeyCount>{len(page)}</KeyCount><IsTruncated>{str(more).lower()}</IsTruncated>"
        head += f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>" if more else ""
        self.xml("ListBucketResult", head + "".join(entries[key] for key in page))

    def put(self, key):
        if self.server.is_locked:
            checksum = base64.b64encode(hashlib.md5(self.body).digest()).decode()
            if self.headers.get("Content-MD5") != checksum:
                return self.fail(400, "InvalidRequest")
        if "uploadId" in self.query:
            if int(number := self.query["partNumber"]) > self.server.most_parts:
                return self.fail(400, "InvalidArgument")
            (self.server.uploads / self.query["uploadId"] / number).write_bytes(self.body)
        elif key and not key.endswith("/"):
            self.store(key, [self.body])
        self.answer(200, ETag='"part"')

    def post(self, key):
        if "delete" in self.query:
            for name in re.findall(r"<Key>(.*?)</Key>", self.body.decode()):
                self.remove(unescape(name))
            return self.xml("DeleteResult", "")
        if "uploads" in self.query:
            (self.server.uploads / (name := uuid.uuid4().hex)).mkdir()
            self.server.marks[name] = self.headers.get("x-amz-meta-upload")
            return self.xml("InitiateMultipartUploadResult", f"<UploadId>{name}</UploadId>")
        folder = self.server.uploads / self.query["uploadId"]
        if not folder.is_dir():
            return self.fail(404, "NoSuchUpload")
        parts = [folder / n for n in re.findall(r"<PartNumber>(\d+)<", self.body.decode())]
        if any(part.stat().st_size < self.server.least_part for part in parts[:-1]):
            return self.fail(400, "EntityTooSmall")
        self.store(key, map(Path.read_bytes, parts))
        shutil.rmtree(folder)
        self.server.marks[key] = self.server.marks.pop(folder.name)
        if self.server.completions_to_lose:
            self.server.completions_to_lose -= 1
            return self.fail(500, "InternalError")
        self.xml("CompleteMultipartUploadResult", "<ETag>whole</ETag>")

    def delete(self, key):
        if "uploadId" in self.query:
            shutil.rmtree(self.server.uploads / self.query["uploadId"], ignore_errors=True)
        else:
            self.remove(key)
        self.answer(204)

    def store(self, key, parts):
        with (draft := self.server.uploads / uuid.uuid4().hex).open("wb") as file:
            file.writelines(parts)
        (self.bucket / key).parent.mkdir(parents=True, exist_ok=True)
        draft.replace(self.bucket / key)

    def remove(self, key):
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            (self.bucket / key).unlink()


def _etag(stat):
    return f'"{hashlib.md5(repr((stat.st_ino, stat.st_mtime_ns)).encode()).hexdigest()}"'
