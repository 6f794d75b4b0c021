"""The measures that a day is held to: how far each may move, and how it is put in words."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ctrdist.daily.limits import Kind, Observation


@dataclass(frozen=True)
class Measure:
    kind: Kind
    words: str
    """With `{}` for the label or field that it is of."""
    shown: Callable[[float], str] = lambda share: f"{min(max(share, 0), 1):.1%}"
    of_the_model: bool = False


def _fixed(value: float) -> Callable[[Observation], float]:
    return lambda usual: value


_SHARE = Kind(_fixed(0.05), _fixed(0.1), "both")
MEASURES = {
    "rate": Measure(
        Kind(lambda usual: 0.1 * usual.noise**2, lambda usual: 0.25 * usual.noise**2, "both"),
        "the rate of {}",
        lambda rate: f"{100 * max(rate, 0):.3g}%",
    ),
    "mean": Measure(
        Kind(lambda usual: 0.1 * usual.noise, lambda usual: 0.2 * usual.noise, "both"),
        "the mean of {}",
        "{:.4g}".format,
    ),
    "slices": Measure(
        Kind(_fixed(0.006), _fixed(0.02), "rise", fewest_days=0),
        "the share of positives lost or gained on values of {} whose rate has leapt",
    ),
    "weight": Measure(
        Kind(_fixed(0.15), _fixed(0.4), "both"),
        "the mean weight of a row",
        lambda logarithm: f"{math.exp(logarithm):.3g}",
    ),
    "unlabelled": Measure(_SHARE, "the share of rows without {}"),
    "auc": Measure(
        Kind(
            lambda usual: 0.002 + 0.1 * abs(usual.value - 0.5),
            lambda usual: 0.01 + 0.1 * abs(usual.value - 0.5),
            "fall",
            first_run_compares=False,
        ),
        "the earlier model's AUC on {}",
        "{:.3f}".format,
        of_the_model=True,
    ),
    "calibration": Measure(
        Kind(_fixed(0.1), _fixed(0.25), "rise", fewest_days=0, first_run_compares=False),
        "the factor by which the earlier model's mean score misses the rate of {}",
        lambda logarithm: f"{math.exp(logarithm):.2f}",
        of_the_model=True,
    ),
    "explained": Measure(
        Kind(
            lambda usual: 0.01 + 0.15 * abs(usual.value),
            lambda usual: 0.03 + 0.2 * abs(usual.value),
            "fall",
            first_run_compares=False,
        ),
        "the earlier model's R² on {}",
        "{:.3f}".format,
        of_the_model=True,
    ),
    "rows": Measure(
        Kind(_fixed(0.3), _fixed(math.log(2.5)), "fall", fewest_days=3),
        "the number of rows",
        lambda logarithm: f"{math.exp(logarithm):,.0f}",
    ),
    "repeated": Measure(
        Kind(_fixed(0.05), _fixed(0.1), "rise", first_run_compares=False),
        "the share of rows that come more than once",
    ),
    "seen": Measure(
        Kind(_fixed(0.05), _fixed(0.1), "rise", fewest_days=0),
        "the share of rows that the chain has seen before, beyond chance,",
    ),
    "missing": Measure(_SHARE, "the share of rows in which {} is missing"),
    # New ids are what an update is for, and a random split has fewer of them than a new day.
    "unseen": Measure(
        Kind(lambda usual: 0.18 * (1 - usual.value), _fixed(0.1), "rise", first_run_compares=False),
        "the share of unseen values of {}",
    ),
    "unusual": Measure(
        Kind(_fixed(0.12), _fixed(0.2), "rise", fewest_days=0),
        "the share of the values of {} that were rare before",
    ),
    "shift": Measure(
        Kind(_fixed(0.06), _fixed(0.15), "rise"),
        "the change in the values of {} since the last update",
    ),
}
Observations = dict[str, Observation]
"""By `MEASURE/SUBJECT`, where the subject is a label, a field or empty."""
