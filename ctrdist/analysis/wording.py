"""The names of metrics, and what a paired interval says in words."""

import math
from collections.abc import Sequence

from ctrdist.objectives.objective import all_metrics

METRICS = all_metrics()
HEADLINE_METRICS = [metric for metric in METRICS.values() if metric.is_headline]


def is_clearly_worse(metric: str, interval: Sequence[float]) -> bool:
    """Whether b is, by the interval of b's value minus a's."""
    return all(METRICS[metric].gain(end) < 0 for end in interval)


def verdict(a: str, b: str, metric: str, difference: float, interval: Sequence[float]) -> str:
    """`difference` is b's value minus a's. The sentence has no full stop."""
    low, high = interval
    if low == high == 0:
        return f"{a} and {b} have the same {METRICS[metric].title} on these rows"
    if low <= 0 <= high:
        standing = "not clearly better or worse"
    else:
        standing = "worse" if is_clearly_worse(metric, interval) else "better"
    return f"{b} is {standing} than {a}: {evidence(metric, difference, interval)}"


def evidence(metric: str, difference: float, interval: Sequence[float]) -> str:
    name, (low, high) = METRICS[metric].title, interval
    if low == high == 0:
        return f"its {name} is the same"
    digits = max(4, 1 - math.floor(math.log10(max(-low, high))))
    figures = f"{difference:+.{digits}f} (95% interval {low:+.{digits}f} to {high:+.{digits}f})"
    return f"its {name} differs by {figures}"
