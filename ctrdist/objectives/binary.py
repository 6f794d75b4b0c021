"""The probability of a click, trained on the log loss."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ctrdist.config.job import Job
from ctrdist.config.markers import Markers, flag_markers
from ctrdist.config.tasks import Task
from ctrdist.features.cells import NO_NUMBER, Cells, distinct_texts, numbers_among
from ctrdist.metrics.metric import load_metrics
from ctrdist.objectives.objective import Labels, MetricLimit, Objective

if TYPE_CHECKING:
    from torch import Tensor

POSITIVE = ("1", "+1", "true", "yes")
NEGATIVE = ("0", "-1", "false", "no")
_WORST_LOG_LOSS = 10
"""Always predicting the click rate gives 0.69 or less."""
_NOT_A_LABEL = np.inf


class Binary(Objective):
    metrics = load_metrics(
        "auc:AUC",
        "probabilities:LogLoss",
        "pr_auc:AveragePrecision",
        "auc:Gini",
        "probabilities:Accuracy",
        "probabilities:NormalisedEntropy",
        "probabilities:ScoreOverLabel",
    )
    judged = ("auc", "logloss")
    is_binary = True

    def read_labels(self, column: Cells, task: Task, job: Job) -> Labels:
        """1 for a click, 0 for none, or a rate between them."""
        takes_rates = not task.positive and "whole_labels" not in job.legacy
        distinct, codes = distinct_texts(column)
        numbers = numbers_among(column.holding(distinct))
        is_rate = (numbers > 0) & (numbers < 1) & takes_rates
        meanings = np.where(is_rate, numbers, np.nan)
        meaning_of = _meaning_of_text(task, self.markers(job))
        meanings[~is_rate] = [meaning_of(text) for text in distinct.filter(~is_rate).to_pylist()]
        labels = meanings[codes]
        column.reject(labels == _NOT_A_LABEL, f"is not a label; use {_expected_labels(task)}")
        negatives = tuple(value for value in (0, -1) if (labels == value).any())
        return Labels(labels.clip(0, 1), negatives)

    def markers(self, job: Job) -> Markers:
        return job.data.missing if "marked_labels" in job.legacy else flag_markers(job)

    def problem_of_no_label(self, task: Task) -> str:
        return f"is not a label. {if_empty_is_negative(task)}"

    def describe_mean(self, mean: float) -> str:
        return f"{mean:.2%} positive"

    def losses(self, logits: "Tensor", labels: "Tensor") -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(logits, labels, reduction="none")

    def scores(self, logits: "Tensor") -> "Tensor":
        return logits.sigmoid()

    def slopes(self, logits: "Tensor") -> "Tensor":
        return logits.sigmoid() * (-logits).sigmoid()

    def logit_of(self, score: float) -> float:
        rate = min(max(score, 1e-6), 1 - 1e-6)
        return math.log(rate / (1 - rate))

    def calibration_labels(self, labels: "Tensor", weights: "Tensor") -> "Tensor":
        """Platt's smoothed labels, which keep the slope finite on rows that a score separates."""
        positives, negatives = labels @ weights, (1 - labels) @ weights
        return labels * (positives + 1) / (positives + 2) + (1 - labels) / (negatives + 2)

    def broken_past(self, job: Job, label_deviation: Callable[[], float]) -> MetricLimit:
        return MetricLimit("logloss", self.highest_sane_loss(job))

    def highest_sane_loss(self, job: Job) -> float:
        return _WORST_LOG_LOSS - math.log(job.data.keep_negatives)


def label_word(text: str) -> str:
    """Normalises a label for comparison: `1.0` becomes `1`, and letter case is ignored."""
    word = text.strip().casefold()
    whole, _, decimals = word.partition(".")
    is_whole_number = whole.lstrip("+-").isdigit() and not decimals.strip("0")
    return whole if is_whole_number else word


def if_empty_is_negative(task: Task) -> str:
    keys = f"{task.key}.negative: ''"
    if not task.positive:
        keys = f"{task.key}.positive: 1 and {keys}"
    return (
        "If an empty cell means that nothing happened, as after a left join, write 0 there, or "
        f"set {keys}"
    )


def _meaning_of_text(task: Task, missing: Markers) -> Callable[[str], float]:
    """A label of −1 stays −1, so that a mix of 0 and −1 can be caught."""
    positive = [label_word(word) for word in task.positive or POSITIVE]
    absent = ["", *map(label_word, missing)]
    if task.positive:
        negative = [label_word(word) for word in task.negative or ()]
    else:
        negative = list(NEGATIVE)
        absent += NO_NUMBER

    def meaning_of(text: str) -> float:
        word = label_word(text)
        if word in positive:
            return 1
        if word in negative:
            return -1 if word == "-1" and not task.positive else 0
        if word in absent:
            return np.nan
        return _NOT_A_LABEL if negative else 0  # without a `negative`, all other values are

    return meaning_of


def _expected_labels(task: Task) -> str:
    if task.positive:
        return " or ".join(map(repr, (*task.positive, *(task.negative or ["another"]))))
    return (
        "0/1, -1/1, true/false, yes/no or a rate from 0 to 1, or name the click's value in "
        f"{task.key}.positive"
    )
