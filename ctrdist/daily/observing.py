"""Observes a day's measures: of its labels, its rows, its fields, and the earlier model."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ctrdist.config.job import Job
from ctrdist.config.tasks import Task
from ctrdist.features.shares import Shares
from ctrdist.metrics.reports import Report, by_task
from ctrdist.prepare.profile import Profile
from ctrdist.prepare.row_sample import Estimate
from ctrdist.stored.chain import Observation, Observations, Topic

_RARE = 8
"""A bin is overfull if it holds this many times its past share. A weekday, at 7, is not."""
_CONSTANT = 0.9
"""A field is constant if one bin holds more than this share of its values."""
_LEAP = 3
_SURE_DEVIATIONS = 4.5
"""A bin's rate has leapt if its odds changed by the factor `_LEAP`, and by this many deviations."""
_AUC_NOISE = 12**-0.5
"""That of a model which ranks by chance, over n·p(1 − p) rows."""


class _LabelTotals(NamedTuple):
    """One task's row of `Profile.labels`: sums over the rows that have its label."""

    rows: float
    weight: float
    squared_weights: float
    labels: float
    squared_labels: float


def of_labels(job: Job, profile: Profile) -> Observations:
    observations = {}
    all_totals = _label_totals(profile)
    first = all_totals[0]
    if first.weight:
        log_mean = math.log(first.weight / first.rows)
        observations[Topic("weight")] = Observation(log_mean, _effective_rows(first), noise=1)
    for task, totals in zip(job.all_tasks, all_totals, strict=True):
        if job.tasks:
            share = 1 - totals.rows / profile.rows
            observations[Topic("unlabelled", task.label)] = Observation(share, profile.rows)
        if totals.weight and not job.retrieval:
            measure = "rate" if task.objective.is_binary else "mean"
            observations[Topic(measure, task.label)] = _mean_label(task, totals)
    return observations


def of_model(job: Job, profile: Profile, metrics: Report) -> Observations:
    """`metrics` are a model's on rows like the profile's, which it has not trained on."""
    observations: Observations = {}
    each_task = zip(job.all_tasks, _label_totals(profile), by_task(metrics), strict=True)
    for task, totals, report in each_task:
        if not totals.weight:
            continue
        label = _mean_label(task, totals)
        label_rows = max(label.rows * report["rows"] / totals.rows, 1)
        usual = _of_probabilities if task.objective.is_binary else _of_numbers
        observe = _of_places if job.retrieval else usual
        for measure, observation in observe(report, label._replace(rows=label_rows)).items():
            observations[Topic(measure, task.label)] = observation
    return observations


def _of_probabilities(report: Report, rate: Observation) -> dict[str, Observation]:
    """By measure."""
    observations = {}
    if report.get("auc") is not None:
        observations["auc"] = Observation(report["auc"], rate.rows * rate.noise**2, _AUC_NOISE)
    if report.get("logloss") is not None:
        clicks = rate.rows * rate.value
        if report["calibration"]:
            expected = clicks * report["calibration"]
        else:  # without a click, the log loss is about the mean score
            expected = rate.rows * report["logloss"]
        error = abs(math.log((expected + 1) / (clicks + 1)))
        observations["calibration"] = Observation(error, expected + 1, noise=1)
    return observations


def _of_places(report: Report, events: Observation) -> dict[str, Observation]:
    """By measure. A reciprocal rank's variance is about half its mean."""
    if report.get("mrr") is None:
        return {}
    return {"mrr": Observation(report["mrr"], events.rows, math.sqrt(report["mrr"] / 2))}


def _of_numbers(report: Report, mean: Observation) -> dict[str, Observation]:
    """By measure. R² is defined by the squared error, whichever loss the model was trained on."""
    if report.get("rmse") is None or not mean.noise:
        return {}
    return {"explained": Observation(1 - (report["rmse"] / mean.noise) ** 2, mean.rows, noise=1)}


def of_metrics_alone(job: Job, metrics: Report) -> Observations:
    """For a run without a profile. Its AUC's precision follows from the labels' entropy."""
    rates = np.geomspace(1e-7, 0.5, 1000)
    entropies = -rates * np.log(rates) - (1 - rates) * np.log1p(-rates)
    observations = {}
    for task, report in zip(job.all_tasks, by_task(metrics), strict=True):
        if report.get("auc") is not None:
            entropy = report["logloss"] / report["normalised_entropy"]
            rate = float(np.interp(entropy, entropies, rates))
            rows = report["rows"] * rate * (1 - rate)
            observations[Topic("auc", task.label)] = Observation(report["auc"], rows, _AUC_NOISE)
    return observations


def of_shares(by_field: Mapping[str, Shares]) -> Observations:
    observations = {}
    for field, shares in by_field.items():
        observations[Topic("missing", field)] = Observation(shares.missing, shares.rows)
    for field, shares in by_field.items():
        if shares.unseen is not None:
            observations[Topic("unseen", field)] = Observation(shares.unseen, shares.rows)
    return observations


