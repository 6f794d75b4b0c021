"""Metrics as `result.json` holds them: the first task's, with every named task's under `tasks`."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from ctrdist.config.job import Job

Report = dict[str, Any]
_SMALLEST_VALUE = 1e-12


def joined_report(job: Job, reports: Sequence[Report]) -> Report:
    """From the report of each task."""
    if not job.tasks:
        return reports[0]
    return reports[0] | {"tasks": dict(zip(job.tasks, reports, strict=True))}


def by_task(report: Report) -> list[Report]:
    """The inverse of `joined_report`."""
    return list(report["tasks"].values()) if "tasks" in report else [report]


def deciding_value(job: Job, report: Report) -> float | None:
    """What picks the best checkpoint, in the direction of the job's metric.

    Of several tasks, it is the mean logarithm of their metrics, so that a percent of one counts as
    much as a percent of another, in any unit. A task whose metric is undefined has no say.
    """
    if len(job.all_tasks) == 1 or job.validation.tasks == "first":
        return report[job.metric]
    gains = []
    for task, of_task in zip(job.all_tasks, by_task(report), strict=True):
        is_like_the_first = task.kind == job.all_tasks[0].kind
        metric = job.deciding_metric if is_like_the_first else task.objective.metrics[0]
        if of_task[metric.name] is not None:
            gains.append(metric.gain(math.log(max(of_task[metric.name], _SMALLEST_VALUE))))
    return job.deciding_metric.gain(statistics.fmean(gains)) if gains else None
