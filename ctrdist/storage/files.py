"""Reading, writing, copying and deleting whole files."""

import contextlib
import json
import os
import uuid
from collections.abc import Container, Iterator
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import fs

from ctrdist.base.threads import ahead
from ctrdist.errors import StoreError
from ctrdist.storage import s3
from ctrdist.storage.fences import check_fences
from ctrdist.storage.listing import File, descendants, stat
from ctrdist.storage.places import is_local, real, resolve, store_errors
from ctrdist.storage.source import Source

_MAX_READS = 10
_COPIES_AT_ONCE = 4


def read(uri: str) -> bytes:
    """A file's content. If it is being replaced, the old or the new, but never a mix."""
    if s3.names(uri):
        with store_errors("read", uri):
            return s3.read(uri)
    for _ in range(_MAX_READS):
        with Source(uri) as source:
            content = source.read_at(source.size, 0)
            if is_local(uri) or not source.replaced():
                return content
    raise StoreError(f"can't read {uri}: it changed during each of {_MAX_READS} reads")


def read_json(uri: str) -> Any:
    """The file's content, or None if there is no such file."""
    try:
        return json.loads(read(uri))
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def writing(uri: str, durable: bool = True) -> Iterator[BinaryIO]:
    """Writes a file atomically: if the block fails, any old file stays as it was.

    A durable one also outlasts a power cut. A symbolic link stays, and its target is written.
    """
    with store_errors("write", uri):
        if s3.names(uri):
            with s3.Upload(uri) as upload:
                yield upload  # type: ignore[misc]
                upload.commit()
            return
        check_fences(uri)
        system, path = resolve(real(uri))
        folder, name = os.path.split(path)
        draft = f"{folder}/.{name}.{uuid.uuid4().hex[:8]}"
        try:
            if is_local(uri):
                yield from _write_to_disk(draft, path, durable)
            else:
                yield from _write_to_store(system, draft, path, uri)
        except BaseException:
            with contextlib.suppress(OSError):
                system.delete_file(draft)
            raise


def _write_to_disk(draft: str, path: str, durable: bool) -> Iterator[BinaryIO]:
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    with open(draft, "wb") as file:
        yield file
        if durable:
            file.flush()
            os.fsync(file.fileno())
    os.replace(draft, path)
    if durable:
        folder_descriptor = os.open(folder, os.O_RDONLY)
        os.fsync(folder_descriptor)
        os.close(folder_descriptor)


def _write_to_store(system: fs.FileSystem, draft: str, path: str, uri: str) -> Iterator[BinaryIO]:
    if system.type_name not in ("gcs", "abfs"):  # which need no folders
        system.create_dir(os.path.dirname(path))
    with system.open_output_stream(draft, compression=None) as file:
        yield file
    check_fences(uri)
    try:
        system.move(draft, path)
    except pa.ArrowNotImplementedError:  # Azure renames only in a hierarchical namespace
        system.copy_file(draft, path)
        system.delete_file(draft)


def write(uri: str, content: bytes, durable: bool = True) -> None:
    with writing(uri, durable) as file:
        file.write(content)


def write_json(uri: str, content: Any, durable: bool = True) -> None:
    write(uri, (json.dumps(content, indent=1, allow_nan=False) + "\n").encode(), durable)


def copy(source: str, target: str, names: Container[str] | None = None) -> None:
    """Copies a folder's files, or those with these `names`, into another."""

    def copy_file(file: File) -> None:
        name = file.uri.removeprefix(source)
        if names is not None and name.lstrip("/") not in names:
            return
        with Source(file.uri) as opened, writing(target + name, durable=False) as out:
            for block in opened.blocks():
                out.write(block)

    list(ahead(copy_file, descendants(source), _COPIES_AT_ONCE))


def remove(uri: str) -> None:
    """Deletes a file or a folder, if it is there."""
    info = stat(uri)
    check_fences(uri)
    with contextlib.suppress(FileNotFoundError), store_errors("delete", uri):
        system, path = resolve(uri)
        if info.is_file:
            system.delete_file(path)
        elif info.type == fs.FileType.Directory:
            system.delete_dir(path)
