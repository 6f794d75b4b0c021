"""The measures that a day is held to: how far each may move, and how it is put in words."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ctrdist.daily.limits import Leeway
from ctrdist.stored.chain import Observation


def _as_percentage(share: float) -> str:
    return f"{min(max(share, 0), 1):.1%}"


@dataclass(frozen=True)
class Measure:
    leeway: Leeway
    words: str
    """With `{}` for the label or field that it is of."""
    shown: Callable[[float], str] = _as_percentage
    of_the_model: bool = False
    """Whether it measures the earlier model, and not the rows alone."""


def _fixed(value: float) -> Callable[[Observation], float]:
    return lambda usual: value


_SHARE = Leeway(spread=_fixed(0.05), margin=_fixed(0.1), stops="both")
MEASURES = {
    "rate": Measure(
        Leeway(
            spread=lambda usual: 0.1 * usual.noise**2,
            margin=lambda usual: 0.25 * usual.noise**2,
            stops="both",
        ),
        "the rate of {}",
        lambda rate: f"{100 * max(rate, 0):.3g}%",
    ),
    "mean": Measure(
        Leeway(
            spread=lambda usual: 0.1 * usual.noise,
            margin=lambda usual: 0.2 * usual.noise,
            stops="both",
        ),
        "the mean of {}",
        "{:.4g}".format,
    ),
    "slices": Measure(
        Leeway(spread=_fixed(0.006), margin=_fixed(0.02), stops="rise", fewest_days=0),
        "the share of positives lost or gained on values of {} whose rate has leapt",
    ),
    "weight": Measure(
        Leeway(spread=_fixed(0.15), margin=_fixed(0.4), stops="both"),
        "the mean weight of a row",
        lambda logarithm: f"{math.exp(logarithm):.3g}",
    ),
    "unlabelled": Measure(_SHARE, "the share of rows without {}"),
    "auc": Measure(
        Leeway(
            spread=lambda usual: 0.002 + 0.1 * abs(usual.value - 0.5),
            margin=lambda usual: 0.01 + 0.1 * abs(usual.value - 0.5),
            stops="fall",
            first_run_compares=False,
        ),
        "the earlier model's AUC on {}",
        "{:.3f}".format,
        of_the_model=True,
    ),
    "calibration": Measure(
        Leeway(
            spread=_fixed(0.1),
            margin=_fixed(0.25),
            stops="rise",
            fewest_days=0,
            first_run_compares=False,
        ),
        "the factor by which the earlier model's mean score misses the rate of {}",
        lambda logarithm: f"{math.exp(logarithm):.2f}",
        of_the_model=True,
    ),
    "explained": Measure(
        Leeway(
            spread=lambda usual: 0.01 + 0.15 * abs(usual.value),
            margin=lambda usual: 0.03 + 0.2 * abs(usual.value),
            stops="fall",
            first_run_compares=False,
        ),
        "the earlier model's R² on {}",
        "{:.3f}".format,
        of_the_model=True,
    ),
    "mrr": Measure(
        Leeway(
            spread=lambda usual: 0.15 * usual.value,
            margin=lambda usual: 0.25 * usual.value,
            stops="fall",
            first_run_compares=False,
        ),
        "the earlier model's MRR on {}",
        "{:.4f}".format,
        of_the_model=True,
    ),
    "rows": Measure(
        Leeway(spread=_fixed(0.3), margin=_fixed(math.log(2.5)), stops="fall", fewest_days=3),
        "the number of rows",
        lambda logarithm: f"{math.exp(logarithm):,.0f}",
    ),
    "repeated": Measure(
        Leeway(spread=_fixed(0.05), margin=_fixed(0.1), stops="rise", first_run_compares=False),
        "the share of rows that come more than once",
    ),
    "seen": Measure(
        Leeway(spread=_fixed(0.05), margin=_fixed(0.1), stops="rise", fewest_days=0),
        "the share of rows that the chain has seen before, beyond chance,",
    ),
    "missing": Measure(_SHARE, "the share of rows in which {} is missing"),
    # New ids are what an update is for, and a random split has fewer of them than a new day.
    "unseen": Measure(
        Leeway(
            spread=lambda usual: 0.18 * (1 - usual.value),
            margin=_fixed(0.1),
            stops="rise",
            first_run_compares=False,
        ),
        "the share of unseen values of {}",
    ),
    "unusual": Measure(
        Leeway(spread=_fixed(0.12), margin=_fixed(0.2), stops="rise", fewest_days=0),
        "the share of the values of {} that were rare before",
    ),
    "shift": Measure(
        Leeway(spread=_fixed(0.06), margin=_fixed(0.15), stops="rise"),
        "the change in the values of {} since the last update",
    ),
}
"""By `Topic.measure`."""
