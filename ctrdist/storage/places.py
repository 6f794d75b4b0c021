"""From a path or a URI to Arrow's file system for it, and what that file system's errors mean."""

import contextlib
import errno
import functools
import os
import posixpath
from collections.abc import Iterator

import pyarrow as pa
from pyarrow import fs

from ctrdist.errors import JobError, StoreError
from ctrdist.storage import s3
from ctrdist.storage.fences import Fenced

PERMANENT = {
    errno.EACCES, errno.EDQUOT, errno.EEXIST, errno.EFBIG, errno.EISDIR, errno.ELOOP,
    errno.ENAMETOOLONG, errno.ENOSPC, errno.ENOTDIR, errno.ENOTSUP, errno.EPERM, errno.EROFS,
}  # fmt: skip
"""Failures that trying again won't change."""


def is_local(uri: str) -> bool:
    return "://" not in uri


def absolute(uri: str | os.PathLike[str]) -> str:
    """A name that means the same in a process with another working directory."""
    if not isinstance(uri, str | os.PathLike):
        raise JobError(f"a path or a URI is needed, not a value of the type {type(uri).__name__}")
    uri = os.fspath(uri).removeprefix("file://")
    return os.path.abspath(os.path.expanduser(uri)) if is_local(uri) else uri.rstrip("/")


def real(uri: str) -> str:
    """The place that a name leads to, through any symbolic links."""
    return os.path.realpath(uri) if is_local(uri) else uri


def resolve(uri: str) -> tuple[fs.FileSystem, str]:
    """Only the scheme and the host are parsed as a URI, as a key or a glob may hold `?` or `%`."""
    if is_local(uri):
        return fs.LocalFileSystem(), absolute(uri)
    scheme, _, rest = uri.partition("://")
    host, _, path = rest.partition("/")
    if s3.names(uri):
        return s3.file_system(host), rest
    system, root = _from_uri(f"{scheme}://{host}/")
    return system, posixpath.join(root, path).rstrip("/") or root


@functools.cache
def _from_uri(uri: str) -> tuple[fs.FileSystem, str]:
    try:
        return fs.FileSystem.from_uri(uri)
    except (pa.ArrowException, OSError, ValueError, ImportError) as error:
        raise JobError(f"Arrow can't open the store {uri}: {error}") from None


@contextlib.contextmanager
def store_errors(verb: str, uri: str) -> Iterator[None]:
    """Adds the file's name to an I/O error, and makes it a `StoreError` unless it is permanent."""
    try:
        yield
    except (FileNotFoundError, StoreError, Fenced):
        raise
    except OSError as error:
        kind = OSError if error.errno in PERMANENT else StoreError
        raise kind(f"can't {verb} {uri}: {error.strerror or error}") from error
