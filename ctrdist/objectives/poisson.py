"""A count, such as a user's purchases in a week. The logit is the logarithm of its mean."""

import math
from typing import TYPE_CHECKING

from ctrdist.config.job import Job
from ctrdist.config.tasks import Task
from ctrdist.features.cells import Cells
from ctrdist.metrics.metric import MeanMetric, Scored, WeightedSums
from ctrdist.metrics.probabilities import ScoreOverLabel
from ctrdist.metrics.residuals import MAE, RMSE
from ctrdist.objectives.objective import Labels, Objective

if TYPE_CHECKING:
    from torch import Tensor

_LEAST_MEAN = 1e-6


def _half_deviance(logits: "Tensor", labels: "Tensor") -> "Tensor":
    """The negative log-likelihood, less that of a model which knows the labels."""
    return logits.exp() - labels * logits + labels.xlogy(labels) - labels


def _deviance(rows: Scored) -> "Tensor":
    return 2 * _half_deviance(rows.logits, rows.labels)


class Deviance(MeanMetric):
    name = "deviance"
    title = "deviance"
    higher_is_better = False
    state = WeightedSums((_deviance,))


class Poisson(Objective):
    metrics = (Deviance(), RMSE(), MAE(), ScoreOverLabel())
    judged = ("deviance",)

    def read_labels(self, column: Cells, task: Task, job: Job) -> Labels:
        """A label need not be whole: it may be a count divided by its row's weight."""
        labels = super().read_labels(column, task, job)
        column.reject(labels.values < 0, "is not a count, which must be 0 or more")
        return labels

    def losses(self, logits: "Tensor", labels: "Tensor") -> "Tensor":
        return _half_deviance(logits, labels)

    def scores(self, logits: "Tensor") -> "Tensor":
        return logits.exp()

    def slopes(self, logits: "Tensor") -> "Tensor":
        return logits.exp()

    def logit_of(self, score: float) -> float:
        return math.log(max(score, _LEAST_MEAN))
