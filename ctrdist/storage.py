"""Files on a disk or on S3, named by path or URI, through Arrow's file systems."""

import contextlib
import functools
import glob
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import fs

from ctrdist.errors import JobError


@dataclass(frozen=True)
class File:
    uri: str
    size: int
    modified: int


def is_local(uri: str) -> bool:
    return "://" not in uri


def absolute(uri: str | os.PathLike[str]) -> str:
    """A name that means the same in a process with another working directory."""
    uri = os.fspath(uri).removeprefix("file://")
    return os.path.abspath(os.path.expanduser(uri)) if is_local(uri) else uri.rstrip("/")


def resolve(uri: str) -> tuple[fs.FileSystem, str]:
    if is_local(uri):
        return fs.LocalFileSystem(), absolute(uri)
    scheme, _, path = uri.partition("://")
    if scheme != "s3":
        raise JobError(f"{uri}: only paths and s3:// URIs are supported")
    settings = [os.environ.get(f"AWS_{name}") for name in _S3_SETTINGS]
    return _s3(path.partition("/")[0], *settings), path


_S3_SETTINGS = ("ENDPOINT_URL", "REGION", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN")


@functools.cache
def _s3(bucket: str, *settings: str | None) -> fs.FileSystem:
    """What the environment gives is passed on explicitly, so that the SDK looks nowhere else."""
    endpoint, region, key, secret, token = settings
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket)),
        access_key=key,
        secret_key=secret,
        session_token=token,
        connect_timeout=5,
        request_timeout=30,
    )


def exists(uri: str) -> bool:
    system, path = resolve(uri)
    return bool(system.get_file_info(path).type != fs.FileType.NotFound)


def children(uri: str) -> list[str]:
    """The names in a folder, which need not exist."""
    system, path = resolve(uri)
    return sorted(
        info.base_name for info in system.get_file_info(fs.FileSelector(path, allow_not_found=True))
    )


def find(pattern: str) -> list[File]:
    """The files that a file, folder or glob names, in natural order (day_2 before day_10).

    Below a folder, names that start with `.` or `_` are passed over: Spark leaves such markers.
    """
    system, path = resolve(pattern)
    if (info := system.get_file_info(path)).is_file:
        found = [info]
    else:
        parts = PurePosixPath(path).parts
        literal = info.type != fs.FileType.NotFound
        depth = next(
            (i for i, part in enumerate(parts) if glob.has_magic(part) and not literal), len(parts)
        )
        root = str(PurePosixPath(*parts[:depth]))
        selector = fs.FileSelector(root, allow_not_found=True, recursive=True)
        found = [
            info
            for info in system.get_file_info(selector)
            if info.is_file and _matches(PurePosixPath(info.path).parts[depth:], parts[depth:])
        ]
    prefix = "" if is_local(pattern) else "s3://"
    files = [File(prefix + info.path, info.size, info.mtime_ns or 0) for info in found]
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), file.uri))


def _matches(parts: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    if not pattern:
        return not any(part.startswith((".", "_")) for part in parts)
    if pattern[0] == "**":
        return any(_matches(parts[i:], pattern[1:]) for i in range(len(parts) + 1))
    if not parts or parts[0].startswith((".", "_")):
        return False
    return PurePosixPath(parts[0]).match(pattern[0]) and _matches(parts[1:], pattern[1:])


def open_file(uri: str) -> pa.NativeFile:
    system, path = resolve(uri)
    return system.open_input_file(path)


def read(uri: str) -> bytes:
    with open_file(uri) as file:
        return bytes(file.read())


def read_json(uri: str) -> Any:
    """The file's content, or None if there is no such file."""
    try:
        return json.loads(read(uri))
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def writing(uri: str, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that appears whole or not at all. A durable one also outlasts a power cut."""
    system, path = resolve(uri)
    folder, name = os.path.split(path)
    draft = f"{folder}/.{name}.{uuid.uuid4().hex[:8]}" if is_local(uri) else path
    try:
        if is_local(uri):
            os.makedirs(folder, exist_ok=True)
            with open(draft, "wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            os.replace(draft, path)
            if durable:
                os.fsync(entries := os.open(folder, os.O_RDONLY))
                os.close(entries)
        else:
            with system.open_output_stream(draft, compression=None) as file:
                yield file
    except BaseException as error:
        with contextlib.suppress(OSError):
            system.delete_file(draft)
        if isinstance(error, OSError):
            raise OSError(f"can't write {uri}: {error.strerror or error}") from error
        raise


def write(uri: str, content: bytes, durable: bool = True) -> None:
    with writing(uri, durable) as file:
        file.write(content)


def write_json(uri: str, content: Any, durable: bool = True) -> None:
    write(uri, (json.dumps(content, indent=1, allow_nan=False) + "\n").encode(), durable)


def copy(source: str, target: str) -> None:
    """Copies a folder's files into another."""
    source_system, source_path = resolve(source)
    for info in source_system.get_file_info(fs.FileSelector(source_path, recursive=True)):
        if info.is_file:
            name = info.path.removeprefix(source_path)
            with open_file(source + name) as file, writing(target + name, durable=False) as out:
                shutil.copyfileobj(file, out, 2**23)


def remove(uri: str) -> None:
    """Deletes a file or a folder, if it is there."""
    system, path = resolve(uri)
    info = system.get_file_info(path)
    with contextlib.suppress(FileNotFoundError):
        if info.is_file:
            system.delete_file(path)
        elif info.type == fs.FileType.Directory:
            system.delete_dir(path)
