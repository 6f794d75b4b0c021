"""Fits `slope · logit + offset` for each task. The slope is positive, so no ranking changes."""

import torch
from torch import Tensor

from ctrdist.analysis.outcomes import name_of, read_outcomes
from ctrdist.errors import JobError
from ctrdist.export.format import Calibration
from ctrdist.formats.frames import Rows
from ctrdist.metrics.pending import task_weights
from ctrdist.objectives.objective import Objective
from ctrdist.score.predictor import Predictor

_MAX_ITERATIONS = 200


def fit_calibration(bundle: str, rows: Rows) -> Calibration:
    predictor = Predictor(bundle, verify=False)
    outcomes = read_outcomes(predictor, rows).outcomes
    all_weights = task_weights(predictor.job, outcomes.labels, outcomes.weights)
    calibration = []
    for number, task in enumerate(predictor.job.all_tasks):
        used = ~outcomes.labels[:, number].isnan() & (outcomes.weights > 0)
        logits = outcomes.logits[used, number].double()
        labels = outcomes.labels[used, number].double()
        weights = all_weights[used, number].double()
        if len(labels.unique()) < 2 or len(logits.unique()) < 2:
            raise JobError(
                f"--calibrate: {name_of(rows)} needs rows whose {task.label!r} and scores vary"
            )
        slope, offset = _best_line(task.objective, logits, labels, weights / weights.mean())
        if slope <= 0:
            raise JobError(
                f"--calibrate: in {name_of(rows)}, {task.label!r} does not rise with the score, "
                "so no correction could keep the model's ranking"
            )
        calibration.append((slope, offset))
    return calibration


def _best_line(
    objective: Objective, logits: Tensor, labels: Tensor, weights: Tensor
) -> tuple[float, float]:
    """The slope and offset with the least loss, by Newton's method. For clicks, Platt scaling."""
    labels = objective.calibration_labels(labels, weights)
    mean = logits.mean()
    deviation = logits.std()
    # The line is fitted to standardised logits, which keeps the Hessian well conditioned.
    inputs = torch.stack([(logits - mean) / deviation, torch.ones_like(logits)])
    mean_label = float(weights @ labels / weights.sum())
    line = logits.new_tensor([0, objective.logit_of(mean_label)])

    def loss(line: Tensor) -> float:
        return float(weights @ objective.losses(line @ inputs, labels))

    for _ in range(_MAX_ITERATIONS):
        gradient = inputs @ (weights * (objective.scores(line @ inputs) - labels))
        hessian = inputs * (weights * objective.slopes(line @ inputs)) @ inputs.T
        step = hessian.pinverse() @ gradient
        loss_now = loss(line)
        while loss(line - step) > loss_now:
            step /= 2
        line = line - step
        if step.abs().max() < 1e-9 * line.abs().max():
            break
    standard_slope, standard_offset = line
    slope = standard_slope / deviation
    return float(slope), float(standard_offset - slope * mean)
