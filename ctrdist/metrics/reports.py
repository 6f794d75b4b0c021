"""Metrics as `result.json` holds them: the first task's, with every named task's under `tasks`."""

from collections.abc import Sequence
from typing import Any

from ctrdist.config.job import Job

Report = dict[str, Any]


def joined_report(job: Job, reports: Sequence[Report]) -> Report:
    """From the report of each task."""
    if not job.tasks:
        return reports[0]
    return reports[0] | {"tasks": dict(zip(job.tasks, reports, strict=True))}


def by_task(report: Report) -> list[Report]:
    """The inverse of `joined_report`."""
    return list(report["tasks"].values()) if "tasks" in report else [report]
