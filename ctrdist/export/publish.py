"""Moves a new bundle into place. Of what is there, only an old bundle's own files are replaced."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator

from pydantic import TypeAdapter, ValidationError

from ctrdist import storage
from ctrdist.errors import Damaged, JobError
from ctrdist.export.format import (
    DELTA_MANIFEST,
    MANIFEST,
    ONNX_FOLDER,
    FileName,
    is_onnx,
    read_delta_manifest,
    read_manifest,
)
from ctrdist.export.scratch import remove_dead, scratch_folder

_EXPORTED_NAME = re.compile(r"(head|encoder|index|(table|side)-\d+-\d+)\.safetensors")
_SEAL = re.compile(rb'\{\s*"version": \d+,\s*"sha256"')
"""How a manifest from ctrdist begins, even a damaged one."""
_UNFINISHED = ".unfinished-{manifest}"
"""While files move, this file in the target lists the old and the new ones. After a kill, it tells
the next export that they are ctrdist's, even if no manifest lists them."""
_FILE_NAMES = TypeAdapter(list[FileName])


@contextlib.contextmanager
def publishing(target: str, manifest: str = MANIFEST) -> Iterator[str]:
    """Yields a local folder to build a bundle in. If the block succeeds, it becomes `target`.

    With a delta's `manifest`, the same holds for a delta.
    """
    old = _replaceable_files(target, manifest)
    target = storage.real(target)
    if storage.is_local(target):  # on the same file system, so that files move by renaming
        remove_dead(target)
        remove_dead(os.path.dirname(target))
        parent = target if os.path.isdir(target) else os.path.dirname(target)
    else:
        parent = tempfile.gettempdir()
        remove_dead(parent)
    with scratch_folder(parent) as scratch:
        draft = f"{scratch}/new"
        yield draft
        new = _listed_files(draft, manifest)
        if storage.is_local(target) and not os.path.isdir(target):
            os.rename(draft, target)
        else:
            _replace_files(draft, target, old, new, manifest)


def _replace_files(draft: str, target: str, old: set[str], new: set[str], manifest: str) -> None:
    """The manifest moves last. Until then, its checksums keep a mix of files from being served."""
    taken = [name for name in sorted(new - old) if storage.exists(f"{target}/{name}")]
    if taken:
        raise JobError(f"{target}/{taken[0]} is not the old bundle's, so it is kept; move it away")
    unfinished = _UNFINISHED.format(manifest=manifest)
    storage.write_json(f"{draft}/{unfinished}", sorted(old | new))
    _move(draft, target, [unfinished])
    _move(draft, target, sorted(new))
    _move(draft, target, [manifest])
    for name in old - new:
        storage.remove(f"{target}/{name}")
    onnx_folder = f"{target}/{ONNX_FOLDER}"
    if any(map(is_onnx, old)) and not storage.children(onnx_folder):
        storage.remove(onnx_folder)
    storage.remove(f"{target}/{unfinished}")


def _replaceable_files(target: str, manifest: str) -> set[str]:
    """The files of the bundle at `target` and of an unfinished export, without the manifest."""
    if not storage.exists(target):
        return set()
    kind = "delta" if manifest == DELTA_MANIFEST else "bundle"
    foreign = JobError(f"{target} is no {kind}, so it is not replaced; name another place")
    if not storage.is_folder(target):
        raise foreign
    unfinished = _unfinished_files(target, manifest)
    if not storage.exists(f"{target}/{manifest}"):
        if not unfinished and storage.find(target):
            raise foreign
        return unfinished
    # By name too, as a damaged manifest lists nothing.
    exported = unfinished | {
        name for name in storage.children(target) if _EXPORTED_NAME.fullmatch(name)
    }
    try:
        return exported | _listed_files(target, manifest)
    except JobError:
        if not _SEAL.match(storage.read(f"{target}/{manifest}")):
            raise foreign from None
        return exported


def _listed_files(folder: str, manifest: str) -> set[str]:
    if manifest == DELTA_MANIFEST:
        return set(read_delta_manifest(folder).files)
    return set(read_manifest(folder).files)


def _unfinished_files(target: str, manifest: str) -> set[str]:
    uri = f"{target}/{_UNFINISHED.format(manifest=manifest)}"
    try:
        return set(_FILE_NAMES.validate_json(storage.read(uri)))
    except FileNotFoundError:
        return set()
    except ValidationError:
        raise Damaged(f"{uri} is damaged; delete it, or name another place") from None


def _move(draft: str, target: str, names: list[str]) -> None:
    if not storage.is_local(target):
        storage.copy(draft, target, names)
        return
    for name in names:
        os.makedirs(os.path.dirname(f"{target}/{name}"), exist_ok=True)
        os.replace(f"{draft}/{name}", f"{target}/{name}")
