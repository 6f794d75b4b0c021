"""Checks that a job fits the checkpoint it starts from: its own, or another run's."""

import json

from ctrdist.checkpoint.stored import Checkpoint, RunMetadata
from ctrdist.config.job import Job
from ctrdist.config.keys import differing_keys, keys_of
from ctrdist.config.section import Affects
from ctrdist.errors import JobError

_ENCODER = Affects.ENCODING | Affects.VOCABULARY
_SHOWN_CHANGES = 12


def check_same_job(job: Job, earlier: Checkpoint) -> None:
    if changes := _changes(job, earlier, ~(Affects.FILES | Affects.EXECUTION)):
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
    if changes := _changes(job, source, _ENCODER | Affects.MODEL):
        raise JobError(f"train.warm_start: {source.uri} is of another model: {changes}")
    _check_dropout(job, source)


def check_update(job: Job, source: Checkpoint) -> None:
    old = source.origin.job.features
    new = [name for name, feature in job.features.items() if name not in old and feature.added]
    without = job.model_copy(
        update={"features": {n: job.features[n] for n in job.features if n not in new}}
    )
    if changes := _changes(without, source, Affects.ENCODING | Affects.MODEL):
        raise JobError(
            f"{source.uri} is of another model: {changes}. An update can add or drop features "
            "and change how the model learns, but not the model or the features that it has"
        )
    _check_dropout(job, source)
    if list(job.features)[: len(old)] != list(old):
        raise JobError(f"features: {new[0]!r} is new, so it must come after the others")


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
        if key.path[0] == "model" and key.path[-1] == "dropout":
            was = earlier[name].value
            if bool(was) != bool(key.value):
                advice = "give 1.0e-9 for none" if was else "train a new model to add it"
                raise JobError(f"{name} was {was:g}, and can't be turned on or off; {advice}")


def _changes(job: Job, other: Checkpoint, among: Affects, prefix: str = "") -> str:
    names = differing_keys(job, other.origin.job, among=among)
    names = [name for name in names if name.startswith(prefix)]
    sides = keys_of(other.origin.job), keys_of(job)

    def change(name: str) -> str:
        if not any(name in keys for keys in sides):
            return name
        values = (keys[name].value if name in keys else None for keys in sides)
        was, now = (json.dumps(value, ensure_ascii=False)[:100] for value in values)
        return f"{name} was {was} and is now {now}"

    more = ["…"] if len(names) > _SHOWN_CHANGES else []
    return "; ".join([*map(change, names[:_SHOWN_CHANGES]), *more])
