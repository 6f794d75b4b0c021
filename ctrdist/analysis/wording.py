"""The names of metrics, and what a paired interval says in words."""

import math
from collections.abc import Sequence

METRICS = {
    "auc": "AUC",
    "logloss": "log loss",
    "calibration": "calibration",
    "rmse": "RMSE",
    "mae": "MAE",
}


def is_clearly_worse(metric: str, interval: Sequence[float]) -> bool:
    """Whether b is, by the interval of b's value minus a's."""
    low, high = interval
    return high < 0 if metric == "auc" else low > 0


def verdict(a: str, b: str, metric: str, difference: float, interval: Sequence[float]) -> str:
    """`difference` is b's value minus a's. The sentence has no full stop."""
    low, high = interval
    if low == high == 0:
        return f"{a} and {b} have the same {METRICS[metric]} on these rows"
    if low <= 0 <= high:
        standing = "not clearly better or worse"
    else:
        standing = "worse" if is_clearly_worse(metric, interval) else "better"
    return f"{b} is {standing} than {a}: {evidence(metric, difference, interval)}"


def evidence(metric: str, difference: float, interval: Sequence[float]) -> str:
    name, (low, high) = METRICS[metric], interval
    if low == high == 0:
        return f"its {name} is the same"
    digits = max(4, 1 - math.floor(math.log10(max(-low, high))))
    figures = f"{difference:+.{digits}f} (95% interval {low:+.{digits}f} to {high:+.{digits}f})"
    return f"its {name} differs by {figures}"
