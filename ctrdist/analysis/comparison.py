"""`ctrdist compare`: two models on the same rows, with paired intervals for their differences."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctrdist.analysis.outcomes import outcomes
from ctrdist.analysis.wording import METRICS, verdict
from ctrdist.config.tasks import Objective
from ctrdist.errors import JobError
from ctrdist.metrics import Metrics, interval
from ctrdist.serve.predictor import Predictor

FEW_GROUPS = 30


def compare(
    a: Predictor, b: Predictor, files: Sequence[str], group_by: str | None
) -> dict[str, Any]:
    """Tasks are matched by their label's column. The first one's figures are also at the top."""
    pairs = [
        (i, j)
        for i, one in enumerate(a.job.objectives)
        for j, other in enumerate(b.job.objectives)
        if (one.label, one.kind) == (other.label, other.kind)
    ]
    if not pairs:
        named = (" and ".join(f"{o.label!r} ({o.kind})" for o in p.job.objectives) for p in (a, b))
        raise JobError("A predicts {}, but B predicts {}, so they can't be compared".format(*named))
    if a.job.data.weight != b.job.data.weight:
        raise JobError(f"A has data.weight: {a.job.data.weight}, but B has {b.job.data.weight}")
    first, second = outcomes(a, files, group_by), outcomes(b, files, group_by)
    if len(first.labels) != len(second.labels):
        raise JobError(f"A reads {len(first.labels):,} rows, but B {len(second.labels):,}")
    tasks = {}
    for i, j in pairs:
        objective, labels = a.job.objectives[i], first.labels[:, i]
        both = ~(labels.isnan() | second.labels[:, j].isnan())
        if not torch.equal(labels[both], second.labels[both, j]):
            raise JobError(f"A and B take different labels from the column {objective.label!r}")
        logits = first.logits[both, i], second.logits[both, j]
        groups = first.groups[both].numpy() if group_by else None
        name = (objective if a.job.tasks else b.job.objectives[j]).name
        tasks[name] = _paired(objective, logits, labels[both], first.weights[both], groups)
    *figures, (_, sentence) = next(iter(tasks.values())).items()
    if len(tasks) > 1:
        sentence = "; ".join(f"for {n}, {own['verdict'][:-1]}" for n, own in tasks.items()) + "."
    by_task = {"tasks": tasks} if a.job.tasks or b.job.tasks else {}
    return dict(figures) | by_task | {"verdict": sentence[0].upper() + sentence[1:]}


def _paired(
    objective: Objective,
    logits: Sequence[Tensor],
    labels: Tensor,
    weights: Tensor,
    groups: np.ndarray | None,
) -> dict[str, Any]:
    results, influences = [], []
    for own in logits:
        (metrics := Metrics(objective.kind)).add(own, labels, weights)
        results.append(metrics.result())
        influences.append(metrics.influence(own, labels, weights))
    found: dict[str, Any] = {"rows": len(labels)}
    if groups is not None:  # a row without a group is a group of its own
        keys, groups = np.unique(
            np.where(groups, groups, np.arange(len(groups))), return_inverse=True
        )
        found["groups"] = len(keys)
    for name in (name for name in METRICS if name in results[0]):
        a, b = (result[name] for result in results)
        found[name] = {"a": a, "b": b, "difference": None, "interval": None}
        if a is not None:
            each = influences[1][name] - influences[0][name]
            each = each if groups is None else np.bincount(groups, each)
            found[name] |= {"difference": b - a, "interval": interval(b - a, each)}
    main = "auc" if objective.binary else "rmse"
    if not (bounds := found[main]["interval"]):
        reason = results[0].get("undefined", {}).get(main, "there is only one row or group")
        return found | {"verdict": f"A and B can't be compared, as {reason}."}
    sentence = verdict("A", "B", main, found[main]["difference"], bounds)
    if found.get("groups", FEW_GROUPS) < FEW_GROUPS:
        sentence += f", though an interval from only {found['groups']} groups is too narrow"
    return found | {"verdict": f"{sentence}."}
