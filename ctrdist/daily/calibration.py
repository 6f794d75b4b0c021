"""Which rows a run may be calibrated on, and how a calibration passes along a chain."""

from collections.abc import Sequence

from ctrdist.base.console import Logger, discard
from ctrdist.checkpoint.load import use_outcome
from ctrdist.daily.handover import read_handover
from ctrdist.daily.source import folder_of
from ctrdist.errors import JobError
from ctrdist.export.format import Calibration, read_manifest
from ctrdist.formats.parse import parse
from ctrdist.prepare.examples import read_examples
from ctrdist.prepare.row_sample import RowSample, row_hashes
from ctrdist.side.files import SideFolder
from ctrdist.side.filling import scoring_columns
from ctrdist.stored.chain import read_chain
from ctrdist.suggest.reading import chunks_in


def check_not_trained_on(run: str, files: Sequence[str]) -> None:
    """A model is too sure of its training rows, so a correction from them would be too bold."""
    checkpoint = use_outcome(run, lambda outcome: outcome, discard)
    handover = read_handover(folder_of(checkpoint).uri)
    if not handover:
        return
    job = checkpoint.origin.job
    data = job.data.model_copy(update={"weight": None})
    encoder = checkpoint.encoder(job.model_copy(update={"data": data}))
    # A row's hash is of its own cells, so nothing is filled in from the side tables.
    columns = scoring_columns(encoder, SideFolder(folder_of(checkpoint).side).specs(job))
    wanted = [*(task.label for task in job.all_tasks), *encoder.columns]
    sample = RowSample()
    for chunk in chunks_in(files, data, wanted, columns.optional):
        examples = read_examples(parse(chunk, wanted, data.label), encoder)
        sample = sample.with_rows(row_hashes(encoder, examples)[examples.raw.good])
    if sample.is_among(handover.trained):
        raise JobError(
            f"--calibrate: {run} has trained on rows of {files[0]}; name rows that it has not seen"
        )


def carried_calibration(run: str, since: str, log: Logger) -> Calibration | None:
    """That of the bundle `since`, which holds for the later models of its own chain."""
    base = read_manifest(since)
    if not base.calibration:
        return None
    checkpoint = use_outcome(run, lambda outcome: outcome, discard)
    chain = read_chain(folder_of(checkpoint).uri)
    runs = [record.run for record in chain] or [checkpoint.origin.job.run_dir]
    if base.job.run_dir not in runs:
        raise JobError(
            f"{since} is calibrated, but {run} is no update of its model, so that calibration "
            "doesn't fit; add --calibrate, or export without --since"
        )
    later = chain[runs.index(base.job.run_dir) + 1 :]
    if any(record.accepted for record in later):
        log(f"Warning: a change was accepted since {since} was calibrated; consider --calibrate.")
    log(f"Keeping the calibration of {since}.")
    return base.calibration
