"""Estimates the one offset that stands in for the `train_only` features when rows are scored.

It is the offset with which the rows' mean score is what it is with each row's own offset. The
mean of the offsets is too low for rare clicks, because the sigmoid is convex there. Training
follows the right value by damped Newton steps, from sums that the ranks add up.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ctrdist.config.tasks import Task
from ctrdist.objectives.objective import Objective

_FULL_STEPS = 10
"""After this many steps the damping grows, so that the estimate rests on the run's last tenth."""
_LEAST_STEP_SIZE = 0.02
_LARGEST_CHANGE = 1.0
"""In a logit. Newton's step overshoots where the score is flat, as a sigmoid's is at its ends."""


def newton_sums(
    tasks: Sequence[Task],
    objectives: Sequence[Objective],
    logits: Tensor,
    shifts: Tensor,
    weights: Tensor,
    keep: float,
) -> Tensor:
    """[batch, tasks] three times → [2, tasks]: by how much the scores with the usual offset fall
    short, and their slope in that offset.

    `logits` are each task's own, as in training. Adding `shifts` to them puts the usual offset in
    place of the row's. `keep` is the share of negatives that training sees.
    """
    if keep < 1:
        # Scoring meets all the negatives, so each that was kept stands for several.
        weights = weights * (logits.sigmoid() + (-logits).sigmoid() / keep)
        logits = logits + math.log(keep)
    targets: list[Tensor] = []
    scores: list[Tensor] = []
    slopes: list[Tensor] = []
    columns = zip(tasks, objectives, logits.unbind(1), shifts.unbind(1), strict=True)
    for task, objective, logit, shift in columns:
        if objective.is_linear:  # the logit is the same on both sides, and may dwarf the shift
            logit = torch.zeros_like(logit)
        target, score = objective.scores(logit), objective.scores(logit + shift)
        slope = objective.slopes(logit + shift)
        if task.after is not None:
            target = target * targets[task.after]
            score, slope = score * scores[task.after], slope * scores[task.after]
        targets.append(target)
        scores.append(score)
        slopes.append(slope)
    shortfalls = torch.stack(targets, 1) - torch.stack(scores, 1)
    return (torch.stack([shortfalls, torch.stack(slopes, 1)]) * weights).sum(1)


def largest_changes(tasks: Sequence[Task]) -> Tensor:
    """[tasks]: how far one step may move the offset."""
    return torch.tensor(
        [math.inf if task.objective.is_linear else _LARGEST_CHANGE for task in tasks]
    )


def change(sums: Tensor, largest: Tensor, step: int, batch_share: float) -> Tensor:
    """[2, tasks] from `newton_sums` → [tasks]: what step `step`, counted from 0, adds.

    `batch_share` is below 1 for an epoch's short last batch, which counts for that much less.
    """
    shortfall, slope = sums.unbind()
    step_size = batch_share * min(max(_FULL_STEPS / (step + 1), _LEAST_STEP_SIZE), 1)
    damped = (step_size * shortfall / slope).clamp(-largest, largest)
    return torch.where(slope > 0, damped, torch.zeros_like(damped))
