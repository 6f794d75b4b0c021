"""A bundle's metrics on labelled rows: overall, per group, per slice, and field importance."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ctrdist.analysis.labelled import Labelled, read_labelled
from ctrdist.analysis.wording import HEADLINE_METRICS
from ctrdist.config.job import Job
from ctrdist.errors import JobError
from ctrdist.features.hashing import text_keys
from ctrdist.features.layout import label_columns
from ctrdist.formats.arrays import printable
from ctrdist.formats.frames import Rows
from ctrdist.metrics.accumulator import JobMetrics, TaskMetrics
from ctrdist.metrics.reports import by_task
from ctrdist.score.drift import Drift
from ctrdist.score.predictor import Predictor

MAX_SLICES = 50
IMPORTANCE_ROWS = 100_000


def evaluate_on(
    predictor: Predictor,
    labelled: Rows,
    group_by: str | None,
    slices: Sequence[str],
    importance: bool,
    drift: Drift,
) -> dict[str, Any]:
    """Streams the rows. Only `group_by` and `slices` keep a column and the scores in memory."""
    job, columns = predictor.job, list(dict.fromkeys(filter(None, [group_by, *slices])))
    labels = dict(zip(label_columns(job), job.all_tasks, strict=True))
    if group_by and not any(objective.binary for objective in job.all_tasks):
        raise JobError("--group-by gives an AUC, which a regression has none of; try --slice")
    metrics, kept, sample = JobMetrics(job), [], list[pa.Table]()
    random, bad_rows = np.random.default_rng(0), 0
    for part in read_labelled(predictor, labelled, columns, drift):
        rows = _with_logits(predictor, _good_rows(part, labels))
        bad_rows += len(part.bad)
        metrics.add(*_outcomes(rows, job))
        if columns:
            outcomes = [*labels, *(f"logit of {label}" for label in labels), "weight"]
            kept.append(rows.select([*outcomes, *(f":{c}" for c in columns)]))
        if importance:
            drawn = pa.concat_tables(
                [*sample, rows.append_column("draw", [random.random(len(rows))])]
            )
            sample = [drawn.take(np.argsort(drawn["draw"])[:IMPORTANCE_ROWS])]
    found = metrics.report(_with_interval) | ({"bad_rows": bad_rows} if bad_rows else {})
    for (label, objective), own in zip(labels.items(), by_task(found), strict=True):
        if group_by and objective.binary:
            gauc = group_auc(pa.concat_tables(kept), f":{group_by}", label)
            own["gauc"] = {"column": group_by, **gauc}
    found |= by_task(found)[0]
    if slices:
        found["slices"] = {c: _by_value(pa.concat_tables(kept), f":{c}", job) for c in slices}
    if importance:
        found["importance"] = _importance(predictor, sample[0])
    return found


def _with_interval(metrics: TaskMetrics) -> dict[str, Any]:
    return metrics.result() | (
        {"auc_interval": metrics.auc_interval()} if metrics.objective.is_binary else {}
    )


def group_auc(rows: pa.Table, column: str, label: str = "label") -> dict[str, Any]:
    """The mean AUC of the groups that have both labels, each weighted by its rows."""
    rows = rows.filter(~np.isnan(rows[label].to_numpy()))
    if not len(rows):
        return {"auc": None, "groups": 0, "undefined": {"auc": "no row has a label"}}
    groups = text_keys(rows[column].combine_chunks())
    names = f"logit of {label}", label, "weight"
    logits, labels, weights = (rows[name].to_numpy().astype(float) for name in names)
    order = np.lexsort((logits, groups))
    groups, logits, labels, weights = groups[order], logits[order], labels[order], weights[order]
    starts = np.flatnonzero(np.r_[True, (np.diff(groups) != 0) | (np.diff(logits) != 0)])
    negatives, positives = (np.add.reduceat(weights * w, starts) for w in (1 - labels, labels))
    keys, firsts, group = np.unique(groups[starts], return_index=True, return_inverse=True)
    before = negatives.cumsum() - negatives
    right = np.bincount(group, positives * (before - before[firsts][group] + negatives / 2))
    negatives, positives = np.bincount(group, negatives), np.bincount(group, positives)
    used = (negatives > 0) & (positives > 0) & (keys != 0)
    if not used.any():
        return {"auc": None, "groups": 0, "undefined": {"auc": "no group has both labels"}}
    aucs, sizes = right[used] / (negatives * positives)[used], (negatives + positives)[used]
    return {"auc": float(np.average(aucs, weights=sizes)), "groups": int(used.sum())}


def _good_rows(part: Labelled, labels: Iterable[str]) -> pa.Table:
    """Encoded rows with their labels, `weight`, and the text of each other column as `:NAME`."""
    columns = dict(zip(part.encoded.column_names, part.encoded, strict=True))
    columns |= dict(zip(labels, part.labels, strict=True)) | {"weight": part.weights}
    columns |= {f":{name}": printable(texts).fill_null("") for name, texts in part.texts.items()}
    return pa.table(columns).filter(part.good)


def _with_logits(predictor: Predictor, rows: pa.Table) -> pa.Table:
    names = (f"logit of {label}" for label in predictor.encoder.layout.labels)
    logits = dict(zip(names, predictor.task_logits(rows).T.contiguous().numpy(), strict=True))
    return pa.table(dict(zip(rows.column_names, rows, strict=True)) | logits)


def _outcomes(rows: pa.Table, job: Job) -> list[torch.Tensor]:
    """The logits and the labels, [rows, tasks] each, and the weights."""
    by_kind = ([rows[kind + label] for label in label_columns(job)] for kind in ("logit of ", ""))
    return [
        *(torch.tensor(np.stack(own, 1)) for own in by_kind),
        torch.tensor(rows["weight"].to_numpy()),
    ]


def _metrics_of(rows: pa.Table, job: Job) -> dict[str, Any]:
    (metrics := JobMetrics(job)).add(*_outcomes(rows, job))
    return metrics.report()


def _by_value(rows: pa.Table, column: str, job: Job) -> list[dict[str, Any]]:
    """Metrics for each of the most frequent values, and under None for all the others together."""
    texts = rows[column].combine_chunks()
    _, firsts, codes, counts = np.unique(text_keys(texts), True, True, True)
    top = np.lexsort((firsts, -counts))[:MAX_SLICES]
    masks = {pc.utf8_trim_whitespace(texts[firsts[c]]).as_py(): codes == c for c in top}
    masks |= {None: ~np.isin(codes, top)} if len(counts) > len(top) else {}
    return [
        {"value": value, **_metrics_of(rows.filter(mask), job)} for value, mask in masks.items()
    ]


def _importance(predictor: Predictor, rows: pa.Table) -> dict[str, dict[str, Any]]:
    """Permutation importance: how much the metrics worsen when a field is shuffled across rows.

    Crosses of that field are recomputed from the shuffled ids. Sequences that stand side by side
    are shuffled together, and reported under the first one's name.
    """
    layout, job = predictor.encoder.layout, predictor.job
    fields = [field for field in predictor.encoder.fields if not field.feature.train_only]
    whole, order = _metrics_of(rows, job), np.random.default_rng(0).permutation(len(rows))
    place = {lookup.field: f"id{i}" for i, lookup in enumerate(layout.lookups)}
    found = {}
    for field in (field for field in fields if not field.feature.beside):
        own = {f"x{j}" for j, name in enumerate(layout.numbers) if name == field.name}
        own |= {f"vector{k}" for k, name in enumerate(layout.vectors) if name == field.name}
        own |= {place[other.name] for other in fields if other.feature.beside == field.name}
        for i, lookup in enumerate(layout.lookups):
            own |= {f"id{i}", f"value{i}"} if lookup.field == field.name else set()
        mixed = {n: rows[n].take(order) if n in own else rows[n] for n in rows.column_names}
        for cross in fields:
            if cross.feature.kind == "cross" and field.name in (
                parts := cross.feature.columns or ()
            ):
                ids = {name: mixed[place[name]].to_numpy() for name in parts}
                mixed[place[cross.name]] = predictor.encoder.crossed_ids(cross, ids)
        found[field.name] = _worsening(
            whole, _metrics_of(_with_logits(predictor, pa.table(mixed)), job)
        )
    return found


def _worsening(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    found = {
        metric.name: -metric.gain(after[metric.name] - before[metric.name])
        for metric in HEADLINE_METRICS
        if metric.higher_is_better is not None and before.get(metric.name) is not None
    }
    tasks = {
        name: _worsening(own, after["tasks"][name]) for name, own in before.get("tasks", {}).items()
    }
    return found | ({"tasks": tasks} if tasks else {})
