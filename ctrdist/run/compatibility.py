"""Checks that a job fits the checkpoint it starts from: its own, or another run's."""

import json
from collections.abc import Sequence
from fnmatch import fnmatchcase

from ctrdist.checkpoint.stored import Checkpoint, RunMetadata
from ctrdist.config.job import Job
from ctrdist.config.load import differing_keys, flatten
from ctrdist.errors import JobError

_FILES = ("data.train", "data.valid", "data.test")
MAY_CHANGE = (
    "run_dir", "resources.*", "checkpoint.*", "log.*", "tune*", "train.epochs", "train.compile",
    "train.max_skipped_share", "train.warm_start", "train.update_from", "model.init_from",
    "validation.patience", "tables.sharding", "tables.pin.*", "data.prepared_dir", *_FILES,
)  # fmt: skip
"""The keys that may change on a resume. Files may move, as long as they hold the same rows."""
_ENCODER = ("features*", "data.missing")
_MODEL = ("task", "tasks*", "model.*")
_LABEL_KEYS = ("weight", "label", "positive", "negative")
_MODEL_MAY_CHANGE = ("model.init_*", "model.*.dropout", *(f"tasks.*.{key}" for key in _LABEL_KEYS))


def check_same_job(job: Job, earlier: Checkpoint) -> None:
    if changes := _changes(job, earlier, ("*",), MAY_CHANGE):
        raise JobError(
            f"{job.run_dir} holds a run of another job: {changes}. Name a new run_dir; with "
            "train.warm_start, it can start from this run's weights"
        )


def other_rows(job: Job, earlier: Checkpoint, changed_files: str) -> JobError:
    unknown = "the files of data.train, valid or test have changed"
    changes = _changes(job, earlier, _FILES) or changed_files or unknown
    return JobError(
        f"{job.run_dir} holds a run on other rows: {changes}. Name a new run_dir; "
        "with train.warm_start, it can start from this run's weights"
    )


def check_warm_start(job: Job, source: Checkpoint) -> None:
    if changes := _changes(job, source, _ENCODER + _MODEL, _MODEL_MAY_CHANGE):
        raise JobError(f"train.warm_start: {source.uri} is of another model: {changes}")


def check_update(job: Job, source: Checkpoint) -> None:
    old = source.origin.job.features
    new = [name for name, feature in job.features.items() if name not in old and feature.added]
    without = job.model_copy(
        update={"features": {n: job.features[n] for n in job.features if n not in new}}
    )
    free = (*_MODEL_MAY_CHANGE, "features.*.min_count", "features.*.expire_after")
    if changes := _changes(without, source, _ENCODER + _MODEL, free):
        raise JobError(
            f"{source.uri} is of another model: {changes}. An update can add features and change "
            "how the model learns, but not the model or the features that it has"
        )
    if list(job.features)[: len(old)] != list(old):
        raise JobError(f"features: {new[0]!r} is new, so it must come after the others")


def check_init_from(origin: RunMetadata, source: Checkpoint) -> None:
    if origin.encoder != source.origin.encoder:
        changes = _changes(origin.job, source, _ENCODER) or "the training rows differ"
        raise JobError(f"model.init_from: {source.uri} has another encoder: {changes}")
    for table, width in origin.widths.items():
        if width != source.origin.widths[table]:
            changes = _changes(origin.job, source, ("model.name", "model.head", "model.dim"))
            raise JobError(
                f"model.init_from: the tables of {source.uri} have the width "
                f"{source.origin.widths[table]}, and this model's {width}: {changes}"
            )


def _changes(job: Job, other: Checkpoint, among: Sequence[str], but_for: Sequence[str] = ()) -> str:
    def matches(key: str, patterns: Sequence[str]) -> bool:
        return any(fnmatchcase(key, pattern) for pattern in patterns)

    keys = differing_keys(job, other.origin.job)
    keys = [key for key in keys if matches(key, among) and not matches(key, but_for)]
    old, new = (flatten(j.model_dump(mode="json")) for j in (other.origin.job, job))

    def change(key: str) -> str:
        if key not in old and key not in new:
            return key
        was, now = (json.dumps(values.get(key), ensure_ascii=False) for values in (old, new))
        return f"{key} was {was[:100]} and is now {now[:100]}"

    return "; ".join(map(change, keys[:12])) + "; …" * (len(keys) > 12)
