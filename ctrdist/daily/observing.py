"""Observes a day's measures: of its labels, its rows, its fields, and the earlier model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ctrdist.config.job import Job
from ctrdist.config.tasks import Task
from ctrdist.daily.limits import Observation
from ctrdist.daily.measures import Observations
from ctrdist.features.shares import Shares
from ctrdist.metrics.reports import by_task
from ctrdist.prepare.profile import Profile
from ctrdist.prepare.row_sample import Estimate

_RARE = 8
"""A bin is overfull if it holds this many times its past share. A weekday, at 7, is not."""
_CONSTANT = 0.9
_LEAP, _SURE_DEVIATIONS = 3, 4.5
"""A bin's rate has leapt if its odds changed by this factor, and by this many deviations."""
_AUC_NOISE = 12**-0.5
"""That of a model which ranks by chance, over n·p(1 − p) rows."""


def of_labels(job: Job, profile: Profile) -> Observations:
    observations = {}
    rows, weight, squares = map(float, profile.labels[0, :3])
    if weight:
        observations["weight/"] = Observation(math.log(weight / rows), weight**2 / squares, 1)
    for objective, sums in zip(job.all_tasks, profile.labels, strict=True):
        if job.tasks:
            share = 1 - sums[0] / profile.rows
            observations[f"unlabelled/{objective.label}"] = Observation(share, profile.rows)
        if label := _label_mean(objective, sums):
            observations[f"{'rate' if objective.binary else 'mean'}/{objective.label}"] = label
    return observations


def of_model(job: Job, profile: Profile, metrics: dict[str, Any]) -> Observations:
    """`metrics` are a model's on rows like the profile's, which it has not trained on."""
    observations = {}
    for objective, sums, own in zip(job.all_tasks, profile.labels, by_task(metrics), strict=True):
        if not (label := _label_mean(objective, sums)):
            continue
        rows, name = max(label.rows * own["rows"] / sums[0], 1), objective.label
        if own.get("auc") is not None:
            observations[f"auc/{name}"] = Observation(own["auc"], rows * label.noise**2, _AUC_NOISE)
        if objective.binary and own.get("logloss") is not None:
            clicks = rows * label.value
            # Without a click, the log loss is about the mean score.
            expected = clicks * own["calibration"] if own["calibration"] else rows * own["logloss"]
            error = abs(math.log((expected + 1) / (clicks + 1)))
            observations[f"calibration/{name}"] = Observation(error, expected + 1, 1)
        if own.get("rmse") is not None and label.noise:
            observations[f"explained/{name}"] = Observation(
                1 - (own["rmse"] / label.noise) ** 2, rows, 1
            )
    return observations


def of_metrics_alone(job: Job, metrics: dict[str, Any]) -> Observations:
    """For a run without a profile. Its AUC's precision follows from the labels' entropy."""
    rates = np.geomspace(1e-7, 0.5, 1000)
    entropies = -rates * np.log(rates) - (1 - rates) * np.log1p(-rates)
    observations = {}
    for objective, own in zip(job.all_tasks, by_task(metrics), strict=True):
        if own.get("auc") is not None:
            rate = float(np.interp(own["logloss"] / own["normalised_entropy"], entropies, rates))
            rows = own["rows"] * rate * (1 - rate)
            observations[f"auc/{objective.label}"] = Observation(own["auc"], rows, _AUC_NOISE)
    return observations


def of_shares(shares: Mapping[str, Shares]) -> Observations:
    observations = {
        f"missing/{name}": Observation(own.missing, own.rows) for name, own in shares.items()
    }
    for name, own in shares.items():
        if own.unseen is not None:
            observations[f"unseen/{name}"] = Observation(own.unseen, own.rows)
    return observations


def of_repeats(today: Profile, last: Profile | None) -> Observations:
    """More rows repeat more by chance, so the growth that explains is taken off."""
    repeated = today.sample.repeated()
    if last and today.rows > last.rows:
        by_growth = last.sample.repeated().value * (today.rows / last.rows - 1)
        repeated = repeated._replace(value=max(repeated.value - by_growth, 0))
    return {"repeated/": _of_estimate(repeated)}


