"""What an objective is: it owns a task's labels, its loss, its scores and its metrics.

Ray's preparing tasks read labels, so importing an objective must not load torch.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ctrdist.config.job import Job
from ctrdist.config.markers import Markers, number_markers
from ctrdist.config.tasks import OBJECTIVES, Task
from ctrdist.features import cells
from ctrdist.features.cells import Cells
from ctrdist.metrics.metric import Metric
from ctrdist.metrics.ranking import RankingMetric, metrics_with

if TYPE_CHECKING:
    from torch import Tensor


class Labels(NamedTuple):
    values: np.ndarray
    """[rows]. A missing label is NaN."""
    negatives: tuple[int, ...] = ()
    """The numbers with which these rows say "no click": 0, −1 or both."""


class MetricLimit(NamedTuple):
    metric: str
    most: float


class Objective:
    """A subclass gives at least `metrics`, `judged`, `losses`, `scores`, `slopes` and `logit_of`.

    The loss must fall fastest along `label − score`, as that of a generalised linear model with
    its canonical link does. Calibration and `train_only` features rest on that.
    """

    metrics: tuple[Metric, ...]
    """The first is the default of `validation.metric`."""
    judged: tuple[str, ...]
    """The metrics on which `compare` and an update's checks can find a model to be worse."""
    is_binary = False
    """Whether a label says if something happened. `after` and `positive` need that."""
    is_linear = False
    """Whether the score is the logit. It has the label's unit then, which the network takes out."""

    # Labels

    def read_labels(self, column: Cells, task: Task, job: Job) -> Labels:
        """Rejects the rows whose cell is neither a label nor missing."""
        return Labels(cells.numbers(column, self.markers(job)))

    def markers(self, job: Job) -> Markers:
        """The values that mean "no label"."""
        return job.data.missing if "marked_labels" in job.legacy else number_markers(job)

    def problem_of_no_label(self, task: Task) -> str:
        """What is wrong with a cell that must have a label, and is missing."""
        return "is not a number, which a label must be"

    def describe_mean(self, mean: float) -> str:
        return f"mean label {mean:.4g}"

    # The model. Each tensor has one value for each row.

    def losses(self, logits: "Tensor", labels: "Tensor") -> "Tensor":
        raise NotImplementedError

    def scores(self, logits: "Tensor") -> "Tensor":
        raise NotImplementedError

    def slopes(self, logits: "Tensor") -> "Tensor":
        """The derivative of `scores`."""
        raise NotImplementedError

    def logit_of(self, score: float) -> float:
        """The inverse of `scores`. It is finite for any mean label."""
        raise NotImplementedError

    def calibration_labels(self, labels: "Tensor", weights: "Tensor") -> "Tensor":
        """The labels that a calibration is fitted to. The weights have the mean 1."""
        return labels

    # Metrics

    def at_top(self, top: int) -> "Objective":
        """The same, with any of its `metrics` that have a k at this one."""
        return self

    def metric(self, name: str) -> Metric:
        metrics = (*self.metrics, *self.ranking_metrics(name))
        return next(metric for metric in metrics if metric.name == name)

    def ranking_metrics(self, name: str = "mrr") -> tuple[RankingMetric, ...]:
        """Those for groups of rows, at the k of the one of this name. Empty for another name."""
        return metrics_with(name)

    def broken_past(self, job: Job, label_deviation: Callable[[], float]) -> MetricLimit:
        """A model that does worse than this on its own training rows has diverged."""
        return MetricLimit("rmse", 100 * max(label_deviation(), 1))

    def highest_sane_loss(self, job: Job) -> float:
        """A higher training loss than this shows that a model was already diverging."""
        return math.inf


def named_metric(name: str) -> Metric | None:
    """That of any objective, or of a ranked list."""
    of_rows = (metric for kind in OBJECTIVES.values() for metric in kind.metrics)
    return next((m for m in (*of_rows, *metrics_with(name)) if m.name == name), None)
