"""`ctrdist compare`: two models on the same rows, with paired intervals for their differences."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctrdist.analysis.outcomes import outcomes
from ctrdist.analysis.wording import evidence, is_clearly_worse, verdict
from ctrdist.config.tasks import Task
from ctrdist.errors import JobError
from ctrdist.metrics.accumulator import TaskMetrics
from ctrdist.metrics.intervals import interval
from ctrdist.metrics.pending import task_weights
from ctrdist.score.predictor import Predictor

FEW_GROUPS = 30
_ROUNDING = 1e-12
"""Two models with the same ranking get AUCs that differ by rounding, and no spread to hide it."""


def compare(
    a: Predictor, b: Predictor, files: Sequence[str], group_by: str | None
) -> dict[str, Any]:
    """Tasks are matched by their label's column. The first one's figures are also at the top.

    `worse` has a sentence for each task and metric on which B is clearly worse.
    """
    pairs = [
        (i, j)
        for i, one in enumerate(a.job.all_tasks)
        for j, other in enumerate(b.job.all_tasks)
        if (one.label, one.kind) == (other.label, other.kind)
    ]
    if not pairs:
        named = (" and ".join(f"{o.label!r} ({o.kind})" for o in p.job.all_tasks) for p in (a, b))
        raise JobError("A predicts {}, but B predicts {}, so they can't be compared".format(*named))
    first, second = outcomes(a, files, group_by), outcomes(b, files, group_by)
    if len(first.labels) != len(second.labels):
        raise JobError(f"A reads {len(first.labels):,} rows, but B {len(second.labels):,}")
    tasks, weights = {}, task_weights(a.job, first.labels, first.weights)
    for i, j in pairs:
        objective, labels = a.job.all_tasks[i], first.labels[:, i]
        both = ~(labels.isnan() | second.labels[:, j].isnan())
        if not torch.equal(labels[both], second.labels[both, j]):
            raise JobError(f"A and B take different labels from the column {objective.label!r}")
        if not torch.equal(first.weights[both], second.weights[both]):
            raise JobError(
                f"A has data.weight: {a.job.data.weight}, but B has {b.job.data.weight}; compare "
                "them on rows without weights"
            )
        logits = first.logits[both, i], second.logits[both, j]
        groups = first.groups[both].numpy() if group_by else None
        name = (objective if a.job.tasks else b.job.all_tasks[j]).name
        tasks[name] = _paired(objective, logits, labels[both], weights[both, i], groups)
    result = dict(next(iter(tasks.values())))
    worse, sentence = result.pop("worse"), result.pop("verdict")
    if len(tasks) > 1:
        worse = [f"For {name}, {text}" for name, task in tasks.items() for text in task["worse"]]
        sentence = "; ".join(f"for {n}, {own['verdict'][:-1]}" for n, own in tasks.items()) + "."
    if a.job.tasks or b.job.tasks:
        result["tasks"] = tasks
    return result | {"worse": worse, "verdict": sentence[0].upper() + sentence[1:]}


def _paired(
    objective: Task,
    logits: Sequence[Tensor],
    labels: Tensor,
    weights: Tensor,
    groups: np.ndarray | None,
) -> dict[str, Any]:
    results, influences = [], []
    for own in logits:
        (metrics := TaskMetrics(objective.objective)).add(own, labels, weights)
        results.append(metrics.result())
        influences.append(metrics.influences(own, labels, weights))
    found: dict[str, Any] = {"rows": len(labels)}
    if groups is not None:  # a row without a group is a group of its own
        keys, groups = np.unique(
            np.where(groups, groups, np.arange(len(groups))), return_inverse=True
        )
        found["groups"] = len(keys)
    for name in (metric.name for metric in objective.objective.metrics if metric.is_headline):
        a, b = (result[name] for result in results)
        found[name] = {"a": a, "b": b, "difference": None, "interval": None}
        if a is not None:
            each = influences[1][name] - influences[0][name]
            each = each if groups is None else np.bincount(groups, each)
            difference, bounds = b - a, interval(b - a, each)
            if bounds and max(map(abs, bounds)) <= _ROUNDING * abs(a):
                difference, bounds = 0.0, [0.0, 0.0]
            found[name] |= {"difference": difference, "interval": bounds}
    return found | _judgement(found, objective.objective.judged, results[0].get("undefined", {}))


def _judgement(
    figures: dict[str, Any], metrics: Sequence[str], undefined: dict[str, str]
) -> dict[str, Any]:
    """One task's `worse` and `verdict`. A metric on which B is worse leads the verdict."""
    gaps = {
        name: (figures[name]["difference"], figures[name]["interval"])
        for name in metrics
        if figures[name]["interval"]
    }
    worse = [name for name, (_, bounds) in gaps.items() if is_clearly_worse(name, bounds)]
    main = metrics[0]
    if worse:
        sentence = "B is worse than A: " + ", and ".join(evidence(n, *gaps[n]) for n in worse)
        if main in gaps and main not in worse:
            sentence += f", while {evidence(main, *gaps[main])}"
    elif main in gaps:
        sentence = verdict("A", "B", main, *gaps[main])
    else:
        reason = undefined.get(main, "there is only one row or group")
        return {"worse": [], "verdict": f"A and B can't be compared, as {reason}."}
    if figures.get("groups", FEW_GROUPS) < FEW_GROUPS:
        sentence += f", though an interval from only {figures['groups']} groups is too narrow"
    sentences = [f"{verdict('A', 'B', name, *gaps[name])}." for name in worse]
    return {"worse": sentences, "verdict": f"{sentence}."}
