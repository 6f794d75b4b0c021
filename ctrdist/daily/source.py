"""The run that an update goes on from, and the folder that it writes."""

from typing import Any

from ctrdist import storage
from ctrdist.base.console import Logger, discard
from ctrdist.checkpoint.load import first_good, use_outcome
from ctrdist.checkpoint.save import remove_all
from ctrdist.checkpoint.stored import Checkpoint, committed, is_checkpoint
from ctrdist.config.job import Job
from ctrdist.daily.handover import held_out_files
from ctrdist.errors import JobError
from ctrdist.features.keyed import KeyedFeature
from ctrdist.formats.files import find_files
from ctrdist.prepare import growth
from ctrdist.resume import compatibility, inputs
from ctrdist.side.files import SideFolder
from ctrdist.stored.chain import read_chain
from ctrdist.stored.run_folder import RunFolder


def source_of(run: str) -> Checkpoint:
    """The run's outcome. If that is damaged, no older checkpoint stands in for it."""
    return use_outcome(run, lambda checkpoint: checkpoint, discard, fall_back=False)


def folder_of(checkpoint: Checkpoint) -> RunFolder:
    """Where its run is now, which may not be where it was trained."""
    return RunFolder.of_checkpoint(checkpoint.uri)


def is_within(place: str, folder: str) -> bool:
    return f"{storage.real(place)}/".startswith(f"{storage.real(folder)}/")


def check_update(job: Job) -> None:
    """All that can be refused before anything is written."""
    source = source_of(str(job.train.update_from))
    run = folder_of(source).uri
    for key, place in (("run_dir", job.run_dir), ("data.prepared_dir", job.data.prepared_dir)):
        if place and is_within(place, run):
            raise JobError(f"{key}: an update never changes {run}; name a folder outside it")
    _check_parent(job.run_dir, source)
    compatibility.check_update(job, source)
    # Each of these raises if the file that it reads is damaged.
    read_chain(run)
    held_out_files(run)
    SideFolder(RunFolder(run).side).specs(source.origin.job)
    growth.check_rare(growth.load_rare(run) or ())


def carry_side_files(job: Job) -> None:
    """Copies the side tables that the earlier run got as frames, so that it may be deleted."""
    places = (place for places in (job.data.join or {}).values() for place in places)
    lacking = (place for place in places if not storage.exists(place))
    names = {place.removeprefix(f"{job.folder.rows}/") for place in lacking}
    if names:
        storage.copy(folder_of(source_of(str(job.train.update_from))).rows, job.folder.rows, names)


def earlier_of(job: Job, log: Logger) -> growth.Earlier:
    source = source_of(str(job.train.update_from))
    run = folder_of(source).uri
    old_job = source.origin.job
    rare = growth.load_rare(run)
    held_out = held_out_files(run)
    if rare is None and _counts_rare_ids(old_job):
        log(f"Warning: {run} has no counts of its rare ids, so their counts start again from 0.")
    if held_out and _label_settings(old_job) != _label_settings(job):
        log(
            f"Warning: {run} read other labels or weights, so its held-out rows are not trained on."
        )
        held_out = []
    return growth.Earlier(
        source.encoder(old_job), rare or (), held_out, SideFolder(RunFolder(run).side)
    )


def start_again_if_mended(job: Job, log: Logger) -> None:
    """An unfinished update can't resume if its model broke, or its rows have changed."""
    began_with = inputs.recorded(job.run_dir).get("train")
    if not any(committed(job.run_dir)) or storage.exists(job.folder.result):
        return
    if not job.checkpoint.same_files and began_with != find_files(job.data.train):
        log(f"{job.run_dir} has other rows now, so it starts again.")
        remove_all(job.run_dir)
    elif storage.exists(job.folder.failure):
        log(f"{job.run_dir} failed, so it starts again.")
        remove_all(job.run_dir)


def result_without_source(run: str, data: list[str], new_run: str) -> dict[str, Any] | None:
    """The result of an update that has finished, and whose earlier run has since been deleted."""
    result = RunFolder(new_run).read_result()
    if not result or is_checkpoint(run) or any(committed(run)):
        return None
    if source_of(new_run).origin.job.train.update_from != run:
        return None
    files = {file for pattern in data for file in storage.find(pattern) if file.size}
    if not files.issubset(inputs.recorded(new_run).get("train", ())):
        raise JobError(f"{new_run} was trained on other files, and {run} is gone; name another run")
    return result


def _check_parent(new_run: str, source: Checkpoint) -> None:
    """Refuses a `new_run` that holds anything but an update of `source`."""
    begun = first_good(committed(new_run), lambda checkpoint: checkpoint, discard)
    if not begun:
        return
    run = folder_of(source).uri
    parent = begun.origin.job.train.update_from
    chain = read_chain(new_run)
    parent_identity = chain[-1].parent if parent and chain else None
    if parent_identity == source.identity:
        return
    if parent in (run, source.uri):
        if not parent_identity:  # its record is of version 1, so the path is all that can tell
            return
        content = f"an update of another model that was in {run}"
    elif parent:
        content = f"an update of {parent}, not of {run}"
    else:
        content = "a run that is no update"
    raise JobError(
        f"{new_run} holds {content}. Name another folder, or delete it. The order is: the run to "
        "go on from, the new rows, the folder to write"
    )


def _counts_rare_ids(job: Job) -> bool:
    features = job.features.values()
    return any(isinstance(feature, KeyedFeature) and feature.min_count > 1 for feature in features)


def _label_settings(job: Job) -> list[object]:
    labels = [(task.label, task.positive, task.negative) for task in job.all_tasks]
    return [job.data.weight, *labels]
