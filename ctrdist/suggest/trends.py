"""Finds whole numbers that look like ids, but whose order matters, such as years of schooling."""

import numpy as np
import pyarrow as pa

from ctrdist.suggest.guess import ID_NAME
from ctrdist.suggest.label import LabelGuess
from ctrdist.suggest.sample import Sample
from ctrdist.suggest.texts import Guess, TextColumn

_FEWEST_VALUES, _MOST_VALUES = 5, 128
_CLEAR_CHI_SQUARE = 50
_SHARE_OF_THE_TREND = 0.6
_RANKED = Guess(
    {"kind": "numeric", "buckets": "ranked"},
    "numbers",
    "whole numbers, taken for amounts, as the label follows their order",
)


def with_trends(guesses: dict[str, Guess], sample: Sample, label: LabelGuess) -> dict[str, Guess]:
    """`label` must be binary."""
    clicks = np.nan_to_num(label.clicks(sample))
    amended = dict(guesses)
    for name, guess in guesses.items():
        is_counted_id = guess.settings.keys() == {"min_count"}
        if is_counted_id and not ID_NAME.search(name):
            column = TextColumn(name, sample)
            if _is_short_scale(column) and _has_trend(column, clicks[column.rows]):
                amended[name] = _RANKED
    return amended


def _is_short_scale(column: TextColumn) -> bool:
    is_whole = column.matches(r"^-?(0|[1-9]\d{0,5})(\.0)?$")
    return _FEWEST_VALUES <= len(column.counts) <= _MOST_VALUES and bool(is_whole.all())


def _has_trend(column: TextColumn, clicks: np.ndarray) -> bool:
    """Whether a straight line in the values' ranks explains most of what the values do.

    These are the chi-squares of the Cochran–Armitage test, and of the whole table.
    """
    numbers = column.values.cast(pa.float64()).to_numpy()
    _, ranks, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    if len(counts) < _FEWEST_VALUES or not clicks.var():
        return False
    of_line = len(clicks) * np.corrcoef(ranks, clicks)[0, 1] ** 2
    rates = np.bincount(ranks, clicks) / counts
    of_values = counts @ np.square(rates - clicks.mean()) / clicks.var()
    beyond_chance = of_values - (len(counts) - 1)
    return bool(of_line > max(_CLEAR_CHI_SQUARE, _SHARE_OF_THE_TREND * beyond_chance))
