"""A metric's interval, from the influence of each row on it."""

import math

import numpy as np


def interval(value: float, influences: np.ndarray) -> list[float] | None:
    """The 95% interval, from the influences of independent rows or groups of rows."""
    count = len(influences)
    if count < 2:
        return None
    margin = 1.96 * math.sqrt(np.square(influences).sum() * count / (count - 1))
    return [value - margin, value + margin]