def of_repeats(today: Profile, last: Profile | None) -> Observations:
    """A larger day repeats more rows by chance, so the part that its size explains is taken off."""
    repeated = today.sample.repeated()
    if last and today.rows > last.rows:
        by_growth = last.sample.repeated().value * (today.rows / last.rows - 1)
        repeated = repeated._replace(value=max(repeated.value - by_growth, 0))
    return {Topic("repeated"): _of_estimate(repeated)}


def of_size(today: Profile) -> Observations:
    return {Topic("rows"): Observation(math.log(today.rows), today.rows, noise=1)}


def of_novelty(today: Profile, chain: Profile, last_update: Profile | None) -> Observations:
    """`chain` is of all earlier rows. A first run may hold many days, so it is no `last_update`."""
    observations = {Topic("seen"): _of_estimate(today.sample.overlap(chain.sample))}
    for field, counts in today.histograms.items():
        chain_counts = _histogram(chain, field)
        if chain_counts is None or not counts.any():
            continue
        last_counts = _histogram(last_update, field) if last_update else None
        if last_counts is not None and _is_constant(counts) and _is_constant(last_counts):
            continue  # the field has one value a day, as a date has
        values = float(counts.sum())
        observations[Topic("unusual", field)] = Observation(_unusual(counts, chain_counts), values)
        if last_counts is not None:
            observations[Topic("shift", field)] = Observation(_shift(counts, last_counts), values)
    return observations


def of_slices(today: Profile, last: Profile) -> Observations:
    """Finds labels that broke in a part of the traffic, such as one hour or one app.

    The held-out rows would share such a fault, so the new model would even look better on them.
    """
    observations = {}
    for field, (rows, positives) in today.slices.items():
        if field not in last.slices or not positives.sum():
            continue
        last_rows, last_positives = last.slices[field]
        # Where most ids are new, a bin holds other ids than it did.
        if not last_positives.sum() or _distance(rows, last_rows) > 0.5:
            continue
        share = _share_in_leaps(rows, positives, last_rows, last_positives)
        observations[Topic("slices", field)] = Observation(share, float(rows.sum()), noise=0)
    return observations


def _share_in_leaps(
    rows: np.ndarray, positives: np.ndarray, last_rows: np.ndarray, last_positives: np.ndarray
) -> float:
    """The share of today's positives that is lost or gained in bins whose rate has leapt."""
    overall_change = _log_odds(positives.sum(), rows.sum())
    overall_change -= _log_odds(last_positives.sum(), last_rows.sum())
    expected_log_odds = _log_odds(last_positives, last_rows) + overall_change
    expected_rates = 1 / (1 + np.exp(-expected_log_odds))
    pooled = (positives + last_rows * expected_rates + 0.5) / (rows + last_rows + 1)
    variance = rows * pooled * (1 - pooled) * (1 + rows / np.maximum(last_rows, 1))
    change = np.abs(positives - rows * expected_rates)
    is_large = np.abs(_log_odds(positives, rows) - expected_log_odds) > math.log(_LEAP)
    is_sure = (change > _SURE_DEVIATIONS * np.sqrt(variance)) & (last_rows > 0)
    return float(change[is_large & is_sure].sum() / positives.sum())


def _log_odds(positives: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.log((positives + 0.5) / (rows - positives + 0.5))


def _distance(counts: np.ndarray, others: np.ndarray) -> float:
    """The total variation distance between two histograms."""
    return float(np.abs(counts / counts.sum() - others / others.sum()).sum() / 2)


def _histogram(profile: Profile, field: str) -> np.ndarray | None:
    """None if the field has no value in these rows."""
    counts = profile.histograms.get(field)
    return counts if counts is not None and counts.any() else None


def _unusual(counts: np.ndarray, chain: np.ndarray) -> float:
    """The share of the values by which bins are overfull."""
    excess = counts / counts.sum() - _RARE * (chain + 1) / chain.sum()
    return float(excess.clip(0).sum())


def _shift(counts: np.ndarray, last: np.ndarray) -> float:
    """The distance between two histograms, less what chance explains."""
    pooled = (counts + last) / (counts.sum() + last.sum())
    variances = pooled * (1 - pooled) * (1 / counts.sum() + 1 / last.sum())
    by_chance = np.sqrt(variances / (2 * np.pi)).sum()
    return float(max(_distance(counts, last) - by_chance, 0))


def _is_constant(counts: np.ndarray) -> bool:
    return bool(counts.max() > _CONSTANT * counts.sum())


def _label_totals(profile: Profile) -> Sequence[_LabelTotals]:
    return [_LabelTotals(*map(float, sums)) for sums in profile.labels]


def _effective_rows(totals: _LabelTotals) -> float:
    """The number of unweighted rows whose mean would be as precise."""
    return totals.weight**2 / totals.squared_weights


def _mean_label(task: Task, totals: _LabelTotals) -> Observation:
    mean = totals.labels / totals.weight
    rows = _effective_rows(totals)
    if task.objective.is_binary:
        smoothed = (mean * rows + 0.5) / (rows + 1)
        variance = smoothed * (1 - smoothed)
    else:
        variance = max(totals.squared_labels / totals.weight - mean**2, 0)
    return Observation(mean, rows, math.sqrt(variance))


def _of_estimate(share: Estimate) -> Observation:
    """With as many rows as give its error, at the default noise of 0.5."""
    return Observation(share.value, 0.25 / share.error**2)
