"""Adds scored rows up into the states of each task's metrics, on any device."""

import contextlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ctrdist.config.job import Job
from ctrdist.metrics import histogram
from ctrdist.metrics.auc import delong_interval
from ctrdist.metrics.groups import GroupMetrics, ranked_rows
from ctrdist.metrics.metric import Metric, Scored, State, Undefined
from ctrdist.metrics.pending import Pending
from ctrdist.metrics.ranking import RankingMetric
from ctrdist.metrics.reports import Report, joined_report

if TYPE_CHECKING:
    from ctrdist.objectives.objective import Objective

_COUNTS = 3
"""Before the states: the labelled rows, the rows whose score is not finite, and the weight."""


class TaskMetrics:
    """The metrics of one objective, over the rows that have been added."""

    def __init__(self, objective: "Objective", device: torch.device | None = None) -> None:
        self.objective = objective
        self._places: dict[State, slice] = {}
        size = _COUNTS
        for state in dict.fromkeys(metric.state for metric in objective.metrics):
            self._places[state] = slice(size, size + state.size)
            size += state.size
        self.sums = torch.zeros(size, dtype=torch.float64, device=device)

    def add(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        """[rows] each. A row whose label is NaN doesn't count, unless its score is not finite."""
        rows = self._scored(logits, labels, weights)
        not_finite = ~(logits.isfinite() & self.objective.scores(logits).isfinite())
        self.sums[:_COUNTS] += torch.stack([~labels.isnan(), not_finite, rows.weights]).sum(1)
        for state, place in self._places.items():
            state.add(self.sums[place], rows)

    def join_workers(self) -> None:
        dist.all_reduce(self.sums)

    def result(self) -> Report:
        """A metric that the rows leave undefined is None, and `undefined` says why."""
        rows, not_finite, _ = self.sums[:_COUNTS].tolist()
        report: Report = {"rows": int(rows)}
        undefined = {}
        for metric in self.objective.metrics:
            try:
                report[metric.name] = self._value(metric)
            except Undefined as reason:
                report[metric.name] = None
                undefined[metric.name] = str(reason)
        if not_finite:
            report["rows_not_finite"] = int(not_finite)
        if undefined:
            report["undefined"] = undefined
        return report

    def influences(self, logits: Tensor, labels: Tensor, weights: Tensor) -> dict[str, np.ndarray]:
        """For each headline metric that is defined, [rows]: how far each of these rows moves it.

        Call it once all rows have been added.
        """
        rows = self._scored(logits.cpu(), labels.cpu(), weights.cpu())
        values = self.result()
        return {
            metric.name: rows.weights.numpy() * metric.influence(self._sums_of(metric.state), rows)
            for metric in self.objective.metrics
            if metric.is_headline and values[metric.name] is not None
        }

    def auc_interval(self) -> list[float] | None:
        classes = self._classes()
        return delong_interval(classes) if classes else None

    def curves(self) -> Report:
        if not (classes := self._classes()):
            return {}
        return {
            "roc": histogram.roc_curve(classes),
            "calibration": histogram.calibration_curve(classes),
        }

    def _value(self, metric: Metric) -> float:
        rows, not_finite, weight = self.sums[:_COUNTS].tolist()
        if not_finite:
            raise Undefined(f"{not_finite:,.0f} rows got a score that is not finite")
        if not weight:
            raise Undefined("no row has any weight" if rows else "no row has a label")
        return metric.value(self._sums_of(metric.state))

    def _classes(self) -> histogram.Classes | None:
        """None unless the objective ranks two classes, and the rows have both."""
        state = histogram.LogitHistogram()
        if state in self._places:
            with contextlib.suppress(Undefined):
                return histogram.both_classes(self._sums_of(state))
        return None

    def _sums_of(self, state: State) -> np.ndarray:
        return self.sums[self._places[state]].cpu().numpy()

    def _scored(self, logits: Tensor, labels: Tensor, weights: Tensor | None) -> Scored:
        has_label = (~labels.isnan()).double()
        logits = logits.double().nan_to_num(0, 0, 0)
        return Scored(
            logits,
            self.objective.scores(logits),
            labels.double().nan_to_num(),
            has_label if weights is None else has_label * weights,
        )


class JobMetrics:
    """The metrics of each task of a job, with any `ranking` metrics."""

    def __init__(
        self, job: Job, device: torch.device | None = None, ranking: Sequence[RankingMetric] = ()
    ) -> None:
        self._job = job
        self.of_groups = [GroupMetrics(ranking, device) for _ in job.all_tasks] if ranking else []
        self.pending = Pending(job, device)
        self._popular = TaskMetrics(job.all_tasks[0].objective, device) if job.retrieval else None
        self._by_depth = [
            [TaskMetrics(task.objective, device) for _ in range(len(earlier) + 1)]
            for task, earlier in zip(job.all_tasks, self.pending.earlier, strict=True)
        ]

    @property
    def each(self) -> list[TaskMetrics]:
        """Of the rows so far. With `after`, labelled rows stand in for those that are pending."""
        return [
            parts[0] if len(parts) == 1 else _weighted_sum(parts, self.pending.factors(task))
            for task, parts in enumerate(self._by_depth)
        ]

    def add(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        """[rows, tasks] twice, and [rows]. For retrieval, `logits` has a second column, which is
        that of a model that orders the items by their popularity."""
        if self._popular:
            self._popular.add(logits[:, 1], labels[:, 0], weights)
        self.pending.add(labels, weights)
        for task, parts in enumerate(self._by_depth):
            depths = self.pending.depths(task, labels)
            for depth, metrics in enumerate(parts):
                labels_at_depth = torch.where(depths == depth, labels[:, task], math.nan)
                metrics.add(logits[:, task], labels_at_depth, weights)

    def add_groups(
        self, logits: Tensor, labels: Tensor, weights: Tensor | None, groups: Tensor
    ) -> None:
        """For the ranking metrics. The rows are whole groups, as `ranked_rows` takes them."""
        for task, metrics in enumerate(self.of_groups):
            metrics.add(ranked_rows(logits[:, task], labels[:, task], weights, groups))

    def join_workers(self) -> None:
        if self._popular:
            self._popular.join_workers()
        for of_groups in self.of_groups:
            of_groups.join_workers()
        for parts, pending_sums in zip(self._by_depth, self.pending.sums, strict=True):
            for metrics in parts:
                metrics.join_workers()
            if len(parts) > 1:
                dist.all_reduce(pending_sums)

    def report(self, with_intervals: bool = False) -> Report:
        reports = []
        for task, metrics in enumerate(self.each):
            report = metrics.result()
            if with_intervals and metrics.objective.is_binary:
                report["auc_interval"] = metrics.auc_interval()
            if self._popular:
                report["popular"] = self._popular.result()
            reports.append(self.of_groups[task].added_to(report) if self.of_groups else report)
        return joined_report(self._job, reports)

    def curves(self) -> Report:
        return joined_report(self._job, [metrics.curves() for metrics in self.each])


def _weighted_sum(parts: list[TaskMetrics], factors: Tensor) -> TaskMetrics:
    """Each part has seen all the scores, and the labels of some rows."""
    sums = torch.stack([part.sums for part in parts])
    total = TaskMetrics(parts[0].objective)
    total.sums = factors @ sums
    rows, not_finite = sums[:, :2].unbind(1)  # counts, which take no factor
    total.sums[:2] = torch.stack([rows.sum(), not_finite[0]])
    return total
