"""The trials of a search: each one's job, its record, and the best of them."""

import math
from typing import Any

import numpy as np

from ctrdist import storage
from ctrdist.config.job import Job
from ctrdist.config.load import changed, flatten, job_text
from ctrdist.config.tune import Range
from ctrdist.errors import JobError

Record = dict[str, Any]


def values_of(job: Job, trial: int) -> dict[str, Any]:
    """Trial 0 is the job as it stands. The others depend on the seed and their number alone."""
    assert job.tune
    if trial == 0:
        own = flatten(job.model_dump(mode="json"))
        return {key: own[key] for key in job.tune.space if key in own}
    random = np.random.default_rng([job.tune.seed, trial])
    return {key: _draw(values, random) for key, values in job.tune.space.items()}


def trial_job(job: Job, trial: int) -> Job:
    """A trial's job, without `data.test`. Test rows from `data.split` stay out of training."""
    changes = {"run_dir": f"{job.run_dir}/trials/{trial}", "data.test": None}
    return _changed(job, values_of(job, trial) | changes, f"trial {trial}")


def record(job: Job, trial: int) -> Record | None:
    """An ended trial's `values`, its `validations` and how it `ended`. None until it ends."""
    found = storage.read_json(f"{job.run_dir}/trials/{trial}/trial.json")
    if found and found["values"] != values_of(job, trial):
        raise JobError(f"{job.run_dir} holds a search of another tune.space; name a new run_dir")
    return found and dict(found)


def write_record(job: Job, trial: int, validations: list[float | None], ended: str) -> None:
    content = {"values": values_of(job, trial), "validations": validations, "ended": ended}
    storage.write_json(f"{job.run_dir}/trials/{trial}/trial.json", content)


def score(job: Job, validations: list[float | None]) -> float:
    """The best validation metric so far, signed so that higher is better."""
    gains = (job.deciding_metric.gain(value) for value in validations if value is not None)
    return max(gains, default=-math.inf)


def conclude(job: Job) -> list[Record]:
    """Writes `best.yaml`. Returns the trials, best first."""
    assert job.tune
    trials = [{"trial": n, **found} for n in range(job.tune.trials) if (found := record(job, n))]
    trials.sort(key=lambda trial: -score(job, trial["validations"]))
    for trial in trials:
        best = score(job, trial["validations"])
        trial[job.metric] = abs(best) if math.isfinite(best) else None
        figure = f"valid {job.metric} {abs(best):.4f}, " * math.isfinite(best)
        trial["outcome"] = figure + trial["ended"]
    if trials[0][job.metric] is None:
        raise JobError(f"no trial got a validation {job.metric}; the first {trials[0]['ended']}")
    best_job = _changed(job, trials[0]["values"] | {"run_dir": job.folder.best_run}, "best.yaml")
    storage.write(job.folder.best_job, job_text(best_job).encode())
    return trials


def _changed(job: Job, changes: dict[str, Any], name: str) -> Job:
    shared = job.data.prepared_dir or job.folder.prepared
    values = changes | {"tune": None, "data.prepared_dir": shared}
    return changed(job, values, f"tune.space, in {name}")


def _draw(values: Range, random: np.random.Generator) -> Any:
    if values.choice:
        return values.choice[random.integers(len(values.choice))]
    if values.uniform:
        return float(f"{random.uniform(*values.uniform):.4g}")
    assert values.log_uniform
    return float(f"{math.exp(random.uniform(*np.log(values.log_uniform))):.4g}")
