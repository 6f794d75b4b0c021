"""A checkpoint becomes a bundle, one file at a time."""

import contextlib
import tempfile
import typing
from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.checkpoint.load import use_outcome
from ctrdist.checkpoint.progress import skipped_too_many
from ctrdist.checkpoint.stored import Checkpoint
from ctrdist.errors import Diverged, JobError, suggestion
from ctrdist.export import format as bundle
from ctrdist.export.publish import publishing
from ctrdist.export.read import open_bundle
from ctrdist.side.files import SideFolder, file_name
from ctrdist.stored.baseline import Baseline
from ctrdist.stored.formats import BUNDLE
from ctrdist.stored.run_folder import RunFolder
from ctrdist.stored.seal import write_sealed
from ctrdist.tables.slices import Part

TABLE_FILE_BYTES = 2**27
"""The most that one of a table's files holds, in fp32."""


def write_bundle(
    run: str,
    target: str,
    dtype: bundle.Dtype,
    onnx: bool,
    log: Logger,
    calibrate: Callable[[str], bundle.Calibration] | None = None,
    make_index: Callable[[str], bundle.Arrays] | None = None,
) -> int:
    """Builds the bundle in a temporary folder, and moves it into place. Returns its bytes.

    `calibrate` and `make_index` get the folder of the bundle as it is before them.
    """
    dtypes = typing.get_args(bundle.Dtype)
    if dtype not in dtypes:
        raise JobError(f"no dtype {dtype!r}; {suggestion(dtype, dtypes)}")

    def write(checkpoint: Checkpoint) -> int:
        manifest = manifest_of(run, checkpoint, dtype)
        with publishing(target) as draft:
            for name, tensors in files_of(checkpoint, manifest):
                storage.write(f"{draft}/{name}", safetensors.torch.save(tensors))
            if calibrate:
                _seal(draft, manifest)
                manifest.calibration = calibrate(draft)
            if make_index:
                _seal(draft, manifest)
                if index := make_index(draft):
                    storage.write(f"{draft}/{bundle.INDEX}", safetensors.numpy.save(index))
            return finish(draft, manifest, onnx)

    return use_outcome(run, write, log)


@contextlib.contextmanager
def as_bundle(source: str, log: Logger, dtype: bundle.Dtype = "fp32") -> Iterator[str]:
    """Yields `source` if it is a bundle. A run is first exported to a temporary bundle."""
    if bundle.is_bundle(source):
        yield source
        return
    with tempfile.TemporaryDirectory() as scratch:
        write_bundle(source, f"{scratch}/bundle", dtype, False, log)
        yield f"{scratch}/bundle"


def _check_skipped(run: str, checkpoint: Checkpoint) -> None:
    job = checkpoint.origin.job
    totals = checkpoint.totals()
    trained = int(totals.trained_rows)
    skipped = int(totals.skipped_rows)
    is_finished = checkpoint.progress.finished(job, checkpoint.origin.epoch_steps)
    if is_finished and skipped_too_many(job, trained, skipped, trained + skipped):
        raise Diverged(
            f"the run {run} skipped {skipped / (trained + skipped):.0%} of its rows, as their loss "
            f"was not finite. To export it all the same, name {checkpoint.uri}"
        )


def manifest_of(run: str, checkpoint: Checkpoint, dtype: bundle.Dtype) -> bundle.BundleManifest:
    """A checkpoint's bundle manifest, with no files listed yet."""
    if checkpoint.uri != run:
        _check_skipped(run, checkpoint)
    origin = checkpoint.origin
    tables = {}
    for name, width in origin.widths.items():
        rows = checkpoint.tensors[Part.TABLES.tensor(name)].rows
        shard_rows = TABLE_FILE_BYTES // (4 * width)
        tables[name] = bundle.TableShape(rows=rows, width=width, shard_rows=shard_rows)
    folder = RunFolder.of_checkpoint(checkpoint.uri)
    return bundle.BundleManifest(
        job=origin.job,
        step=checkpoint.progress.step,
        dtype=dtype,
        tables=tables,
        files={},
        shares=origin.shares,
        side=SideFolder(folder.side).specs(origin.job),
        baseline=Baseline.read(folder.baseline),
    )


def files_of(
    checkpoint: Checkpoint, manifest: bundle.BundleManifest
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """The name and tensors of each file, one at a time."""
    broken = Diverged(f"{checkpoint.uri} holds weights that are not finite")
    head = checkpoint.part(Part.NETWORK)
    if any(tensor.isnan().any() for tensor in head.values()):  # a mask may well hold infinities
        raise broken
    yield bundle.HEAD, head
    fitted = checkpoint.part(Part.ENCODER).items()
    yield (
        bundle.ENCODER,
        {name: tensor for name, tensor in fitted if not name.startswith("history/")},
    )
    for name, table in manifest.tables.items():
        for file, start in zip(manifest.table_files[name], table.starts, strict=True):
            block = torch.empty(min(table.shard_rows, table.rows - start), table.width)
            checkpoint.read_into(Part.TABLES.tensor(name), block, start)
            if not all(extreme.isfinite() for extreme in block.aminmax()):
                raise broken
            arrays = bundle.packed(block.numpy(), manifest.dtype).items()
            yield file, {key: torch.from_numpy(array) for key, array in arrays}
    side = SideFolder(RunFolder.of_checkpoint(checkpoint.uri).side)
    for number, spec in enumerate(manifest.side):
        for part in range(len(spec.checksums)):
            buffers = side.buffers(number, spec, part).items()
            yield file_name(number, part), {key: torch.tensor(array) for key, array in buffers}


def finish(draft: str, manifest: bundle.BundleManifest, onnx: bool) -> int:
    """Adds the manifest and any ONNX model to a bundle's other files. Returns its bytes."""
    _seal(draft, manifest)
    if onnx:
        from ctrdist.export.onnx import write_onnx

        write_onnx(open_bundle(draft, verify=False), f"{draft}/{bundle.ONNX_FOLDER}")
        _seal(draft, manifest)
    return bundle.total_bytes(manifest.files)


def _seal(folder: str, manifest: bundle.BundleManifest) -> None:
    for file in storage.find(folder):
        name = str(Path(file.uri).relative_to(folder))
        if name != bundle.MANIFEST and name not in manifest.files:
            manifest.files[name] = bundle.signature(file.uri)
    manifest.files = dict(sorted(manifest.files.items()))
    write_sealed(f"{folder}/{bundle.MANIFEST}", manifest, BUNDLE)
