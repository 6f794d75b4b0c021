"""Checks that a job fits the checkpoint it starts from: its own, or another run's."""

import json
from collections.abc import Mapping

from ctrdist.checkpoint.stored import Checkpoint, RunMetadata
from ctrdist.config.job import Job
from ctrdist.config.keys import Key, differing_keys, keys_of
from ctrdist.config.section import Affects
from ctrdist.errors import JobError

_ENCODER = Affects.ENCODING | Affects.VOCABULARY
_SHOWN_CHANGES = 12


def check_same_job(job: Job, earlier: Checkpoint) -> None:
    changes = _changes(job, earlier, ~(Affects.FILES | Affects.EXECUTION))
    if changes:
        raise JobError(f"{job.run_dir} holds a run of another job: {changes}. {way_out(job)}")


def other_rows(job: Job, earlier: Checkpoint, changed_files: str) -> JobError:
    unknown = "the files of data.train, valid or test have changed"
    changes = _changes(job, earlier, Affects.FILES, "data.") or changed_files or unknown
    return JobError(f"{job.run_dir} holds a run on other rows: {changes}. {way_out(job)}")


def way_out(job: Job) -> str:
    if job.train.update_from:
        return "To do the day again, delete that folder and any runs after it, or name another"
    return "Name a new run_dir; with train.warm_start, it can start from this run's weights"


def check_warm_start(job: Job, source: Checkpoint) -> None:
    changes = _changes(job, source, _ENCODER | Affects.MODEL)
    if changes:
        raise JobError(f"train.warm_start: {source.uri} is of another model: {changes}")
    _check_dropout(job, source)


def check_update(job: Job, source: Checkpoint) -> None:
    old = source.origin.job.features
    added = [name for name, feature in job.features.items() if name not in old and feature.added]
    others = {name: feature for name, feature in job.features.items() if name not in added}
    without_added = job.model_copy(update={"features": others})
    changes = _changes(without_added, source, Affects.ENCODING | Affects.MODEL)
    if changes:
        raise JobError(
            f"{source.uri} is of another model: {changes}. An update can add or drop features "
            "and change how the model learns, but not the model or the features that it has"
        )
    _check_dropout(job, source)
    if list(job.features)[: len(old)] != list(old):
        raise JobError(f"features: {added[0]!r} is new, so it must come after the others")


def check_init_from(origin: RunMetadata, source: Checkpoint) -> None:
    changes = _changes(origin.job, source, _ENCODER)
    if changes or origin.encoder != source.encoder(origin.job).fingerprint:
        changes = changes or "the training rows differ"
        raise JobError(f"model.init_from: {source.uri} has another encoder: {changes}")
    for table, width in origin.widths.items():
        if width != source.origin.widths[table]:
            changes = _changes(origin.job, source, Affects.MODEL)
            raise JobError(
                f"model.init_from: the tables of {source.uri} have the width "
                f"{source.origin.widths[table]}, and this model's {width}: {changes}"
            )


def _check_dropout(job: Job, source: Checkpoint) -> None:
    """An MLP has dropout layers only if it uses them, and they shift its weights' names."""
    earlier = keys_of(source.origin.job)
    for name, key in keys_of(job).items():
        if key.path[0] != "model" or key.path[-1] != "dropout":
            continue
        was = earlier[name].value
        if bool(was) != bool(key.value):
            advice = "give 1.0e-9 for none" if was else "train a new model to add it"
            raise JobError(f"{name} was {was:g}, and can't be turned on or off; {advice}")


def _changes(job: Job, other: Checkpoint, among: Affects, prefix: str = "") -> str:
    """In words. Empty if there are none."""
    names = differing_keys(job, other.origin.job, among=among)
    names = [name for name in names if name.startswith(prefix)]
    old_keys = keys_of(other.origin.job)
    new_keys = keys_of(job)
    changes = []
    for name in names[:_SHOWN_CHANGES]:
        if name in old_keys or name in new_keys:
            changes.append(
                f"{name} was {_shown(old_keys, name)} and is now {_shown(new_keys, name)}"
            )
        else:
            changes.append(name)
    if len(names) > _SHOWN_CHANGES:
        changes.append("…")
    return "; ".join(changes)


def _shown(keys: Mapping[str, Key], name: str) -> str:
    value = keys[name].value if name in keys else None
    return json.dumps(value, ensure_ascii=False)[:100]
