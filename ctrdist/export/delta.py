"""A delta: the head, and the rows in which a bundle's other arrays differ from an earlier one's.

For each array NAME, a file of a delta holds `NAME/length`, the changed rows as `NAME/rows`, and
their places as `NAME/gaps`, each counted from the one before. For side tables and histories, see
`side.changes`.
"""

import itertools
from collections.abc import Callable

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.checkpoint.load import use_outcome
from ctrdist.checkpoint.stored import Checkpoint
from ctrdist.errors import Damaged, JobError
from ctrdist.export import format as stored
from ctrdist.export.format import Arrays, BundleManifest, DeltaManifest
from ctrdist.export.publish import publishing
from ctrdist.export.read import as_arrays, mapped_files, side_tables
from ctrdist.export.write import as_bundle, files_of, finish, manifest_of
from ctrdist.features.vocabulary import VOCABULARY_PARTS, Vocabulary, tables_in
from ctrdist.side.changes import SideChanges
from ctrdist.stored.formats import DELTA
from ctrdist.stored.seal import write_sealed


def write_delta(
    run: str,
    target: str,
    since: str,
    dtype: str | None,
    onnx: bool,
    log: Logger,
    calibrate: Callable[[str], stored.Calibration] | None,
    carried: stored.Calibration | None = None,
    make_index: Callable[[str], Arrays] | None = None,
) -> int:
    """Returns the delta's bytes. With `onnx`, the patched bundle will have an ONNX model.

    Unless it is to `calibrate`, that bundle gets the `carried` calibration.
    """
    base = stored.read_manifest(since)
    if dtype not in (None, base.dtype):
        raise JobError(f"{since} is in {base.dtype}, so a delta from it can't be in {dtype}")

    def write(checkpoint: Checkpoint) -> int:
        manifest = manifest_of(run, checkpoint, base.dtype)
        manifest.calibration = carried
        if calibrate:
            with as_bundle(checkpoint.uri, log, base.dtype) as whole:
                manifest.calibration = calibrate(whole)
        index_file = []
        if make_index:
            with as_bundle(checkpoint.uri, log, base.dtype) as whole:
                index = {name: torch.tensor(array) for name, array in make_index(whole).items()}
            index_file = [(stored.INDEX, index)] if index else []
        old, side = _counterparts(since, base, manifest)
        files: stored.FileList = {}
        with publishing(target, stored.DELTA_MANIFEST) as draft:
            for name, tensors in itertools.chain(files_of(checkpoint, manifest), index_file):
                content = safetensors.torch.save(tensors)
                manifest.files[name] = stored.content_signature(content)
                if name in side.files:
                    content = safetensors.numpy.save(side.changes(name, as_arrays(tensors)))
                elif name != stored.HEAD:
                    new = _comparable(name, tensors)
                    content = safetensors.numpy.save(_changes(old.get(name, {}), new))
                storage.write(f"{draft}/{name}", content)
                files[name] = stored.content_signature(content)
            delta = DeltaManifest(
                base=stored.identity(base),
                base_name=base.job.run_dir,
                bundle=manifest,
                files=files,
                onnx=onnx,
            )
            write_sealed(f"{draft}/{stored.DELTA_MANIFEST}", delta, DELTA)
        return stored.total_bytes(files)

    return use_outcome(run, write, log)


def patch(bundle: str, delta: str, target: str) -> int:
    """Writes the very files that a full export would. Returns the new bundle's bytes."""
    base = stored.read_manifest(bundle)
    manifest = stored.read_delta_manifest(delta)
    if stored.identity(base) != manifest.base:
        raise JobError(
            f"{delta} applies to another bundle than {bundle}: to the {manifest.bundle.dtype} one "
            f"that it was exported `--since`, of the run {manifest.base_name}"
        )
    old, side = _counterparts(bundle, base, manifest.bundle)
    with publishing(target) as draft:
        for name, tensors in mapped_files(delta, manifest.files, f"the delta {delta}").items():
            if name == stored.HEAD:
                content = safetensors.torch.save(tensors)
            elif name in side.files:
                content = safetensors.numpy.save(side.patched(name, as_arrays(tensors)))
            else:
                new = _patched(old.get(name, {}), as_arrays(tensors))
                content = safetensors.numpy.save(_as_fitted(new) if name == stored.ENCODER else new)
            if stored.content_signature(content) != manifest.bundle.files[name]:
                raise Damaged(f"{delta} does not give the {name} that it was made from")
            storage.write(f"{draft}/{name}", content)
        had_onnx = any(map(stored.is_onnx, base.files))
        return finish(draft, manifest.bundle, manifest.onnx or had_onnx)


def _counterparts(
    uri: str, base: BundleManifest, new: BundleManifest
) -> tuple[dict[str, Arrays], SideChanges]:
    """The base's arrays, by the name of the new bundle's file. Added tables renumber the files."""
    base_files = mapped_files(uri, base.files, f"the bundle {uri}")
    base_names = {stored.ENCODER: stored.ENCODER}
    for table, new_names in new.table_files.items():
        base_names |= zip(new_names, base.table_files.get(table, ()), strict=False)
    arrays = {name: _comparable(name, base_files[old]) for name, old in base_names.items()}
    return arrays, SideChanges(side_tables(base, base_files), new.side)


def _comparable(file: str, tensors: dict[str, Tensor]) -> Arrays:
    """One new key shifts a sorted vocabulary, so it is compared as the key of each row."""
    arrays = as_arrays(tensors)
    if file != stored.ENCODER:
        return arrays
    comparable = {
        name: array for name, array in arrays.items() if not name.startswith(VOCABULARY_PARTS)
    }
    for table in tables_in(arrays):
        comparable[f"vocabulary/{table}"] = Vocabulary.of(arrays, table).row_keys()
    return comparable


def _as_fitted(arrays: Arrays) -> Arrays:
    """Undoes `_comparable` for the encoder's arrays."""
    for table in tables_in(arrays):
        arrays |= Vocabulary.from_row_keys(arrays[f"vocabulary/{table}"]).fitted(table)
    return arrays


def _changes(old: Arrays, new: Arrays) -> Arrays:
    changes = {}
    for name, array in new.items():
        before = _old_rows(old.get(name), array, len(array))
        bits = f"u{array.itemsize}"  # so that −0 differs from 0
        unequal = before.view(bits) != array[: len(before)].view(bits)
        differs = np.ones(len(array), bool)
        differs[: len(before)] = unequal.any(axis=tuple(range(1, array.ndim)))
        gaps = np.diff(np.flatnonzero(differs), prepend=0)
        changes[f"{name}/gaps"] = gaps.astype(np.min_scalar_type(gaps.max(initial=0)))
        changes[f"{name}/rows"] = array[differs]
        changes[f"{name}/length"] = np.array([len(array)])
    return changes


def _patched(old: Arrays, changes: Arrays) -> Arrays:
    new = {}
    for name in {key.rpartition("/")[0] for key in changes}:
        rows = changes[f"{name}/rows"]
        places = changes[f"{name}/gaps"].cumsum(dtype=np.int64)
        length = changes[f"{name}/length"].item()
        before = _old_rows(old.get(name), rows, length)
        array = np.zeros((length, *rows.shape[1:]), rows.dtype)
        array[: len(before)] = before
        array[places] = rows
        new[name] = array
    return new


def _old_rows(old: np.ndarray | None, like: np.ndarray, length: int) -> np.ndarray:
    """Up to `length` rows of `old`, or no rows if it has another type or width than `like`."""
    if old is None or old.dtype != like.dtype or old.shape[1:] != like.shape[1:]:
        return like[:0]
    return old[:length]