def of_size(today: Profile) -> Observations:
    return {"rows/": Observation(math.log(today.rows), today.rows, 1)}


def of_novelty(today: Profile, chain: Profile, last_update: Profile | None) -> Observations:
    """`chain` is of all earlier rows. A first run may hold many days, so it is no `last_update`."""
    observations = {"seen/": _of_estimate(today.sample.overlap(chain.sample))}
    for name, counts in today.histograms.items():
        last = last_update.histograms.get(name) if last_update else None
        for measure, value in _changes(counts, chain.histograms.get(name), last):
            observations[f"{measure}/{name}"] = Observation(value, float(counts.sum()))
    return observations


def of_slices(today: Profile, last: Profile) -> Observations:
    """Finds labels that broke in a part of the traffic, such as one hour or one app.

    The held-out rows would share such a fault, so the new model would even look better on them.
    """
    observations = {}
    for name, (rows, positives) in today.slices.items():
        if name not in last.slices or not positives.sum():
            continue
        last_rows, last_positives = last.slices[name]
        # Where most ids are new, a bin holds other ids than it did.
        if not last_positives.sum() or _distance(rows, last_rows) > 0.5:
            continue
        level = _log_odds(positives.sum(), rows.sum())
        level -= _log_odds(last_positives.sum(), last_rows.sum())
        expected_log_odds = _log_odds(last_positives, last_rows) + level
        rates = 1 / (1 + np.exp(-expected_log_odds))
        expected = rows * rates
        pooled = (positives + last_rows * rates + 0.5) / (rows + last_rows + 1)
        variance = rows * pooled * (1 - pooled) * (1 + rows / np.maximum(last_rows, 1))
        change = np.abs(positives - expected)
        leapt = np.abs(_log_odds(positives, rows) - expected_log_odds) > math.log(_LEAP)
        leapt &= (change > _SURE_DEVIATIONS * np.sqrt(variance)) & (last_rows > 0)
        share = float(change[leapt].sum() / positives.sum())
        observations[f"slices/{name}"] = Observation(share, float(rows.sum()), 0)
    return observations


def _log_odds(positives: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.log((positives + 0.5) / (rows - positives + 0.5))


def _distance(counts: np.ndarray, others: np.ndarray) -> float:
    """The total variation distance between two histograms."""
    return float(np.abs(counts / counts.sum() - others / others.sum()).sum() / 2)


def _changes(
    counts: np.ndarray, chain: np.ndarray | None, last: np.ndarray | None
) -> Iterator[tuple[str, float]]:
    if chain is None or not (counts.any() and chain.any()):
        return
    if last is not None and last.any() and _is_constant(counts) and _is_constant(last):
        return  # it is one value a day, as a date is
    shares = counts / counts.sum()
    yield "unusual", float((shares - _RARE * (chain + 1) / chain.sum()).clip(0).sum())
    if last is not None and last.any():
        pooled = (counts + last) / (counts.sum() + last.sum())
        variances = pooled * (1 - pooled) * (1 / counts.sum() + 1 / last.sum())
        by_chance = np.sqrt(variances / (2 * np.pi)).sum()
        yield "shift", float(max(_distance(counts, last) - by_chance, 0))


def _is_constant(counts: np.ndarray) -> bool:
    return bool(counts.max() > _CONSTANT * counts.sum())


def _label_mean(objective: Task, sums: Sequence[float]) -> Observation | None:
    """The mean label, over the number of unweighted rows that would be as precise."""
    _, weight, weight_squares, labels, squares = map(float, sums)
    if not weight:
        return None
    mean, rows = labels / weight, weight**2 / weight_squares
    if objective.binary:
        smoothed = (mean * rows + 0.5) / (rows + 1)
        return Observation(mean, rows, math.sqrt(smoothed * (1 - smoothed)))
    return Observation(mean, rows, math.sqrt(max(squares / weight - mean**2, 0)))


def _of_estimate(share: Estimate) -> Observation:
    return Observation(share.value, 0.25 / share.error**2)
