"""Holds a day against the chain's past, and a new model against the one before it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctrdist.config.job import Job
from ctrdist.daily.limits import REMEMBERED_DAYS, Bounds, Past, limits_of
from ctrdist.daily.measures import MEASURES
from ctrdist.metrics.reports import by_task
from ctrdist.stored.chain import HeldOutResult, Observation, Observations, RunRecord, Topic

STANDARD_ERRORS = 3
_CHANCE_AUC = 0.5


class Finding(NamedTuple):
    topic: Topic
    text: str


def of_day(observations: Observations, chain: Sequence[RunRecord]) -> list[Finding]:
    """The observations that are past their limits. `chain` has the earlier runs."""
    findings = []
    for topic, today in observations.items():
        limits = _limits(topic, today, chain)
        if limits and not limits.low <= today.value <= limits.high:
            findings.append(Finding(topic, _in_words(topic, today, limits)))
    return findings


def of_a_copy(today: RunRecord, chain: Sequence[RunRecord]) -> list[Finding]:
    """Finds a repeated day even where rows are so alike that most repeat by chance."""
    originals = [record.run for record in chain if record.checksum == today.checksum]
    if not today.checksum or not originals:
        return []
    return [Finding(Topic("copy"), f"they are the very rows of {originals[-1]}")]


def is_explained_by_a_drop(finding: Finding, observations: Observations) -> bool:
    """A model that has lost a feature does worse, but it must still rank better than chance."""
    if finding.topic.measure == "auc":
        auc = observations[finding.topic]
        return auc.value > _CHANCE_AUC + _margin_of_chance(auc)
    measure = MEASURES.get(finding.topic.measure)
    return measure is not None and measure.of_the_model


def of_new_model(job: Job, old: HeldOutResult, new: HeldOutResult) -> list[Finding]:
    """Both are of the same held-out rows."""
    findings = []
    for number, task in enumerate(job.all_tasks):
        before = by_task(old.metrics)[number]
        after = by_task(new.metrics)[number]
        for name in (*task.objective.judged, *(m.name for m in job.ranking_metrics[:1])):
            if before.get(name) is None or after.get(name) is None:
                continue
            metric = task.objective.metric(name)
            differences = np.subtract(new.influences[number][name], old.influences[number][name])
            error = math.sqrt(np.square(differences).sum())
            worsening = metric.gain(before[name] - after[name])
            if worsening > max(STANDARD_ERRORS * error, metric.tolerance(before[name])):
                text = (
                    f"on {after['rows']:,} held-out rows, the new model's {metric.title} for "
                    f"{task.label!r} is {after[name]:.4f} and the earlier one's "
                    f"{before[name]:.4f}, with a standard error of {error:.4f}"
                )
                findings.append(Finding(Topic(f"new {name}", task.label), text))
    return findings


def is_too_good(old: HeldOutResult, new: HeldOutResult) -> bool:
    """Whether the new model ranks wrongly less than half as often as the old one."""
    pairs = zip(by_task(old.metrics), by_task(new.metrics), strict=True)
    aucs = [(before.get("auc"), after.get("auc")) for before, after in pairs]
    return any(before and after and 1 - after < (1 - before) / 2 for before, after in aucs)


def _limits(topic: Topic, today: Observation, chain: Sequence[RunRecord]) -> Bounds | None:
    first_run, *updates = chain
    leeway = MEASURES[topic.measure].leeway
    past = _past(topic, updates[-REMEMBERED_DAYS:])
    remembers_first_run = len(chain) <= REMEMBERED_DAYS
    if remembers_first_run and (leeway.first_run_compares or not past):
        past = _past(topic, [first_run]) + past
    limits = limits_of(leeway, today, past)
    if not limits and topic.measure == "auc":
        return _limits_without_validation(today, first_run, topic.subject)
    return limits


def _past(topic: Topic, records: Sequence[RunRecord]) -> list[Past]:
    return [
        Past(record.observations[topic], accepted=topic in record.new_normal)
        for record in records
        if topic in record.observations
    ]


def _limits_without_validation(today: Observation, first_run: RunRecord, label: str) -> Bounds:
    """The first run's AUC on its training rows is too high, but a fifth of its lead must remain."""
    trained = first_run.training_auc.get(label, _CHANCE_AUC)
    lead = min(0.2 * max(trained - _CHANCE_AUC, 0), 0.05)
    return Bounds(usual=trained, low=_CHANCE_AUC + lead - _margin_of_chance(today), high=math.inf)


def _margin_of_chance(observation: Observation) -> float:
    return STANDARD_ERRORS * observation.noise / math.sqrt(observation.rows)


def _in_words(topic: Topic, today: Observation, limits: Bounds) -> str:
    measure = MEASURES[topic.measure]
    limit = limits.low if today.value < limits.low else limits.high
    return (
        f"{measure.words.format(repr(topic.subject))} is {measure.shown(today.value)}; "
        f"usual is {measure.shown(limits.usual)}, and the limit {measure.shown(limit)}"
    )
