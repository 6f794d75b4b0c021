"""The trials of a search: each one's job, its record, and the best of them."""

import math
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

from ctrdist import storage
from ctrdist.config.job import Job
from ctrdist.config.load import changed, flatten, job_text
from ctrdist.config.tune import Range
from ctrdist.errors import JobError
from ctrdist.prepare.preparation import prepared_dir

Record = dict[str, Any]
"""A trial as `tune` returns it: its `TrialRecord`, its number as `trial`, its `outcome` in words,
and its best validation under the name of the job's metric."""


class TrialRecord(TypedDict):
    """A trial's `trial.json`, which is written as it ends."""

    values: dict[str, Any]
    """Of the keys in `tune.space`."""
    validations: list[float | None]
    """The job's metric at each validation."""
    ended: str
    """How it ended, in words."""


def values_of(job: Job, trial: int) -> dict[str, Any]:
    """Trial 0 is the job as it stands. The others depend on the seed and their number alone."""
    assert job.tune
    if trial == 0:
        values = flatten(job.model_dump(mode="json"))
        return {key: values[key] for key in job.tune.space if key in values}
    random = np.random.default_rng([job.tune.seed, trial])
    return {key: _draw(values, random) for key, values in job.tune.space.items()}


def trial_job(job: Job, trial: int) -> Job:
    """A trial's job, without `data.test`. Test rows from `data.split` stay out of training."""
    changes = {"run_dir": job.folder.trial(trial).uri, "data.test": None}
    return _changed(job, values_of(job, trial) | changes, f"trial {trial}")


def record(job: Job, trial: int) -> TrialRecord | None:
    """None until the trial ends."""
    stored: TrialRecord | None = storage.read_json(job.folder.trial(trial).trial_record)
    if stored and stored["values"] != values_of(job, trial):
        raise JobError(f"{job.run_dir} holds a search of another tune.space; name a new run_dir")
    return stored


def write_record(job: Job, trial: int, validations: list[float | None], ended: str) -> None:
    content = TrialRecord(values=values_of(job, trial), validations=validations, ended=ended)
    storage.write_json(job.folder.trial(trial).trial_record, content)


def score(job: Job, validations: Sequence[float | None]) -> float:
    """The best validation metric so far, signed so that higher is better."""
    best = _best(job, validations)
    return -math.inf if best is None else job.deciding_metric.gain(best)


def conclude(job: Job) -> list[Record]:
    """Writes `best.yaml`. Returns the trials, best first."""
    assert job.tune
    trials = []
    for number in range(job.tune.trials):
        stored = record(job, number)
        if stored:
            trials.append(_described(job, number, stored))
    trials.sort(key=lambda trial: score(job, trial["validations"]), reverse=True)
    best = trials[0]
    if best[job.metric] is None:
        raise JobError(f"no trial got a validation {job.metric}; the first {best['ended']}")
    best_job = _changed(job, best["values"] | {"run_dir": job.folder.best_run}, "best.yaml")
    storage.write(job.folder.best_job, job_text(best_job).encode())
    return trials


def _best(job: Job, validations: Sequence[float | None]) -> float | None:
    values = [value for value in validations if value is not None]
    return max(values, key=job.deciding_metric.gain, default=None)


def _described(job: Job, number: int, stored: TrialRecord) -> Record:
    best = _best(job, stored["validations"])
    outcome = stored["ended"]
    if best is not None:
        outcome = f"valid {job.metric} {best:.4f}, {outcome}"
    return {"trial": number, **stored, job.metric: best, "outcome": outcome}


def _changed(job: Job, changes: dict[str, Any], name: str) -> Job:
    values = changes | {"tune": None, "data.prepared_dir": prepared_dir(job)}
    return changed(job, values, f"tune.space, in {name}")


def _draw(values: Range, random: np.random.Generator) -> Any:
    if values.choice:
        return values.choice[random.integers(len(values.choice))]
    if values.uniform:
        drawn = random.uniform(*values.uniform)
    else:
        assert values.log_uniform
        drawn = math.exp(random.uniform(*np.log(values.log_uniform)))
    return float(f"{drawn:.4g}")  # four digits are easier to read in `best.yaml`
