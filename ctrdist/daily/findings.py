"""Holds a day against the chain's past, and a new model against the one before it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ctrdist.analysis.wording import METRICS
from ctrdist.config.job import Job
from ctrdist.daily.limits import REMEMBERED_DAYS, Bounds, Observation, Past, limits_of
from ctrdist.daily.measures import MEASURES, Observations
from ctrdist.metrics.reports import by_task

Record = dict[str, Any]
"""One run's entry in `updates.json`."""

STANDARD_ERRORS = 3


class Finding(NamedTuple):
    measure: str
    text: str


def of_day(observations: Observations, chain: Sequence[Record]) -> list[Finding]:
    """The observations that are past their limits. `chain` has the earlier runs."""
    findings = []
    for name, today in observations.items():
        kind, _, subject = name.partition("/")
        measure = MEASURES[kind]
        past = _past(name, chain[1:][-REMEMBERED_DAYS:])
        if len(chain) <= REMEMBERED_DAYS and (measure.kind.first_run_compares or not past):
            past = _past(name, chain[:1]) + past
        limits = limits_of(measure.kind, today, past)
        if not limits and kind == "auc":
            limits = _limits_without_validation(today, chain[0], subject)
        if limits and not limits.low <= today.value <= limits.high:
            limit = limits.low if today.value < limits.low else limits.high
            value, usual, limit_text = map(measure.shown, (today.value, limits.usual, limit))
            text = f"{measure.words.format(repr(subject))} is {value}"
            findings.append(Finding(name, f"{text}; usual is {usual}, and the limit {limit_text}"))
    return findings


def of_a_copy(own: Record, chain: Sequence[Record]) -> list[Finding]:
    """Finds a repeated day even where rows are so alike that most repeat by chance."""
    checksum = own.get("checksum")
    copied = [record["run"] for record in chain if checksum and record.get("checksum") == checksum]
    return [Finding("copy/", f"they are the very rows of {run}") for run in copied[-1:]]


def is_explained_by_a_drop(finding: Finding, observations: Observations) -> bool:
    """A model that has lost a feature does worse, but it must still rank better than chance."""
    kind = finding.measure.partition("/")[0]
    if kind == "auc":
        auc = observations[finding.measure]
        return auc.value > 0.5 + STANDARD_ERRORS * auc.noise / math.sqrt(auc.rows)
    return kind in MEASURES and MEASURES[kind].of_the_model


def of_new_model(job: Job, old: dict[str, Any], new: dict[str, Any]) -> list[Finding]:
    """`old` and `new` have two models' `metrics` and `influences` on the same held-out rows."""
    findings = []
    for task, objective in enumerate(job.all_tasks):
        before, after = (by_task(model["metrics"])[task] for model in (old, new))
        for metric in objective.objective.judged:
            if before.get(metric) is None or after.get(metric) is None:
                continue
            differences = np.subtract(*(model["influences"][task][metric] for model in (new, old)))
            error = math.sqrt(np.square(differences).sum())
            worsening = METRICS[metric].gain(before[metric] - after[metric])
            tolerated = METRICS[metric].tolerance(before[metric])
            if worsening > max(STANDARD_ERRORS * error, tolerated):
                text = (
                    f"on {after['rows']:,} held-out rows, the new model's "
                    f"{METRICS[metric].title} for "
                    f"{objective.label!r} is {after[metric]:.4f} and the earlier one's "
                    f"{before[metric]:.4f}, with a standard error of {error:.4f}"
                )
                findings.append(Finding(f"new {metric}/{objective.label}", text))
    return findings


def is_too_good(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether the new model ranks wrongly less than half as often as the old one."""
    pairs = zip(by_task(old["metrics"]), by_task(new["metrics"]), strict=True)
    aucs = [(before.get("auc"), after.get("auc")) for before, after in pairs]
    return any(before and after and 1 - after < (1 - before) / 2 for before, after in aucs)


def _past(name: str, records: Sequence[Record]) -> list[Past]:
    return [
        Past(Observation(*record["observations"][name]), name in record.get("new_normal", ()))
        for record in records
        if name in record.get("observations", ())
    ]


def _limits_without_validation(today: Observation, first: Record, label: str) -> Bounds:
    """The first run's AUC on its training rows is too high, but a fifth of its lead must remain."""
    trained = first.get("training_auc", {}).get(label, 0.5)
    lead = min(0.2 * max(trained - 0.5, 0), 0.05)
    low = 0.5 + lead - STANDARD_ERRORS * today.noise / math.sqrt(today.rows)
    return Bounds(trained, low, math.inf)
