"""Changing a small file only if nobody else has changed it since it was read.

Only S3 can promise that. Other stores, and those that speak S3 but have no conditional requests,
change the file whatever it holds.
"""

from typing import NamedTuple

from ctrdist.storage import files, s3
from ctrdist.storage.places import store_errors


class Version(NamedTuple):
    content: bytes
    tag: str | None
    """S3's ETag."""


def read_version(uri: str) -> Version | None:
    """None if there is no such file."""
    try:
        if not s3.names(uri):
            return Version(files.read(uri), None)
        with store_errors("read", uri):
            stored = s3.read_tagged(uri)
            return Version(stored.content, stored.etag)
    except FileNotFoundError:
        return None


def replace_version(uri: str, old: Version | None, content: bytes) -> None:
    """Writes nothing if the file is no longer `old`, where None stands for no file.

    Read the file to learn who won. The store's answer can't tell: a write whose answer was lost is
    sent again, and is then refused because it has succeeded.
    """
    if not s3.names(uri):
        files.write(uri, content)
        return
    with store_errors("write", uri):
        s3.write_if(uri, old.tag if old else None, content)


def remove_version(uri: str, old: Version) -> None:
    """Deletes nothing if the file is no longer `old`."""
    if old.tag is None:
        files.remove(uri)
        return
    with store_errors("delete", uri):
        s3.remove_if(uri, old.tag)
