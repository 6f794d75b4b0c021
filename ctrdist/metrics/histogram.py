"""The state of the ranking metrics: the weight of the negatives and the positives at each logit."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ctrdist.metrics.metric import Scored, Undefined

if TYPE_CHECKING:
    from torch import Tensor

BINS = 2**18
"""Over asinh(logit) from −4 to 4. Logits within about 3e-5 of each other are ties."""
_ROC_POINTS = 200
_CALIBRATION_POINTS = 20


@dataclass(frozen=True)
class LogitHistogram:
    """A `State`: [BINS] for the negatives, and then [BINS] for the positives."""

    size: int = 2 * BINS

    def add(self, sums: "Tensor", rows: Scored) -> None:
        bins = bins_of(rows.logits)
        negatives, positives = sums.view(2, BINS)
        negatives.index_add_(0, bins, rows.weights * (1 - rows.labels))
        positives.index_add_(0, bins, rows.weights * rows.labels)


class Classes(NamedTuple):
    """[BINS] both, from the lowest logit to the highest."""

    negatives: np.ndarray
    positives: np.ndarray


def both_classes(sums: np.ndarray) -> Classes:
    """A `LogitHistogram`'s sums. Raises `Undefined` if the rows lack one of the classes."""
    classes = Classes(*sums.reshape(2, BINS))
    if not classes.positives.any():
        raise Undefined("no row is positive")
    if not classes.negatives.any():
        raise Undefined("no row is negative")
    return classes


def bins_of(logits: "Tensor") -> "Tensor":
    return ((logits.asinh() + 4) * (BINS / 8)).clamp(0, BINS - 1).long()


def share_below(weights: np.ndarray) -> np.ndarray:
    """For each bin: the share of the weight in lower bins, and half of that in itself."""
    return (weights.cumsum() - weights / 2) / weights.sum()


def roc_curve(classes: Classes) -> list[list[float]]:
    """The false and the true positive rates, at thresholds that are evenly spaced by weight."""
    points = (share_below(classes.negatives + classes.positives) * _ROC_POINTS).astype(int)
    curve = []
    for weights in classes:
        above = np.bincount(points, weights, _ROC_POINTS + 1)[::-1].cumsum()
        curve.append([0.0, *(above / weights.sum()).round(5).tolist()])
    return curve


def calibration_curve(classes: Classes) -> list[list[float]]:
    """The mean scores and the rates of positives, in groups of equal weight."""
    weights = classes.negatives + classes.positives
    groups = (share_below(weights) * _CALIBRATION_POINTS).astype(int)
    logits = np.sinh((np.arange(BINS) + 0.5) * (8 / BINS) - 4)
    scores = 1 / (1 + np.exp(-logits))
    totals = np.bincount(groups, weights)
    filled = totals > 0
    return [
        (np.bincount(groups, summed)[filled] / totals[filled]).tolist()
        for summed in (scores * weights, classes.positives)
    ]
