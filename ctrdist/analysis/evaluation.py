"""A bundle's metrics on labelled rows: overall, and on request by group, slice and field."""

from collections.abc import Sequence

import pyarrow as pa
import torch

from ctrdist.analysis.group_auc import group_auc
from ctrdist.analysis.importance import ImportanceSample
from ctrdist.analysis.labelled import group_column, read_labelled
from ctrdist.analysis.outcomes import Outcomes, numbered_groups
from ctrdist.analysis.slices import metrics_by_value
from ctrdist.features.hashing import text_keys
from ctrdist.formats.arrays import printable
from ctrdist.formats.frames import Rows
from ctrdist.metrics.accumulator import JobMetrics
from ctrdist.metrics.ranking import USUAL_TOP, metrics_at
from ctrdist.metrics.reports import Report, by_task
from ctrdist.score.drift import Drift
from ctrdist.score.reader import BundleReader


def evaluate_on(
    predictor: BundleReader,
    rows: Rows,
    group_by: str | None,
    slices: Sequence[str],
    importance: bool,
    drift: Drift,
    top: int = USUAL_TOP,
) -> Report:
    """Streams the rows. Only `group_by` and `slices` keep a column and the scores in memory."""
    ranking = metrics_at(top)
    job = predictor.job.at_top(top)
    group_by = group_by or group_column(predictor, rows)
    columns = [group_by, *slices] if group_by else slices
    kept_texts: dict[str, list[pa.Array]] = {column: [] for column in columns}
    kept_outcomes = []
    metrics = JobMetrics(job, ranking=ranking if group_by and not job.retrieval else ())
    sample = ImportanceSample()
    bad_rows = 0
    for chunk in read_labelled(predictor, rows, list(kept_texts), drift):
        bad_rows += len(chunk.bad)
        encoded = chunk.encoded.filter(chunk.good)
        outcomes = Outcomes(
            logits=predictor.task_logits(encoded),
            labels=torch.tensor(chunk.labels.T[chunk.good]),
            weights=torch.tensor(chunk.weights[chunk.good]),
        )
        metrics.add(outcomes.logits, outcomes.labels, outcomes.weights)
        if columns:
            kept_outcomes.append(outcomes)
        for column, parts in kept_texts.items():
            parts.append(printable(chunk.texts[column]).fill_null("").filter(chunk.good))
        if importance:
            sample.add(encoded, outcomes)

    texts = {column: pa.concat_arrays(parts) for column, parts in kept_texts.items()}
    if columns:
        outcomes = Outcomes.joined(kept_outcomes)
    if group_by:
        groups = torch.from_numpy(numbered_groups(text_keys(texts[group_by])))
        metrics.add_groups(outcomes.logits, outcomes.labels, outcomes.weights, groups)
    report = metrics.report(with_intervals=True)
    if bad_rows:
        report["bad_rows"] = bad_rows
    if group_by:
        task_reports = by_task(report)
        for number, task in enumerate(job.all_tasks):
            if task.binary:
                figures = group_auc(outcomes, number, texts[group_by])
                task_reports[number]["gauc"] = {"column": group_by, **figures}
        report |= task_reports[0]
    if slices:
        report["slices"] = {name: metrics_by_value(job, outcomes, texts[name]) for name in slices}
    if importance:
        report["importance"] = sample.importances(predictor)
    return report
