"""`ctrdist export`."""

import contextlib
import functools
from typing import TYPE_CHECKING, Literal

from ctrdist import storage
from ctrdist.api.arguments import Place
from ctrdist.base.console import discard, log
from ctrdist.errors import JobError
from ctrdist.storage import outputs

if TYPE_CHECKING:
    from ctrdist.formats.frames import Rows


def export(
    run: Place,
    bundle: Place,
    dtype: Literal["fp32", "fp16", "int8"] | None = None,
    onnx: bool = False,
    overwrite: bool = False,
    since: Place | None = None,
    calibrate: "Rows | None" = None,
) -> int:
    """Exports a run's checkpoint as a bundle for serving. Returns its size in bytes.

    With `since`, an earlier bundle, it writes a delta for `patch`, with that bundle's `dtype` and
    calibration.
    With `calibrate`, held-out rows, the scores are corrected to match those rows' labels.
    """
    from ctrdist.analysis.calibration import fit_calibration
    from ctrdist.checkpoint.load import use_outcome
    from ctrdist.daily.calibration import carried_calibration, check_not_trained_on
    from ctrdist.daily.source import folder_of
    from ctrdist.export.delta import write_delta
    from ctrdist.export.write import write_bundle
    from ctrdist.score.index import tuned_index

    source = storage.absolute(run)
    target = outputs.place_for(bundle, overwrite)
    checkpoint = use_outcome(source, lambda outcome: outcome, discard)
    index = None
    if checkpoint.origin.job.retrieval:
        if onnx or _is_given(calibrate):
            raise JobError("--onnx and --calibrate are for rankers, and this is a retrieval model")
        index = functools.partial(tuned_index, folder_of(checkpoint).typical_users, log)
    with contextlib.ExitStack() as stack:
        fit = None
        if _is_given(calibrate):
            files = _files_of(calibrate, source, stack)
            check_not_trained_on(source, files)
            fit = functools.partial(fit_calibration, rows=files)
        if not since:
            return write_bundle(source, target, dtype or "fp32", onnx, log, fit, index)
        base = storage.absolute(since)
        carried = None if fit else carried_calibration(source, base, log)
        return write_delta(source, target, base, dtype, onnx, log, fit, carried, index)


def _is_given(rows: "Rows | None") -> bool:
    """An empty path, or an empty list of them, names no rows. A frame has no truth value."""
    if isinstance(rows, str | list | tuple):
        return bool(rows)
    return rows is not None


def _files_of(rows: "Rows", run: str, stack: contextlib.ExitStack) -> list[str]:
    """Rows in memory become files that last as long as `stack`."""
    from ctrdist.api import stored_rows
    from ctrdist.checkpoint.load import use_outcome
    from ctrdist.daily.source import folder_of
    from ctrdist.features.encoder import Encoder
    from ctrdist.formats.frames import paths_in
    from ctrdist.side.files import SideFolder
    from ctrdist.side.filling import scoring_columns

    paths = paths_in(rows)
    if paths:
        return paths
    checkpoint = use_outcome(run, lambda outcome: outcome, discard)
    job = checkpoint.origin.job
    of_model = scoring_columns(Encoder(job, {}), SideFolder(folder_of(checkpoint).side).specs(job))
    labels = [task.label for task in job.all_tasks]
    columns = stored_rows.columns_to_score(of_model, rows, labels, optional=job.data.weight)
    return stack.enter_context(stored_rows.temporary_folder()).files_of(rows, columns)
