"""Which item a user chooses: a softmax over all items, estimated from a sample of them.

The correction for how often an item is drawn is that of Yi et al., "Sampling-Bias-Corrected Neural
Modeling for Large Corpus Item Recommendations", 2019. The chosen item is always there, so it takes
none (Khrylchenko et al., "Correcting the LogQ Correction", 2025).

Every row has the label 1. What the metrics take as its logit is minus its item's place, from 0,
among all the items that its user hasn't had.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ctrdist.config.job import Job
from ctrdist.config.tasks import Task
from ctrdist.features.cells import Cells
from ctrdist.features.events import item_keys
from ctrdist.metrics.ranking import USUAL_TOP, PlaceMetric, metrics_at
from ctrdist.objectives.objective import Labels, MetricLimit, Objective

if TYPE_CHECKING:
    from torch import Tensor


class Candidates(NamedTuple):
    """The distinct items of one rank's batch, as arrays or tensors. The negatives come first."""

    dense: Any
    """[candidates, dense width]"""
    chosen: Any
    """[rows]: each row's own item among them."""
    log_chances: Any
    """[negatives]: the logarithm of each one's chance to be among the negatives."""


class Retrieval(Objective):
    metrics = tuple(map(PlaceMetric, metrics_at(USUAL_TOP)))
    judged = (metrics[0].name, metrics[1].name)

    def at_top(self, top: int) -> "Retrieval":
        objective = Retrieval()
        objective.metrics = tuple(map(PlaceMetric, metrics_at(top)))
        objective.judged = (objective.metrics[0].name, objective.metrics[1].name)
        return objective

    def read_labels(self, column: Cells, task: Task, job: Job) -> Labels:
        return Labels(np.where(item_keys(column, job) == 0, np.nan, 1))

    def problem_of_no_label(self, task: Task) -> str:
        return "is no item, and each event needs one"

    def describe_mean(self, mean: float) -> str:
        return "no label"

    def scores(self, logits: "Tensor") -> "Tensor":
        return logits

    def broken_past(self, job: Job, label_deviation: Callable[[], float]) -> MetricLimit:
        """Its cosines can't diverge, except to NaN."""
        return MetricLimit("mrr", math.inf)


def sampled_softmax_losses(users: "Tensor", items: "Tensor", candidates: Candidates) -> "Tensor":
    """[rows, dim] and [candidates, dim], whose products are the logits → [rows]

    A row's own item takes the column that it has as a negative, which masks that accidental hit.
    If it is no negative, it takes a spare last column.
    """
    count = candidates.log_chances.shape[0]
    negatives = items.new_zeros(count + 1, items.shape[1])
    negatives[:count] = items[:count]
    corrections = items.new_full((count + 1,), -math.inf)
    corrections[:count] = -candidates.log_chances
    own_column = candidates.chosen.clamp(max=count)[:, None]
    own_logit = (users * items.index_select(0, candidates.chosen)).sum(1, keepdim=True)
    logits = corrections.addmm(users, negatives.T).scatter_(1, own_column, own_logit)
    return -logits.log_softmax(1).gather(1, own_column).squeeze(1)
