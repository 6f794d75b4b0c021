"""The run that an update goes on from, and the folder that it writes."""

import os
from typing import Any

from ctrdist import storage
from ctrdist.base.console import Logger, discard
from ctrdist.checkpoint.load import first_good, use_outcome
from ctrdist.checkpoint.save import remove_all
from ctrdist.checkpoint.stored import Checkpoint, committed
from ctrdist.config.job import Job
from ctrdist.daily.handover import held_out_files
from ctrdist.errors import JobError
from ctrdist.formats.files import find_files
from ctrdist.prepare import growth
from ctrdist.resume import compatibility, inputs
from ctrdist.stored.formats import read_object
from ctrdist.stored.history import read_updates
from ctrdist.stored.run_folder import RunFolder


def source_of(run: str) -> Checkpoint:
    return use_outcome(run, lambda checkpoint: checkpoint, discard, fall_back=False)


def run_of(checkpoint: Checkpoint) -> str:
    """Where its run is now. For a checkpoint that was copied out of its run, its own folder."""
    run, folder = os.path.split(os.path.dirname(checkpoint.uri))
    return run if folder == "checkpoints" else checkpoint.uri


def is_within(place: str, folder: str) -> bool:
    return f"{storage.real(place)}/".startswith(f"{storage.real(folder)}/")


def check_update(job: Job) -> None:
    """All that can be refused before anything is written."""
    source = source_of(str(job.train.update_from))
    run = run_of(source)
    for key, place in (("run_dir", job.run_dir), ("data.prepared_dir", job.data.prepared_dir)):
        if place and is_within(place, run):
            raise JobError(f"{key}: an update never changes {run}; name a folder outside it")
    _check_parent(job.run_dir, source)
    compatibility.check_update(job, source)
    read_updates(run)
    held_out_files(run)
    growth.check_rare(growth.load_rare(run) or ())


def earlier_of(job: Job, log: Logger) -> growth.Earlier:
    source = source_of(str(job.train.update_from))
    run, old = run_of(source), source.origin.job
    rare, held_out = growth.load_rare(run), held_out_files(run)
    if rare is None and any(feature.min_count > 1 for feature in old.features.values()):
        log(f"Warning: {run} has no counts of its rare ids, so their counts start again from 0.")
    if held_out and _labels_of(old) != _labels_of(job):
        log(
            f"Warning: {run} read other labels or weights, so its held-out rows are not trained on."
        )
        held_out = []
    return growth.Earlier(source.encoder(old), rare or (), held_out)


def start_again_if_mended(job: Job, log: Logger) -> None:
    """An unfinished update can't resume if its model broke, or its rows have changed."""
    began_with = inputs.recorded(job.run_dir).get("train")
    if not any(committed(job.run_dir)) or storage.exists(job.folder.result):
        return
    changed = not job.checkpoint.same_files and began_with != find_files(job.data.train)
    if changed or storage.exists(job.folder.failure):
        log(f"{job.run_dir} {'has other rows now' if changed else 'failed'}, so it starts again.")
        remove_all(job.run_dir)


def result_without_source(run: str, data: list[str], new_run: str) -> dict[str, Any] | None:
    """The result of an update that has finished, and whose earlier run has since been deleted."""
    result = read_object(RunFolder(new_run).result)
    if not result or storage.exists(f"{run}/manifest.json") or any(committed(run)):
        return None
    if source_of(new_run).origin.job.train.update_from != run:
        return None
    files = [file for pattern in data for file in storage.find(pattern) if file.size]
    if not set(files) <= set(inputs.recorded(new_run).get("train", ())):
        raise JobError(f"{new_run} was trained on other files, and {run} is gone; name another run")
    return result


def _check_parent(new_run: str, source: Checkpoint) -> None:
    own = first_good(committed(new_run), lambda checkpoint: checkpoint, discard)
    if not own:
        return
    run, parent = run_of(source), own.origin.job.train.update_from
    chain = read_updates(new_run)
    identity = chain[-1].get("parent") if parent and chain else None
    if identity == source.identity or (parent in (run, source.uri) and not identity):
        return
    if parent in (run, source.uri):
        what = f"an update of another model that was in {run}"
    else:
        what = f"an update of {parent}, not of {run}" if parent else "a run that is no update"
    raise JobError(
        f"{new_run} holds {what}. Name another folder, or delete it. The order is: the run to go "
        "on from, the new rows, the folder to write"
    )


def _labels_of(job: Job) -> list[object]:
    return [job.data.weight, *((o.label, o.positive, o.negative) for o in job.all_tasks)]
