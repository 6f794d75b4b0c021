"""Metrics from fixed-size sums, which can be added up over any number of rows and workers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ctrdist.config.job import Job
from ctrdist.config.tasks import ObjectiveName
from ctrdist.metrics.pending import Pending

BINS = 2**18
"""The AUC histogram's bins, over asinh(logit) from −4 to 4. Logits within about 3e-5 are ties."""


class Metrics:
    def __init__(self, task: ObjectiveName, device: torch.device | None = None) -> None:
        self.binary = task == "binary"
        self.state = torch.zeros(7 + 2 * BINS * self.binary, dtype=torch.float64, device=device)
        """Seven sums (see `result`), then weighted histograms of the negatives and positives."""

    def add(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        """A row whose label is NaN doesn't count, unless its score is not finite.

        One with the rate y counts as y of a positive and 1 − y of a negative.
        """
        broken, known = ~logits.isfinite(), (~labels.isnan()).double()
        logits, labels = logits.double().nan_to_num(0, 0, 0), labels.double().nan_to_num()
        weights = known if weights is None else known * weights
        if self.binary:
            losses = binary_cross_entropy_with_logits(logits, labels, reduction="none")
            terms = [losses, torch.where(logits > 0, labels, 1 - labels), logits.sigmoid()]
            bins, (negatives, positives) = _bins(logits), self.state[7:].view(2, -1)
            negatives.index_add_(0, bins, weights * (1 - labels))
            positives.index_add_(0, bins, weights * labels)
        else:
            terms = [(logits - labels).square(), (logits - labels).abs(), logits]
        weighted = [term * weights for term in (*terms, labels)]
        self.state[:7] += torch.stack([known, broken, weights, *weighted]).sum(1)

    def join_workers(self) -> None:
        dist.all_reduce(self.state)

    def result(self) -> dict[str, Any]:
        """A metric that the rows leave undefined is None, and `undefined` says why."""
        rows, broken, weight, loss, second, scores, labels = self.state[:7].tolist()
        names = ["auc", "logloss", "gini", "accuracy", "normalised_entropy", "calibration"]
        found: dict[str, float] = {}
        if broken:
            reason = f"{broken:,.0f} rows got a score that is not finite"
        elif not weight:
            reason = "no row has any weight" if rows else "no row has a label"
        elif self.binary:
            negatives, positives = self.histogram()
            reason = "no row is " + ("negative" if positives.any() else "positive")
            found = {"logloss": loss / weight, "accuracy": second / weight}
            if positives.any():
                found["calibration"] = scores / labels
            if positives.any() and negatives.any():
                auc, p = area_under_curve(negatives, positives), labels / weight
                entropy = -p * math.log(p) - (1 - p) * math.log1p(-p)
                found |= {
                    "auc": auc,
                    "gini": 2 * auc - 1,
                    "normalised_entropy": loss / weight / entropy,
                }
        else:
            reason, found = "", {"rmse": math.sqrt(loss / weight), "mae": second / weight}
        names = names if self.binary else ["rmse", "mae"]
        undefined = {name: reason for name in names if name not in found}
        result = {"rows": int(rows), **{name: found.get(name) for name in names}}
        result |= {"rows_not_finite": int(broken)} if broken else {}
        return result | ({"undefined": undefined} if undefined else {})

    def histogram(self) -> np.ndarray:
        """[2, bins]: the weight of the negatives, and of the positives, in each bin."""
        return self.state[7:].view(2, -1).cpu().numpy()

    def auc_interval(self) -> list[float] | None:
        """DeLong's 95% interval. A weight counts as that many rows."""
        negatives, positives = self.histogram()
        if min(negatives.sum(), positives.sum()) <= 1:
            return None
        auc = area_under_curve(negatives, positives)
        variance = sum(
            np.average((_share_below(other) - mean) ** 2, weights=own) / (own.sum() - 1)
            for own, other, mean in ((positives, negatives, auc), (negatives, positives, 1 - auc))
        )
        return [max(auc - 1.96 * variance**0.5, 0), min(auc + 1.96 * variance**0.5, 1)]

    def influence(self, logits: Tensor, labels: Tensor, weights: Tensor) -> dict[str, np.ndarray]:
        """For each metric that is defined, [rows]: how far each of these rows moves it.

        To first order, a metric's sampling error is the sum of its rows' influences. For the AUC
        they are DeLong's components. Call it once all rows have been added.
        """
        found, (_, _, total, _, _, _, clicks) = self.result(), self.state[:7].tolist()
        z, y = logits.double().cpu(), labels.double().cpu().nan_to_num().numpy()
        w, terms = (weights * ~labels.isnan()).double().cpu().numpy(), {}
        if found.get("auc") is not None:
            below = [_share_below(own)[_bins(z).numpy()] for own in self.histogram()]
            as_positive = (below[0] - found["auc"]) / clicks
            as_negative = (1 - below[1] - found["auc"]) / (total - clicks)
            terms["auc"] = y * as_positive + (1 - y) * as_negative
        if found.get("logloss") is not None:
            losses = np.logaddexp(0, z.numpy()) - y * z.numpy()
            terms["logloss"] = (losses - found["logloss"]) / total
        if found.get("calibration") is not None:
            terms["calibration"] = (z.sigmoid().numpy() - found["calibration"] * y) / clicks
        if (rmse := found.get("rmse")) is not None:
            terms["rmse"] = ((z.numpy() - y) ** 2 - rmse**2) / (2 * total * (rmse or 1))
            terms["mae"] = (np.abs(z.numpy() - y) - found["mae"]) / total
        return {name: w * term for name, term in terms.items()}

    def curves(self) -> dict[str, list[list[float]]]:
        """The ROC curve, and (mean score, positive rate) in twenty bins of equal weight."""
        if not self.binary or not self.histogram().any(1).all():
            return {}
        counts = self.histogram()
        weight = counts.sum(0)
        place = _share_below(weight)
        roc = [
            np.bincount((place * 200).astype(int), c, 201)[::-1].cumsum() / c.sum() for c in counts
        ]
        scores = 1 / (1 + np.exp(-np.sinh((np.arange(BINS) + 0.5) * (8 / BINS) - 4)))
        total, *sums = (
            np.bincount((place * 20).astype(int), w) for w in (weight, scores * weight, counts[1])
        )
        return {
            "roc": [[0.0, *rates.round(5).tolist()] for rates in roc],
            "calibration": [(s[total > 0] / total[total > 0]).tolist() for s in sums],
        }


class JobMetrics:
    """The `Metrics` of each task. A report is the first task's, with all of them under `tasks`."""

    def __init__(self, job: Job, device: torch.device | None = None) -> None:
        self._names, self.pending = list(job.tasks), Pending(job, device)
        self._by_depth = [
            [Metrics(objective.kind, device) for _ in range(len(earlier) + 1)]
            for objective, earlier in zip(job.all_tasks, self.pending.earlier, strict=True)
        ]

    @property
    def each(self) -> list[Metrics]:
        """Of the rows so far. With `after`, labelled rows stand in for those that are pending."""
        return [
            parts[0] if len(parts) == 1 else _weighted_sum(parts, self.pending.factors(task))
            for task, parts in enumerate(self._by_depth)
        ]

    def add(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        """[rows, tasks] twice, and [rows]."""
        self.pending.add(labels, weights)
        for task, parts in enumerate(self._by_depth):
            depths = self.pending.depths(task, labels)
            for depth, metrics in enumerate(parts):
                chosen = torch.where(depths == depth, labels[:, task], math.nan)
                metrics.add(logits[:, task], chosen, weights)

    def join_workers(self) -> None:
        for parts, sums in zip(self._by_depth, self.pending.sums, strict=True):
            for metrics in parts:
                metrics.join_workers()
            if len(parts) > 1:
                dist.all_reduce(sums)

    def report(self, of: Callable[[Metrics], dict[str, Any]] = Metrics.result) -> dict[str, Any]:
        reports = [of(metrics) for metrics in self.each]
        tasks = dict(zip(self._names, reports, strict=False))
        return reports[0] | ({"tasks": tasks} if tasks else {})


def _weighted_sum(parts: list[Metrics], factors: Tensor) -> Metrics:
    """Each part has seen all the scores, and the labels of some rows."""
    total, states = Metrics("binary"), torch.stack([part.state for part in parts])
    total.state = factors @ states
    rows, broken = states[:, :2].unbind(1)
    total.state[:2] = torch.stack([rows.sum(), broken[0]])
    return total


def by_task(report: dict[str, Any]) -> list[dict[str, Any]]:
    """Each task's part of a `JobMetrics` report."""
    return list(report.get("tasks", {"": report}).values())


def area_under_curve(negatives: np.ndarray, positives: np.ndarray) -> float:
    """The AUC, from the weights of the negatives and positives at each score, lowest first."""
    return float(np.average(_share_below(negatives), weights=positives))


def interval(value: float, influences: np.ndarray) -> list[float] | None:
    """The 95% interval, from the influences of independent rows or groups of rows."""
    if (count := len(influences)) < 2:
        return None
    margin = 1.96 * math.sqrt(np.square(influences).sum() * count / (count - 1))
    return [value - margin, value + margin]


def _bins(logits: Tensor) -> Tensor:
    return ((logits.asinh() + 4) * (BINS / 8)).clamp(0, BINS - 1).long()


def _share_below(weights: np.ndarray) -> np.ndarray:
    return (weights.cumsum() - weights / 2) / weights.sum()
