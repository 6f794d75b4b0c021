"""Pending labels: a task with `after` has none yet, though the earlier task happened.

Leaving such rows out would drop clicked rows only, and so understate the conversions. Training
gives them their expected label. Metrics must not rest on the model's own guess, so there the
clicked rows that have a label stand in for them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ctrdist.config.job import Job
from ctrdist.config.tasks import Task


def with_expected_labels(tasks: Sequence[Task], labels: Tensor, separate_logits: Tensor) -> Tensor:
    """[batch, tasks] twice → [batch, tasks]: the E step of expectation-maximisation."""
    filled: list[Tensor] = []
    columns = zip(tasks, labels.unbind(1), separate_logits.detach().unbind(1), strict=True)
    for task, label, conditional in columns:
        if task.after is not None:
            expected = filled[task.after] * conditional.sigmoid()
            label = torch.where(label.isnan(), expected, label)
        filled.append(label)
    return torch.stack(filled, 1)


class Pending:
    """Sums of rows' weights by their *depth*: how many of a task's earlier tasks happened."""

    def __init__(self, job: Job, device: torch.device | None = None) -> None:
        self.earlier = [_earlier_tasks(job, task) for task in range(len(job.all_tasks))]
        self.sums = [
            torch.zeros(2, len(tasks) + 1, dtype=torch.float64, device=device)
            for tasks in self.earlier
        ]
        """For each task, [2, depths]: the weight of the rows with its label, and without."""

    def depths(self, task: int, labels: Tensor) -> Tensor:
        """[rows, tasks] → [rows]"""
        depths = torch.zeros(len(labels), dtype=torch.long, device=labels.device)
        for earlier in self.earlier[task]:
            depths += labels[:, earlier] > 0
        return depths

    def add(self, labels: Tensor, weights: Tensor | None) -> None:
        """[rows, tasks] and [rows]."""
        for task, sums in enumerate(self.sums):
            if self.earlier[task]:
                places = self.depths(task, labels) + sums.shape[1] * labels[:, task].isnan()
                counted = labels.new_ones(len(labels)) if weights is None else weights
                sums.view(-1).index_add_(0, places, counted.double())

    def factors(self, task: int) -> Tensor:
        """[depths]: the factor on a labelled row's weight.

        The rows without a label hand theirs to all that came at least as far, as censored rows do
        in Kaplan and Meier's estimate.
        """
        labelled, pending = self.sums[task]
        reached = (labelled + pending).flip(0).cumsum(0).flip(0)
        steps = torch.where(reached > pending, reached / (reached - pending), 1)
        return steps.cumprod(0) / steps[0]

    def row_factors(self, labels: Tensor) -> Tensor:
        """[rows, tasks] → [rows, tasks]"""
        tasks = range(len(self.earlier))
        return torch.stack([self.factors(task)[self.depths(task, labels)] for task in tasks], 1)


def task_weights(job: Job, labels: Tensor, weights: Tensor) -> Tensor:
    """[rows, tasks] and [rows] → [rows, tasks]: the weights with which these rows are unbiased."""
    pending = Pending(job)
    pending.add(labels, weights)
    return weights[:, None] * pending.row_factors(labels)


def _earlier_tasks(job: Job, task: int) -> list[int]:
    after = job.all_tasks[task].after
    if after is None or "dropped_pending" in job.legacy:
        return []
    return [*_earlier_tasks(job, after), after]
