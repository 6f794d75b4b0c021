"""How well scores do as probabilities: the log loss, calibration and accuracy."""

import math
from typing import TYPE_CHECKING

import numpy as np

from ctrdist.metrics.metric import MeanMetric, Metric, Scored, Undefined, WeightedSums

if TYPE_CHECKING:
    from torch import Tensor


def _log_loss(rows: Scored) -> "Tensor":
    return rows.logits.logaddexp(rows.logits.new_zeros(())) - rows.labels * rows.logits


def _is_right(rows: Scored) -> "Tensor":
    return rows.labels.where(rows.logits > 0, 1 - rows.labels)


def _scores(rows: Scored) -> "Tensor":
    return rows.scores


def _positives(rows: Scored) -> "Tensor":
    return rows.labels


def _negatives(rows: Scored) -> "Tensor":
    return 1 - rows.labels


class LogLoss(MeanMetric):
    name = "logloss"
    title = "log loss"
    higher_is_better = False
    state = WeightedSums((_log_loss,))


class Accuracy(MeanMetric):
    name = "accuracy"
    title = "accuracy"
    higher_is_better = True
    state = WeightedSums((_is_right,))
    is_headline = False


class NormalisedEntropy(Metric):
    """The log loss, divided by that of always predicting the rate of positives."""

    name = "normalised_entropy"
    title = "normalised entropy"
    higher_is_better = False
    state = WeightedSums((_log_loss, _positives, _negatives))
    is_headline = False

    def value(self, sums: np.ndarray) -> float:
        weight, loss, positives, negatives = sums.tolist()
        if not positives:
            raise Undefined("no row is positive")
        if not negatives:
            raise Undefined("no row is negative")
        entropy = -sum(part * math.log(part / weight) for part in (positives, negatives))
        return loss / entropy


class ScoreOverLabel(Metric):
    """The mean score, divided by the mean label."""

    name = "calibration"
    title = "calibration"
    higher_is_better = None
    state = WeightedSums((_scores, _positives))

    def value(self, sums: np.ndarray) -> float:
        _, scores, labels = sums.tolist()
        if not labels:
            raise Undefined("no row is positive")
        return scores / labels

    def influence(self, sums: np.ndarray, rows: Scored) -> np.ndarray:
        _, _, labels = sums.tolist()
        return (rows.scores - self.value(sums) * rows.labels).numpy() / labels
