"""Files on a disk or in an object store, named by path or URI.

A failure that may pass raises `StoreError`, once the store's client has used up its own retries.
"""

from ctrdist.storage.fences import Fence, Fenced, check_fences, fenced, fences_around
from ctrdist.storage.files import (
    copy,
    read,
    read_json,
    remove,
    write,
    write_json,
    writing,
)
from ctrdist.storage.listing import File, children, exists, find, is_folder
from ctrdist.storage.places import absolute, is_local, real, store_errors
from ctrdist.storage.source import Source, decoding
from ctrdist.storage.versions import Version, read_version, remove_version, replace_version

__all__ = [
    "Fence", "Fenced", "File", "Source", "Version", "absolute", "check_fences", "children", "copy",
    "decoding", "exists", "fenced", "fences_around", "find", "is_folder", "is_local", "read",
    "read_json", "read_version", "real", "remove", "remove_version", "replace_version",
    "store_errors", "write", "write_json", "writing",
]  # fmt: skip
