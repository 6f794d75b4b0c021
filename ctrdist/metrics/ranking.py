"""The metrics of a ranked list: `ndcg@k`, `recall@k` and `mrr`.

Each has a value for every group that has a positive, and is the mean of those. Rows with equal
scores count as they would on average in a random order.
"""

import re
from typing import TYPE_CHECKING, NamedTuple

from ctrdist.errors import JobError
from ctrdist.metrics.metric import MeanMetric, Metric, Scored, WeightedSums

if TYPE_CHECKING:
    from torch import Tensor

USUAL_TOP = 10


class Ranked(NamedTuple):
    """The places of some groups' lists: [places] each. Those without any gain may be left out."""

    groups: "Tensor"
    """A number below the count of places."""
    places: "Tensor"
    """From 0, by falling score."""
    gains: "Tensor"
    """The label that is expected at the place."""
    hits: "Tensor"
    """The chance that it is positive."""
    first_hits: "Tensor"
    """The chance that it is the group's first positive."""
    best_places: "Tensor"
    best_gains: "Tensor"
    """The group's labels, at their places in the best order."""

    def summed(self, values: "Tensor") -> "Tensor":
        """[places] → [places]: each group's sum, at the group's number."""
        return values.new_zeros(len(values)).index_add(0, self.groups, values)


class RankingMetric(Metric):
    higher_is_better = True

    def of_groups(self, ranked: Ranked) -> "Tensor":
        """By the group's number. It may be NaN for a group without a positive."""
        raise NotImplementedError


class NDCG(RankingMetric):
    """As scikit-learn's `ndcg_score`, in which a row's gain is its label."""

    def __init__(self, top: int) -> None:
        self.top = top
        self.name = f"ndcg@{top}"
        self.title = f"NDCG@{top}"

    def of_groups(self, ranked: Ranked) -> "Tensor":
        def discounted(gains: "Tensor", places: "Tensor") -> "Tensor":
            return ranked.summed(gains * (places < self.top) / (places + 2).log2())

        best = discounted(ranked.best_gains, ranked.best_places)
        return discounted(ranked.gains, ranked.places) / best


class Recall(RankingMetric):
    """The share of a group's positives that are among its first `top` rows."""

    def __init__(self, top: int) -> None:
        self.top = top
        self.name = f"recall@{top}"
        self.title = f"recall@{top}"

    def of_groups(self, ranked: Ranked) -> "Tensor":
        return ranked.summed(ranked.hits * (ranked.places < self.top)) / ranked.summed(ranked.hits)


class ReciprocalRank(RankingMetric):
    """1 / the rank of a group's first positive."""

    name = "mrr"
    title = "MRR"

    def of_groups(self, ranked: Ranked) -> "Tensor":
        return ranked.summed(ranked.first_hits / (ranked.places + 1))


class PlaceMetric(MeanMetric):
    """A ranking metric for rows that each stand for a list with one positive. A row's logit is
    minus the place of that."""

    higher_is_better = True

    def __init__(self, of_lists: RankingMetric) -> None:
        self.name = of_lists.name
        self.title = of_lists.title
        self.state = WeightedSums((self._of_rows,))
        self._of_lists = of_lists

    def _of_rows(self, rows: Scored) -> "Tensor":
        ones = rows.logits.new_ones(len(rows.logits))
        each_alone = ones.cumsum(0).long() - 1
        ranked = Ranked(each_alone, -rows.logits, ones, ones, ones, 0 * ones, ones)
        return self._of_lists.of_groups(ranked)


def metrics_at(top: int) -> tuple[RankingMetric, ...]:
    if top < 1:
        raise JobError(f"--top must be at least 1, but is {top}")
    return NDCG(top), Recall(top), ReciprocalRank()


def metrics_with(name: str) -> tuple[RankingMetric, ...]:
    """All three, at the k of the metric of this name. Empty if it is no ranking metric."""
    match = re.fullmatch(r"mrr|(?:ndcg|recall)@([1-9]\d{0,8})", name)
    return metrics_at(int(match[1] or USUAL_TOP)) if match else ()
