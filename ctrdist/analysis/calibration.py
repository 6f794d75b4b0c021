"""Fits `slope · logit + offset` for each task. The slope is positive, so no ranking changes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ctrdist.analysis.outcomes import outcomes
from ctrdist.errors import JobError
from ctrdist.export.format import Calibration
from ctrdist.metrics.pending import task_weights
from ctrdist.objectives.objective import Objective
from ctrdist.score.predictor import Predictor

_MAX_ITERATIONS = 200


def fit_calibration(bundle: str, files: Sequence[str]) -> Calibration:
    predictor = Predictor(bundle, verify=False)
    rows = outcomes(predictor, files)
    all_weights = task_weights(predictor.job, rows.labels, rows.weights)
    calibration = []
    for number, task in enumerate(predictor.job.all_tasks):
        used = ~rows.labels[:, number].isnan() & (rows.weights > 0)
        logits, labels, weights = (
            matrix[used, number].double() for matrix in (rows.logits, rows.labels, all_weights)
        )
        if len(labels.unique()) < 2 or len(logits.unique()) < 2:
            raise JobError(
                f"--calibrate: {files[0]} needs rows whose {task.label!r} and scores vary"
            )
        slope, offset = _best_line(task.objective, logits, labels, weights / weights.mean())
        if slope <= 0:
            raise JobError(
                f"--calibrate: in {files[0]}, {task.label!r} does not rise with the score, "
                "so no correction could keep the model's ranking"
            )
        calibration.append((slope, offset))
    return calibration


def _best_line(
    objective: Objective, logits: Tensor, labels: Tensor, weights: Tensor
) -> tuple[float, float]:
    """The slope and offset with the least loss, by Newton's method. For clicks, Platt scaling."""
    labels = objective.calibration_labels(labels, weights)
    mean, deviation = logits.mean(), logits.std()
    inputs = torch.stack([(logits - mean) / deviation, torch.ones_like(logits)])
    mean_label = float(weights @ labels / weights.sum())
    line = logits.new_tensor([0, objective.logit_of(mean_label)])

    def loss(line: Tensor) -> float:
        return float(weights @ objective.losses(line @ inputs, labels))

    for _ in range(_MAX_ITERATIONS):
        gradient = inputs @ (weights * (objective.scores(line @ inputs) - labels))
        hessian = inputs * (weights * objective.slopes(line @ inputs)) @ inputs.T
        step, loss_now = hessian.pinverse() @ gradient, loss(line)
        while loss(line - step) > loss_now:
            step /= 2
        line = line - step
        if step.abs().max() < 1e-9 * line.abs().max():
            break
    slope = line[0] / deviation
    return float(slope), float(line[1] - slope * mean)
