"""How far scores are from numeric labels."""

import math
from typing import TYPE_CHECKING

import numpy as np

from ctrdist.metrics.metric import MeanMetric, Scored, WeightedSums

if TYPE_CHECKING:
    from torch import Tensor


def _squared_error(rows: Scored) -> "Tensor":
    return (rows.scores - rows.labels).square()


def _absolute_error(rows: Scored) -> "Tensor":
    return (rows.scores - rows.labels).abs()


class RMSE(MeanMetric):
    name = "rmse"
    title = "RMSE"
    higher_is_better = False
    state = WeightedSums((_squared_error,))

    def value(self, sums: np.ndarray) -> float:
        return math.sqrt(super().value(sums))

    def influence(self, sums: np.ndarray, rows: Scored) -> np.ndarray:
        return super().influence(sums, rows) / (2 * (self.value(sums) or 1))


class MAE(MeanMetric):
    name = "mae"
    title = "MAE"
    higher_is_better = False
    state = WeightedSums((_absolute_error,))
