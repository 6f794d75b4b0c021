"""Each task's mean label and deviation, from sums over the shards, and the checks on them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctrdist.config.job import Job
from ctrdist.config.tasks import Task
from ctrdist.errors import JobError
from ctrdist.objectives.binary import if_empty_is_negative

_LEAST_RELATIVE_VARIANCE = 1e-14
"""Less than this is the rounding of a constant label."""


class LabelSums(NamedTuple):
    """Weighted sums over the rows that have a task's label."""

    weight: float
    labels: float
    squares: float
    chances: float
    """The most that `labels` could be. With `after`, that is the sum of the earlier task's."""
    unlabelled: float
    """The weight of the other rows."""


class LabelMoments(NamedTuple):
    means: list[float | None]
    """None for a task that has no label in the split."""
    deviations: list[float]
    """1 where the labels don't vary."""


def label_sums(job: Job, labels: Sequence[np.ndarray], weights: np.ndarray) -> list[LabelSums]:
    weights = weights.astype(float)
    sums = []
    for task, column in zip(job.all_tasks, labels, strict=True):
        labelled = np.where(np.isnan(column), 0, weights)
        values = np.nan_to_num(column).astype(float)
        chances = labelled
        if task.after is not None:
            chances = labelled * np.nan_to_num(labels[task.after], nan=1)
        sums.append(
            LabelSums(
                weight=float(labelled.sum()),
                labels=float((labelled * values).sum()),
                squares=float((labelled * values * values).sum()),
                chances=float(chances.sum()),
                unlabelled=float((weights - labelled).sum()),
            )
        )
    return sums


def label_moments(job: Job, split: str, shards: Sequence[Sequence[LabelSums]]) -> LabelMoments:
    """Refuses training rows from which a task can't be learned."""
    moments = LabelMoments([], [])
    for task, totals in zip(job.all_tasks, np.sum(shards, axis=0).tolist(), strict=True):
        sums = LabelSums(*totals)
        if split == "train":
            _check_learnable(job, task, sums)
        mean = sums.labels / sums.weight if sums.weight else None
        if task.after is not None and sums.unlabelled and sums.chances:
            # The rows whose label is pending are all among those where the earlier task happened.
            mean = (moments.means[task.after] or 1) * sums.labels / sums.chances
        moments.means.append(mean)
        moments.deviations.append(_deviation(sums))
    return moments


def _deviation(sums: LabelSums) -> float:
    if not sums.weight:
        return 1
    mean_square = sums.squares / sums.weight
    variance = mean_square - (sums.labels / sums.weight) ** 2
    return math.sqrt(variance) if variance > _LEAST_RELATIVE_VARIANCE * mean_square else 1


def _check_learnable(job: Job, task: Task, sums: LabelSums) -> None:
    if not sums.weight:
        raise JobError(f"{task.key}: no training row has a label in the column {task.label!r}")
    if not task.objective.is_binary:
        return
    # An update's own checks judge its day, and a stored run goes on as it began.
    if job.train.update_from or "fingerprints" in job.legacy:
        return
    if 0 < sums.labels < sums.chances:
        return
    if task.positive and not sums.labels:
        raise JobError(f"{task.key}.positive: no training row has the label {task.positive[0]!r}")
    lacking = "negative" if sums.labels else "positive"
    rows = "no training row"
    if task.after is not None:
        rows += f" in which {job.all_tasks[task.after].label!r} is positive"
    problem = f"{task.key}: {rows} has a {lacking} label in the column {task.label!r}"
    if sums.unlabelled or job.data.max_bad_share:
        raise JobError(f"{problem}. An empty cell is no label. {if_empty_is_negative(task)}")
    raise JobError(f"{problem}, so there is nothing to tell apart")
