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


def verdict(a: str, b: str, metric: str, difference: float, interval: Sequence[float]) -> str:
    """`difference` is b's value minus a's. The sentence has no full stop."""
    name, (low, high) = METRICS[metric], interval
    if low == high == 0:
        return f"{a} and {b} have the same {name} on these rows"
    digits = max(4, 1 - math.floor(math.log10(max(-low, high))))
    figures = f"{difference:+.{digits}f} (95% interval {low:+.{digits}f} to {high:+.{digits}f})"
    if low <= 0 <= high:
        return f"{b} is not clearly better or worse than {a}: its {name} differs by {figures}"
    better = (difference > 0) == (metric == "auc")
    return f"{b} is {'better' if better else 'worse'} than {a}: its {name} differs by {figures}"
