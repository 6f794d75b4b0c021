"""Which files there are: in a folder, or under a glob."""

import glob
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from pyarrow import fs

from ctrdist.base.threads import REQUESTS, ahead
from ctrdist.storage import s3
from ctrdist.storage.places import absolute, resolve, store_errors


@dataclass(frozen=True)
class File:
    uri: str
    size: int
    modified: int


def exists(uri: str) -> bool:
    return bool(stat(uri).type != fs.FileType.NotFound)


def is_folder(uri: str) -> bool:
    return bool(stat(uri).type == fs.FileType.Directory)


def stat(uri: str) -> fs.FileInfo:
    with store_errors("find", uri):
        system, path = resolve(uri)
        return system.get_file_info(path)


def children(uri: str) -> list[str]:
    """The names in a folder, which need not exist."""
    return sorted(info.base_name for info in _listed(uri))


def descendants(folder: str) -> list[File]:
    """Every file below a folder, hidden ones too."""
    with store_errors("list", folder):
        path = resolve(folder)[1].rstrip("/")
    infos = [info for info in _listed(folder, recursive=True) if info.is_file]
    return [_file(folder + info.path.removeprefix(path), info) for info in infos]


def find(pattern: str) -> list[File]:
    """The files that a file, folder or glob names, in natural order (day_2 before day_10).

    Below a folder, markers such as `_SUCCESS` are passed over.
    """
    uri = absolute(pattern)
    info = stat(uri)
    if info.type != fs.FileType.NotFound:
        return sorted(_matching(uri, info, []), key=_natural_order)
    parts = uri.split("/")
    literal = list(itertools.takewhile(lambda part: not glob.has_magic(part), parts))
    if literal == parts:
        return []
    root = "/".join(literal)
    return sorted(_matching(root, stat(root or "/"), parts[len(literal) :]), key=_natural_order)


def would_find(pattern: str, uri: str) -> bool:
    """Whether `find(pattern)` would list the file `uri`, if it were there."""
    parts = uri.split("/")
    wanted = absolute(pattern).split("/")
    while parts and wanted and parts[0] == wanted[0]:
        del parts[0], wanted[0]
    return _matches(parts, wanted)


def _natural_order(file: File) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), file.uri)


def _matching(uri: str, info: fs.FileInfo, pattern: Sequence[str]) -> list[File]:
    if info.is_file:
        return [_file(uri, info)] if _matches([], pattern) else []
    return _below(uri, pattern) if info.type == fs.FileType.Directory else []


def _below(folder: str, pattern: Sequence[str]) -> list[File]:
    """Goes down one level at a time, so that it lists nothing that can't match."""
    if not pattern or pattern[0] == "**":
        return [
            file
            for file in descendants(folder)
            if _matches(file.uri.removeprefix(f"{folder}/").split("/"), pattern)
        ]

    def matching_in(info: fs.FileInfo) -> list[File]:
        return _matching(f"{folder}/{info.base_name}", info, pattern[1:])

    prefix = re.split(r"[*?[]", pattern[0])[0]
    entries = [info for info in _listed(folder, prefix) if _matches([info.base_name], pattern[:1])]
    return list(itertools.chain.from_iterable(ahead(matching_in, entries, REQUESTS)))


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not pattern:
        return not any(map(_is_marker, parts))
    if pattern[0] == "**":
        return any(_matches(parts[i:], pattern[1:]) for i in range(len(parts) + 1))
    if not parts or _is_marker(parts[0]):
        return False
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _is_marker(name: str) -> bool:
    """Spark's rule, under which `_day=3` is a partition like any other."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _listed(folder: str, prefix: str = "", recursive: bool = False) -> Iterable[fs.FileInfo]:
    """A folder's entries. S3 lists only those that start with `prefix`; others ignore it."""
    with store_errors("list", folder):
        if prefix and s3.names(folder):
            return list(s3.entries(folder, prefix))
        system, path = resolve(folder or "/")
        selector = fs.FileSelector(path, allow_not_found=True, recursive=recursive)
        try:
            return list(system.get_file_info(selector))
        except FileNotFoundError:  # Arrow raises if the folder is made while it looks for it.
            return list(system.get_file_info(selector))


def _file(uri: str, info: fs.FileInfo) -> File:
    return File(uri, info.size, info.mtime_ns or 0)
