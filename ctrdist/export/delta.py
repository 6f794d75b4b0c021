"""A delta: the head, and the rows in which a bundle's other arrays differ from an earlier one's.

For each array NAME, a file of a delta holds `NAME/length`, the changed rows as `NAME/rows`, and
their places as `NAME/gaps`, each counted from the one before.
"""

import hashlib
from collections.abc import Callable

import numpy as np
import safetensors.numpy
import safetensors.torch
from torch import Tensor

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.checkpoint.load import use_outcome
from ctrdist.checkpoint.stored import Checkpoint
from ctrdist.errors import Damaged, JobError
from ctrdist.export import format as stored
from ctrdist.export.format import Arrays, BundleManifest, DeltaManifest
from ctrdist.export.publish import publishing
from ctrdist.export.read import mapped_files
from ctrdist.export.write import as_bundle, files_of, finish, manifest_of
from ctrdist.features.vocabulary import VOCABULARY_PARTS, Vocabulary, tables_in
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
) -> int:
    """Returns the delta's bytes. With `onnx`, the patched bundle will have an ONNX model.

    Unless it is to `calibrate`, that bundle gets the `carried` calibration.
    """
    base = stored.read_manifest(since)
    if dtype not in (None, base.dtype):
        raise JobError(f"{since} is in {base.dtype}, so a delta from it can't be in {dtype}")

    def write(checkpoint: Checkpoint) -> int:
        manifest, files = manifest_of(run, checkpoint, base.dtype), {}
        manifest.calibration = carried
        if calibrate:
            with as_bundle(checkpoint.uri, log, base.dtype) as whole:
                manifest.calibration = calibrate(whole)
        old = _counterparts(since, base, manifest)
        with publishing(target, stored.DELTA_MANIFEST) as draft:
            for name, tensors in files_of(checkpoint, manifest):
                manifest.files[name] = _signature(content := safetensors.torch.save(tensors))
                if name != stored.HEAD:
                    new = _comparable(name, tensors)
                    content = safetensors.numpy.save(_changes(old.get(name, {}), new))
                storage.write(f"{draft}/{name}", content)
                files[name] = _signature(content)
            delta = DeltaManifest(
                base=stored.identity(base),
                base_name=base.job.run_dir,
                bundle=manifest,
                files=files,
                onnx=onnx,
            )
            write_sealed(f"{draft}/{stored.DELTA_MANIFEST}", delta, DELTA)
        return sum(size for size, _ in files.values())

    return use_outcome(run, write, log)


def patch(bundle: str, delta: str, target: str) -> int:
    """Writes the very files that a full export would. Returns the new bundle's bytes."""
    base, manifest = stored.read_manifest(bundle), stored.read_delta_manifest(delta)
    if stored.identity(base) != manifest.base:
        raise JobError(
            f"{delta} applies to another bundle than {bundle}: to the {manifest.bundle.dtype} one "
            f"that it was exported `--since`, of the run {manifest.base_name}"
        )
    old = _counterparts(bundle, base, manifest.bundle)
    with publishing(target) as draft:
        for name, tensors in mapped_files(delta, manifest.files, f"the delta {delta}").items():
            if name == stored.HEAD:
                content = safetensors.torch.save(tensors)
            else:
                new = _changed(old.get(name, {}), {key: t.numpy() for key, t in tensors.items()})
                content = safetensors.numpy.save(_as_fitted(new) if name == stored.ENCODER else new)
            if _signature(content) != manifest.bundle.files[name]:
                raise Damaged(f"{delta} does not give the {name} that it was made from")
            storage.write(f"{draft}/{name}", content)
        had_onnx = any(name.startswith("onnx/") for name in base.files)
        return finish(draft, manifest.bundle, manifest.onnx or had_onnx)


def _counterparts(uri: str, base: BundleManifest, new: BundleManifest) -> dict[str, Arrays]:
    """The base's arrays, by the name of the new bundle's file. Added tables renumber the files."""
    files, names = (
        mapped_files(uri, base.files, f"the bundle {uri}"),
        {stored.ENCODER: stored.ENCODER},
    )
    for table, own in new.shard_files.items():
        names |= zip(own, base.shard_files.get(table, ()), strict=False)
    return {name: _comparable(name, files[old]) for name, old in names.items()}


def _comparable(file: str, tensors: dict[str, Tensor]) -> Arrays:
    """One new key shifts a sorted vocabulary, so it is compared as the key of each row."""
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    if file != stored.ENCODER:
        return arrays
    rest = {name: x for name, x in arrays.items() if not name.startswith(VOCABULARY_PARTS)}
    return rest | {
        f"vocabulary/{t}": Vocabulary.of(arrays, t).row_keys() for t in tables_in(arrays)
    }


def _as_fitted(arrays: Arrays) -> Arrays:
    for table in tables_in(arrays):
        arrays |= Vocabulary.from_row_keys(arrays[f"vocabulary/{table}"]).fitted(table)
    return arrays


def _changes(old: Arrays, new: Arrays) -> Arrays:
    found = {}
    for name, array in new.items():
        before, differs = _shared_rows(old.get(name), array, len(array)), np.ones(len(array), bool)
        bits = f"u{array.itemsize}"  # so that −0 differs from 0
        unequal = before.view(bits) != array[: len(before)].view(bits)
        differs[: len(before)] = unequal.any(tuple(range(1, array.ndim)))
        gaps = np.diff(np.flatnonzero(differs), prepend=0)
        found[f"{name}/gaps"] = gaps.astype(np.min_scalar_type(gaps.max(initial=0)))
        found |= {f"{name}/rows": array[differs], f"{name}/length": np.array([len(array)])}
    return found


def _changed(old: Arrays, changes: Arrays) -> Arrays:
    new = {}
    for name in {key.rpartition("/")[0] for key in changes}:
        gaps, rows, (length,) = (changes[f"{name}/{part}"] for part in ("gaps", "rows", "length"))
        new[name] = array = np.zeros((length, *rows.shape[1:]), rows.dtype)
        before = _shared_rows(old.get(name), rows, length)
        array[: len(before)] = before
        array[gaps.cumsum(dtype=np.int64)] = rows
    return new


def _shared_rows(old: np.ndarray | None, like: np.ndarray, length: int) -> np.ndarray:
    fits = old is not None and (old.dtype, old.shape[1:]) == (like.dtype, like.shape[1:])
    return old[:length] if old is not None and fits else like[:0]


def _signature(content: bytes) -> tuple[int, str]:
    return len(content), hashlib.sha256(content).hexdigest()
