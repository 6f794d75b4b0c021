"""Fits `slope · logit + offset` for each task. The slope is positive, so no ranking changes."""

from collections.abc import Sequence

import numpy as np

from ctrdist.analysis.outcomes import outcomes
from ctrdist.errors import JobError
from ctrdist.export.format import Calibration
from ctrdist.metrics.pending import task_weights
from ctrdist.score.predictor import Predictor

_MAX_ITERATIONS = 200


def fit_calibration(bundle: str, files: Sequence[str]) -> Calibration:
    predictor = Predictor(bundle, verify=False)
    found, fitted = outcomes(predictor, files), []
    weights = task_weights(predictor.job, found.labels, found.weights)
    for task, objective in enumerate(predictor.job.all_tasks):
        used = ~found.labels[:, task].isnan() & (found.weights > 0)
        z, y, w = (
            x.double().numpy()
            for x in (found.logits[used, task], found.labels[used, task], weights[used, task])
        )
        if len(np.unique(y)) < 2 or len(np.unique(z)) < 2:
            raise JobError(
                f"--calibrate: {files[0]} needs rows whose {objective.label!r} and scores vary"
            )
        slope, offset = (
            _platt(z, y, w / w.mean()) if objective.binary else np.polyfit(z, y, 1, w=w**0.5)
        )
        if slope <= 0:
            raise JobError(
                f"--calibrate: in {files[0]}, {objective.label!r} does not rise with the score, "
                "so no correction could keep the model's ranking"
            )
        fitted.append((float(slope), float(offset)))
    return fitted


def _platt(z: np.ndarray, y: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Platt scaling, by Newton's method. Its smoothed labels keep the slope finite."""
    positives, negatives = y @ w, (1 - y) @ w
    y = y * (positives + 1) / (positives + 2) + (1 - y) / (negatives + 2)
    x, theta = np.stack([z, np.ones_like(z)]), np.array([0, np.log(positives / negatives)])

    def loss(theta: np.ndarray) -> float:
        return float(w @ (np.logaddexp(0, theta @ x) - y * (theta @ x)))

    for _ in range(_MAX_ITERATIONS):
        p = np.exp(-np.logaddexp(0, -theta @ x))
        step, now = np.linalg.lstsq(x * (w * p * (1 - p)) @ x.T, x @ (w * (p - y)))[0], loss(theta)
        while loss(theta - step) > now:
            step /= 2
        theta = theta - step
        if np.abs(step).max() < 1e-8:
            break
    return theta
