"""`ctrdist update`."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ctrdist import storage
from ctrdist.api.arguments import Column, Place, taken_job
from ctrdist.api.submit import submit
from ctrdist.api.train import run_training
from ctrdist.base.console import Logger, log
from ctrdist.config.load import overridden
from ctrdist.errors import JobError
from ctrdist.stored.run_folder import RunFolder

if TYPE_CHECKING:
    from ctrdist.formats.frames import Rows

_SECTIONS_WITH_COLUMNS = {"data", "features", "tasks"}


def update(
    run: Place,
    data: "Rows",
    new_run: Place,
    *overrides: str,
    address: str | None = None,
    accept: bool = False,
) -> dict[str, Any]:
    """Goes on from a run with new rows, in a new run folder. Returns `result.json`.

    It raises `JobError` if the rows look broken or the model gets worse, unless you `accept` that.
    With the `address` of Ray's dashboard, it runs as a job on that cluster.
    """
    source = storage.absolute(run)
    target = storage.absolute(new_run)
    return run_update(source, data, target, overrides, accept, on_signals=True, address=address)


def run_update(
    run: str,
    rows: "Rows",
    new_run: str,
    overrides: Sequence[str],
    accept: bool,
    on_signals: bool,
    address: str | None = None,
    join: "Mapping[Column, Rows] | None" = None,
) -> dict[str, Any]:
    """Rows in memory are kept in the new run's folder, where a resume finds them again."""
    from ctrdist.api import stored_rows
    from ctrdist.daily.job import update_job
    from ctrdist.daily.source import result_without_source
    from ctrdist.formats.frames import paths_in

    with contextlib.ExitStack() as stack:
        files = paths_in(rows)
        log_progress: Logger = log
        if join or not files:
            columns = None if files else _columns_read(run, rows, new_run, overrides)
            folder = stack.enter_context(stored_rows.folder_in(RunFolder(new_run)))
            files = folder.files_of(rows, columns)
            log_progress = folder.log
            if join:
                overrides = [*overrides, f"data.join={json.dumps(folder.side_files_of(join))}"]

        result = result_without_source(run, files, new_run)
        if result:
            log(f"The run in {new_run} is already finished.")
            return result
        job = update_job(run, files, new_run, overrides, accept)
        if address:
            submit(job, address=address)
            return dict(storage.read_json(job.folder.result))
        with taken_job(job):
            return run_training(job, log_progress, on_signals)


def _columns_read(
    run: str, rows: "Rows", new_run: str, overrides: Sequence[str]
) -> list[str] | None:
    """A frame's other columns may hold anything. None if the overrides may bring in any column."""
    from ctrdist.daily.source import source_of
    from ctrdist.features.encoder import Encoder
    from ctrdist.features.sources import CARRIED, is_joined, wanted_columns
    from ctrdist.formats.frames import columns_among

    if overridden({}, overrides).keys() & _SECTIONS_WITH_COLUMNS:
        return None
    try:
        job = source_of(run).origin.job
    except JobError:
        if not storage.exists(RunFolder(new_run).result):
            raise
        job = source_of(new_run).origin.job  # a finished update needs its earlier run no more
    # As for carried rows, the column that split the earlier run's rows is not read.
    wanted = wanted_columns(Encoder(job, {}), CARRIED)
    return columns_among(rows, wanted) if is_joined(job) else wanted
