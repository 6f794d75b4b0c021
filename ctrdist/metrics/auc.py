"""The area under the ROC curve."""

import math

import numpy as np

from ctrdist.metrics.histogram import Classes, LogitHistogram, bins_of, both_classes, share_below
from ctrdist.metrics.metric import Metric, Scored


class AUC(Metric):
    name = "auc"
    title = "AUC"
    higher_is_better = True
    state = LogitHistogram()

    def value(self, sums: np.ndarray) -> float:
        return _area(both_classes(sums))

    def influence(self, sums: np.ndarray, rows: Scored) -> np.ndarray:
        """DeLong's components."""
        negatives, positives = classes = both_classes(sums)
        auc, bins = _area(classes), bins_of(rows.logits).numpy()
        as_positive = (share_below(negatives)[bins] - auc) / positives.sum()
        as_negative = (1 - share_below(positives)[bins] - auc) / negatives.sum()
        labels = rows.labels.numpy()
        return labels * as_positive + (1 - labels) * as_negative

    def tolerance(self, value: float) -> float:
        return 0.003


class Gini(Metric):
    name = "gini"
    title = "Gini coefficient"
    higher_is_better = True
    state = LogitHistogram()
    is_headline = False

    def value(self, sums: np.ndarray) -> float:
        return 2 * _area(both_classes(sums)) - 1


def delong_interval(classes: Classes) -> list[float] | None:
    """The AUC's 95% interval. A weight counts as that many rows."""
    negatives, positives = classes
    if min(negatives.sum(), positives.sum()) <= 1:
        return None
    auc = _area(classes)
    of_positives = np.average((share_below(negatives) - auc) ** 2, weights=positives)
    of_negatives = np.average((1 - share_below(positives) - auc) ** 2, weights=negatives)
    variance = of_positives / (positives.sum() - 1) + of_negatives / (negatives.sum() - 1)
    margin = 1.96 * math.sqrt(variance)
    return [max(auc - margin, 0), min(auc + margin, 1)]


def _area(classes: Classes) -> float:
    return float(np.average(share_below(classes.negatives), weights=classes.positives))
