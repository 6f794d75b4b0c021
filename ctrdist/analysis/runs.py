"""What the report reads from run folders."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import yaml

from ctrdist import storage
from ctrdist.base.console import discard
from ctrdist.checkpoint.load import first_good
from ctrdist.checkpoint.stored import committed
from ctrdist.config.job import Job
from ctrdist.config.load import check_job
from ctrdist.config.tasks import Task
from ctrdist.errors import Damaged, JobError
from ctrdist.metrics.intervals import interval
from ctrdist.metrics.metric import Metric
from ctrdist.metrics.reports import Report
from ctrdist.stored.chain import RunRecord, read_chain
from ctrdist.stored.history import read_lines
from ctrdist.stored.run_folder import RunFolder

SPLIT_TITLES = {"valid": "Validation", "test": "Test"}


class ShownTask(NamedTuple):
    """A task, as the report shows it."""

    task: Task
    name: str | None
    """None in a job without `tasks`."""
    metric: Metric
    """The one that its charts show."""

    def part_of(self, report: Report) -> Report:
        """Its own figures, among those of all tasks. Empty if there are none."""
        if self.name is None:
            return report
        return dict(report.get("tasks", {}).get(self.name, {}))

    def title_of(self, metric: Metric) -> str:
        return f"{self.name} {metric.title}" if self.name else metric.title


@dataclass(frozen=True)
class Run:
    """A file that the run lacks is empty here."""

    name: str
    job: Job
    lines: list[dict[str, Any]]
    """Those of `metrics.jsonl`."""
    result: Report
    curves: Report
    evaluation: Report
    explanation: Report
    updates: list[RunRecord]
    """A record of each run of its chain."""

    @property
    def tasks(self) -> list[ShownTask]:
        shown = []
        for number, task in enumerate(self.job.all_tasks):
            metric = self.job.deciding_metric if number == 0 else task.objective.metrics[0]
            shown.append(ShownTask(task, task.name if self.job.tasks else None, metric))
        return shown

    @property
    def stopped_for(self) -> list[str]:
        """What an update's checks found, if they stopped it."""
        if not self.updates or self.updates[-1].accepted:
            return []
        return self.updates[-1].findings

    def metrics_on(self, split: str) -> Report:
        return self.result.get(split) or {}

    def curves_on(self, split: str) -> Report:
        return self.curves.get(split) or {}

    def value(self, split: str) -> float | None:
        """Of the job's deciding metric."""
        return self.metrics_on(split).get(self.job.metric)

    def influence(self, split: str) -> np.ndarray | None:
        """Each block of rows' influence on `value`. Only a headline metric has one."""
        blocks = self.curves_on(split).get("influence")
        return None if blocks is None else np.array(blocks)

    def value_text(self, split: str) -> str:
        """With the margin of its 95% interval, if that is known."""
        value = self.value(split)
        if value is None:
            return "undefined"
        influence = self.influence(split)
        bounds = None if influence is None else interval(value, influence)
        if bounds is None:
            return f"{value:.4f}"
        low, high = bounds
        return f"{value:.4f} ± {(high - low) / 2:.4f}"


def read_runs(run_dirs: Sequence[str]) -> list[Run]:
    """A run's name is its URI, without the folders that all of them lie in."""
    shared = run_dirs[0].rpartition("/")[0]
    while shared and not all(uri.startswith(f"{shared}/") for uri in run_dirs):
        shared = shared.rpartition("/")[0]
    prefix = f"{shared}/" if shared else ""
    return [_read(RunFolder(uri), name=uri.removeprefix(prefix)) for uri in run_dirs]


def row_sets(runs: Sequence[Run], split: str) -> dict[str, int]:
    """For each run that has this split, a number from 1 that is the same if the rows are."""
    runs = [run for run in runs if run.metrics_on(split)]
    have_checksums = all(run.curves_on(split).get("checksum") for run in runs)
    numbers: dict[object, int] = {}
    sets = {}
    for run in runs:
        if have_checksums:
            origin = run.curves_on(split)["checksum"]
        else:
            origin = (run.job.data.split, getattr(run.job.data, split) or run.job.data.train)
        identity = (run.metrics_on(split)["rows"], origin)
        sets[run.name] = numbers.setdefault(identity, len(numbers) + 1)
    return sets


def _read(folder: RunFolder, name: str) -> Run:
    if not storage.exists(folder.job):
        raise JobError(f"{folder.uri} is no run: it has no job.yaml")
    return Run(
        name=name,
        job=_job_in(folder),
        lines=read_lines(folder.uri),
        result=storage.read_json(folder.result) or {},
        curves=storage.read_json(folder.curves) or {},
        evaluation=storage.read_json(folder.evaluation) or {},
        explanation=storage.read_json(folder.explanation) or {},
        updates=read_chain(folder.uri),
    )


def _job_in(folder: RunFolder) -> Job:
    """From a checkpoint if there is one, as that has the defaults that the run had."""
    with contextlib.suppress(Damaged):
        job = first_good(committed(folder.uri), lambda checkpoint: checkpoint.origin.job, discard)
        if job:
            return job
    file = folder.used_job if storage.exists(folder.used_job) else folder.job
    return check_job(yaml.safe_load(storage.read(file)), file)
