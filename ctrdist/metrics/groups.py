"""Ranks the scored rows of each group, and adds up the ranking metrics, on any device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ctrdist.metrics.ranking import Ranked, RankingMetric
from ctrdist.metrics.reports import Report


class GroupValues(NamedTuple):
    """By the group's number."""

    counted: Tensor
    """A mask of the groups that have a positive."""
    values: Tensor
    """[metrics, groups]. 0 where a group is not counted."""


class GroupMetrics:
    """One task's ranking metrics. Each group counts once, whatever its rows weigh."""

    def __init__(
        self, metrics: Sequence[RankingMetric], device: torch.device | None = None
    ) -> None:
        self.metrics = metrics
        self._sums = torch.zeros(1 + len(metrics), dtype=torch.float64, device=device)
        """The number of counted groups, and then each metric's sum over them."""

    def add(self, ranked: Ranked) -> None:
        """Each group must come whole."""
        counted, values = self._by_group(ranked)
        self._sums += torch.cat([counted[None], values]).sum(1)

    def join_workers(self) -> None:
        dist.all_reduce(self._sums)

    def added_to(self, report: Report) -> Report:
        """A task's other metrics, and these."""
        count, *sums = self._sums.tolist()
        names = [metric.name for metric in self.metrics]
        if count:
            values = {name: total / count for name, total in zip(names, sums, strict=True)}
            return report | values | {"ranked_groups": int(count)}
        undefined = report.get("undefined", {}) | dict.fromkeys(names, "no group has a positive")
        return report | dict.fromkeys(names) | {"ranked_groups": 0, "undefined": undefined}

    def influences(self, ranked: Ranked) -> dict[str, np.ndarray]:
        """For each defined metric: how far each of these groups moves it, by the group's number.

        Call it once all groups have been added.
        """
        count, *sums = self._sums.tolist()
        if not count:
            return {}
        counted, values = (part.cpu().numpy() for part in self._by_group(ranked))
        return {
            metric.name: counted * (of_groups - total / count) / count
            for metric, of_groups, total in zip(self.metrics, values, sums, strict=True)
        }

    def _by_group(self, ranked: Ranked) -> GroupValues:
        counted = ranked.summed(ranked.best_gains) > 0
        values = torch.stack([metric.of_groups(ranked) for metric in self.metrics])
        return GroupValues(counted, torch.where(counted, values, 0))


def ranked_rows(logits: Tensor, labels: Tensor, weights: Tensor | None, groups: Tensor) -> Ranked:
    """[rows] each, in any order. A group's number is below the count of rows.

    A row without a label or without weight comes last, and gains nothing.
    """
    counts = ~labels.isnan() if weights is None else ~labels.isnan() & (weights > 0)
    gains = torch.where(counts, labels.double().clamp(min=0), 0)
    logits = torch.where(counts, logits.double().nan_to_num(), -torch.inf)
    groups = groups.long()
    best_gains = gains[_falling_in_groups(gains, groups)]
    order = _falling_in_groups(logits, groups)
    groups, logits, gains = groups[order], logits[order], gains[order]

    rows = torch.arange(len(groups), device=groups.device)
    starts_a_group = groups != groups.roll(1)
    starts_a_tie = starts_a_group | (logits != logits.roll(1))
    group_starts = (rows * starts_a_group).cummax(0).values
    tie_starts = (rows * starts_a_tie).cummax(0).values

    def in_tie(values: Tensor) -> Tensor:
        return torch.zeros_like(values).index_add(0, tie_starts, values)[tie_starts]

    is_hit = (gains > 0).double()
    tie_rows, tie_hits = in_tie(torch.ones_like(gains)), in_tie(is_hit)
    hits_before = is_hit.cumsum(0) - is_hit
    is_first_with_hits = (hits_before[tie_starts] == hits_before[group_starts]) & (tie_hits > 0)
    # The tie's first hit is at a row if its other hits are all among the rows after that.
    rows_after = tie_rows - 1 - (rows - tie_starts)
    chances = (_log_choices(rows_after, tie_hits - 1) - _log_choices(tie_rows, tie_hits)).exp()
    places = (rows - group_starts).double()
    return Ranked(
        groups,
        places,
        gains=in_tie(gains) / tie_rows,
        hits=tie_hits / tie_rows,
        first_hits=torch.where(is_first_with_hits, chances, 0),
        best_places=places,
        best_gains=best_gains,
    )


def _falling_in_groups(values: Tensor, groups: Tensor) -> Tensor:
    order = values.argsort(descending=True, stable=True)
    return order[groups[order].argsort(stable=True)]


def _log_choices(n: Tensor, k: Tensor) -> Tensor:
    """ln (n choose k), which is −∞ for k > n."""
    return (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma()
