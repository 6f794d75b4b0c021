"""`ctrdist compare`: two models on the same rows, with paired intervals for their differences."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctrdist.analysis.labelled import group_column
from ctrdist.analysis.outcomes import numbered_groups, read_outcomes
from ctrdist.analysis.wording import Gap
from ctrdist.config.job import Job
from ctrdist.errors import JobError
from ctrdist.formats.frames import Rows
from ctrdist.metrics.accumulator import TaskMetrics
from ctrdist.metrics.groups import GroupMetrics, ranked_rows
from ctrdist.metrics.intervals import interval
from ctrdist.metrics.pending import task_weights
from ctrdist.metrics.ranking import RankingMetric, metrics_at
from ctrdist.metrics.reports import Report
from ctrdist.objectives.objective import Objective
from ctrdist.score.reader import BundleReader

FEW_GROUPS = 30
_ROUNDING = 1e-12
"""Two models with the same ranking get AUCs that differ by rounding, and no spread to hide it."""


class _SharedTask(NamedTuple):
    """The number that a task has in each model."""

    in_a: int
    in_b: int


class _PairedRows(NamedTuple):
    """The rows for which both models have a task's label. [rows] each."""

    a_logits: Tensor
    b_logits: Tensor
    labels: Tensor
    weights: Tensor
    groups: np.ndarray | None
    """The number of each row's group, from 0. None if the rows are independent."""


class _Measured(NamedTuple):
    """One model's metrics, and each row's or group's influence on those that are defined."""

    values: Report
    influences: dict[str, np.ndarray]


class _Comparison(NamedTuple):
    figures: Report
    worse: list[str]
    """A sentence for each metric on which B is clearly worse."""
    verdict: str
    """A sentence without its full stop."""

    def report(self) -> Report:
        return self.figures | {"worse": self.worse, "verdict": f"{self.verdict}."}


def compare(a: BundleReader, b: BundleReader, rows: Rows, group_by: str | None, top: int) -> Report:
    """Tasks are matched by their label's column. The first one's figures are also at the top.

    Each model reads the rows itself, so they must come in the same order each time.
    """
    shared_tasks = _shared_tasks(a.job, b.job)
    group_by = group_by or group_column(b, rows) or group_column(a, rows)
    ranking = metrics_at(top)
    if not group_by or a.job.retrieval:  # whose own metrics are those
        ranking = ()
    # A model that was made to rank is judged by its NDCG first.
    judged_first = [metric.name for metric in ranking[:1] if a.job.data.group or b.job.data.group]
    of_a, group_keys = read_outcomes(a, rows, group_by)
    of_b = read_outcomes(b, rows, group_by).outcomes
    if len(of_a) != len(of_b):
        raise JobError(f"A reads {len(of_a):,} rows, but B {len(of_b):,}")
    weights = task_weights(a.job, of_a.labels, of_a.weights)
    comparisons = {}
    for in_a, in_b in shared_tasks:
        task = a.job.at_top(top).all_tasks[in_a]
        labelled = ~(of_a.labels[:, in_a].isnan() | of_b.labels[:, in_b].isnan())
        if not torch.equal(of_a.labels[labelled, in_a], of_b.labels[labelled, in_b]):
            raise JobError(f"A and B take different labels from the column {task.label!r}")
        if not torch.equal(of_a.weights[labelled], of_b.weights[labelled]):
            raise JobError(
                f"A has data.weight: {a.job.data.weight}, but B has {b.job.data.weight}; compare "
                "them on rows without weights"
            )
        paired = _PairedRows(
            a_logits=of_a.logits[labelled, in_a],
            b_logits=of_b.logits[labelled, in_b],
            labels=of_a.labels[labelled, in_a],
            weights=weights[labelled, in_a],
            groups=numbered_groups(group_keys[labelled.numpy()]) if group_by else None,
        )
        name = task.name if a.job.tasks else b.job.all_tasks[in_b].name
        comparisons[name] = _compare_task(task.objective, ranking, judged_first, paired)

    overall = _overall(comparisons)
    if b.job.retrieval:
        popular = of_b.report(b.job.at_top(top))["popular"]
        overall = overall._replace(figures=overall.figures | {"popular": popular})
    if a.job.tasks or b.job.tasks:
        tasks = {name: comparison.report() for name, comparison in comparisons.items()}
        overall = overall._replace(figures=overall.figures | {"tasks": tasks})
    return overall.report()


