"""Moves a new bundle into place. Of what is there, only an old bundle's own files are replaced."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from ctrdist import storage
from ctrdist.bundle.format import DELTA_MANIFEST, MANIFEST, read_delta_manifest, read_manifest
from ctrdist.errors import JobError

_OWN_NAME = re.compile(r"(head|encoder|table-\d+-\d+)\.safetensors")
_READERS: dict[str, Callable[[str], Any]] = {
    MANIFEST: read_manifest,
    DELTA_MANIFEST: read_delta_manifest,
}
_SEAL = re.compile(rb'\{\s*"version": \d+,\s*"sha256"')


@contextlib.contextmanager
def publishing(target: str, manifest: str = MANIFEST) -> Iterator[str]:
    """Yields a local folder to build a bundle in. If the block succeeds, it becomes `target`.

    With a delta's `manifest`, the same holds for a delta.
    """
    old, target = _own_files(target, manifest), storage.real(target)
    beside = None
    if storage.is_local(target):  # on the same file system, so that files move by renaming
        os.makedirs(
            beside := target if os.path.isdir(target) else os.path.dirname(target), exist_ok=True
        )
    with tempfile.TemporaryDirectory(prefix=".export-", dir=beside) as scratch:
        yield (draft := f"{scratch}/new")
        new = _READERS[manifest](draft).files
        for name in new.keys() - old:
            if storage.exists(f"{target}/{name}"):
                raise JobError(
                    f"{target}/{name} is not the old bundle's, so it is kept; move it away"
                )
        _move(draft, target, list(new), manifest)
    for name in old - new.keys():
        storage.remove(f"{target}/{name}")
    if any(name.startswith("onnx/") for name in old) and not storage.children(f"{target}/onnx"):
        storage.remove(f"{target}/onnx")


def _own_files(target: str, manifest: str) -> set[str]:
    """The files of the bundle at `target`, without its manifest."""
    if not storage.exists(target):
        return set()
    foreign = JobError(
        f"{target} is no {manifest.partition('.')[0]}, so it is not replaced; name another place"
    )
    if not storage.is_folder(target):
        raise foreign
    # By name too, as an export that was cut short leaves files that no manifest lists.
    own = {name for name in storage.children(target) if _OWN_NAME.fullmatch(name)}
    if not storage.exists(f"{target}/{manifest}"):
        if storage.find(target):
            raise foreign
        return set()
    try:
        return own | set(_READERS[manifest](target).files)
    except JobError:
        if not _SEAL.match(storage.read(f"{target}/{manifest}")):
            raise foreign from None
        return own


def _move(draft: str, target: str, names: list[str], manifest: str) -> None:
    """The manifest moves last. Until then, its checksums keep a mix of files from being served."""
    if not storage.is_local(target):
        content = storage.read(f"{draft}/{manifest}")
        storage.remove(f"{draft}/{manifest}")
        storage.copy(draft, target)
        storage.write(f"{target}/{manifest}", content)
    elif os.path.isdir(target):
        for name in (*names, manifest):
            os.makedirs(os.path.dirname(f"{target}/{name}"), exist_ok=True)
            os.replace(f"{draft}/{name}", f"{target}/{name}")
    else:
        os.rename(draft, target)
