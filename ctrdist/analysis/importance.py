"""Permutation importance: how much the metrics worsen when a field is shuffled across rows."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrdist.analysis.outcomes import Outcomes
from ctrdist.config.features import Field
from ctrdist.config.job import Job
from ctrdist.features.encoder import Encoder
from ctrdist.metrics.reports import Report, by_task, joined_report
from ctrdist.score.reader import BundleReader

IMPORTANCE_ROWS = 100_000


class _DrawnRows(NamedTuple):
    encoded: pa.Table
    outcomes: Outcomes
    draws: np.ndarray
    """A random number for each row."""


class ImportanceSample:
    """A uniform sample of a stream of rows: those that drew the lowest numbers."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._rows: _DrawnRows | None = None

    def add(self, encoded: pa.Table, outcomes: Outcomes) -> None:
        draws = self._random.random(len(outcomes))
        if self._rows is not None:
            encoded = pa.concat_tables([self._rows.encoded, encoded])
            outcomes = Outcomes.joined([self._rows.outcomes, outcomes])
            draws = np.concatenate([self._rows.draws, draws])
        lowest = np.argsort(draws)[:IMPORTANCE_ROWS]
        self._rows = _DrawnRows(encoded.take(lowest), outcomes.take(lowest), draws[lowest])

    def importances(self, predictor: BundleReader) -> dict[str, Report]:
        """By field. Sequences that stand side by side come under the first one's name."""
        assert self._rows is not None
        job = predictor.job
        outcomes = self._rows.outcomes
        unshuffled = outcomes.report(job)
        order = np.random.default_rng(0).permutation(len(outcomes))
        importances = {}
        for field in predictor.encoder.served_fields:
            if field.beside:
                continue
            encoded = _with_shuffled(field, self._rows.encoded, order, predictor.encoder)
            shuffled = dataclasses.replace(outcomes, logits=predictor.task_logits(encoded))
            importances[field.name] = _worsening(job, unshuffled, shuffled.report(job))
        return importances


def _with_shuffled(
    field: Field, encoded: pa.Table, order: np.ndarray, encoder: Encoder
) -> pa.Table:
    """Sequences beside the field move with it, and its crosses are made from the shuffled ids."""
    columns_of = encoder.layout.field_columns
    columns = dict(zip(encoded.column_names, encoded.columns, strict=True))

    def id_column(single: Field) -> str:
        (lookup,) = columns_of[single.name].lookups
        return lookup.ids

    for other in encoder.served_fields:
        leader = other.beside or other
        if leader.name == field.name:
            for name in columns_of[other.name].all:
                columns[name] = encoded[name].take(order)
    for cross in encoder.served_fields:
        if field.name in (part.name for part in cross.crosses):
            ids = {part.name: columns[id_column(part)].to_numpy() for part in cross.crosses}
            columns[id_column(cross)] = encoder.crossed_ids(cross, ids)
    return pa.table(columns)


def _worsening(job: Job, before: Report, after: Report) -> Report:
    """Of every metric with a direction, as a bundle doesn't say which one its run went by."""
    reports = []
    for task, old, new in zip(job.all_tasks, by_task(before), by_task(after), strict=True):
        report = {}
        for metric in task.objective.metrics:
            is_defined = old[metric.name] is not None and new[metric.name] is not None
            if is_defined and metric.higher_is_better is not None:
                report[metric.name] = metric.gain(old[metric.name] - new[metric.name])
        reports.append(report)
    return joined_report(job, reports)