def _shared_tasks(a: Job, b: Job) -> list[_SharedTask]:
    shared = []
    for in_a, a_task in enumerate(a.all_tasks):
        for in_b, b_task in enumerate(b.all_tasks):
            if a_task.label == b_task.label and a_task.kind == b_task.kind:
                shared.append(_SharedTask(in_a, in_b))
    if not shared:
        raise JobError(
            f"A predicts {_labels_of(a)}, but B predicts {_labels_of(b)}, so they can't be compared"
        )
    return shared


def _labels_of(job: Job) -> str:
    return " and ".join(f"{task.label!r} ({task.kind})" for task in job.all_tasks)


def _compare_task(
    objective: Objective,
    ranking: Sequence[RankingMetric],
    judged_first: Sequence[str],
    rows: _PairedRows,
) -> _Comparison:
    judged = [*judged_first, *objective.judged]
    a = _measure(objective, ranking, rows.a_logits, rows)
    b = _measure(objective, ranking, rows.b_logits, rows)
    figures: Report = {"rows": len(rows.labels)}
    if rows.groups is not None:
        figures["groups"] = len(np.unique(rows.groups))
    gaps = {}
    for metric in (*objective.metrics, *ranking):
        if not metric.is_headline:
            continue
        name = metric.name
        difference = None
        bounds = None
        if a.values[name] is not None and b.values[name] is not None:
            influences = b.influences[name] - a.influences[name]
            difference = b.values[name] - a.values[name]
            bounds = interval(difference, influences)
            if bounds and max(map(abs, bounds)) <= _ROUNDING * abs(a.values[name]):
                difference = 0.0
                bounds = [0.0, 0.0]
            if bounds and name in judged:
                gaps[name] = Gap(metric, difference, bounds)
        figures[name] = {
            "a": a.values[name],
            "b": b.values[name],
            "difference": difference,
            "interval": bounds,
        }
    undefined = b.values.get("undefined", {}) | a.values.get("undefined", {})
    return _judged(judged[0], figures, gaps, undefined)


def _measure(
    objective: Objective, ranking: Sequence[RankingMetric], logits: Tensor, rows: _PairedRows
) -> _Measured:
    metrics = TaskMetrics(objective)
    metrics.add(logits, rows.labels, rows.weights)
    influences = metrics.influences(logits, rows.labels, rows.weights)
    if rows.groups is None:
        return _Measured(metrics.result(), influences)
    by_group = {name: np.bincount(rows.groups, x) for name, x in influences.items()}
    if not ranking:
        return _Measured(metrics.result(), by_group)
    of_groups = GroupMetrics(ranking)
    ranked = ranked_rows(logits, rows.labels, rows.weights, torch.from_numpy(rows.groups))
    of_groups.add(ranked)
    count = rows.groups.max(initial=-1) + 1
    by_group |= {name: x[:count] for name, x in of_groups.influences(ranked).items()}
    return _Measured(of_groups.added_to(metrics.result()), by_group)


def _judged(
    first: str, figures: Report, gaps: Mapping[str, Gap], undefined: Mapping[str, str]
) -> _Comparison:
    """The verdict is on the first judged metric, but one on which B is worse comes before it."""
    main = gaps.get(first)
    worse = [gap for gap in gaps.values() if gap.is_clearly_worse]
    if worse:
        verdict = "B is worse than A: " + ", and ".join(gap.evidence() for gap in worse)
        if main and not main.is_clearly_worse:
            verdict += f", while {main.evidence()}"
    elif main:
        verdict = main.verdict("A", "B")
    else:
        reason = undefined.get(first, "there is only one row or group")
        return _Comparison(figures, [], f"A and B can't be compared, as {reason}")
    if "groups" in figures and figures["groups"] < FEW_GROUPS:
        verdict += f", though an interval from only {figures['groups']} groups is too narrow"
    return _Comparison(figures, [f"{gap.verdict('A', 'B')}." for gap in worse], verdict)


def _overall(tasks: Mapping[str, _Comparison]) -> _Comparison:
    """The first task's figures, with the sentences of all."""
    first = next(iter(tasks.values()))
    if len(tasks) == 1:
        return first
    worse = []
    for name, comparison in tasks.items():
        worse += [f"For {name}, {sentence}" for sentence in comparison.worse]
    clauses = [f"{name}, {comparison.verdict}" for name, comparison in tasks.items()]
    return _Comparison(first.figures, worse, "For " + "; for ".join(clauses))
