"""A probability."""

import numpy as np

from ctrdist.config.tasks import Task
from ctrdist.features.cells import NO_NUMBER, Cells, distinct_texts, numbers_among

POSITIVE = ("1", "+1", "true", "yes")
NEGATIVE = ("0", "-1", "false", "no")


def label_word(text: str) -> str:
    """Normalises a label for comparison: `1.0` becomes `1`, and letter case is ignored."""
    whole, point, decimals = text.strip().casefold().partition(".")
    return (
        whole
        if whole.lstrip("+-").isdigit() and not decimals.strip("0")
        else whole + point + decimals
    )


def binary_labels(
    cells: Cells, objective: Task, missing: tuple[str, ...], rates: bool = True
) -> np.ndarray:
    """1 for a click, 0 for none, a rate between them, or NaN if the label is missing.

    A label of −1 stays −1, so a mix of 0 and −1 can be caught.
    """
    named = objective.positive
    positive = [label_word(word) for word in named or POSITIVE]
    negative = [label_word(word) for word in objective.negative or (() if named else NEGATIVE)]
    absent = ["", *map(label_word, missing), *(() if named else NO_NUMBER)]

    def meaning(text: str) -> float:
        if (word := label_word(text)) in positive:
            return 1
        if word in negative or not (negative or word in absent):
            return -1 if word == "-1" and not named else 0
        return np.nan if word in absent else np.inf

    distinct, codes = distinct_texts(cells)
    meanings = numbers_among(cells.holding(distinct))
    is_rate = (meanings > 0) & (meanings < 1) & (rates and not named)
    meanings = np.where(is_rate, meanings, np.nan)
    meanings[~is_rate] = [meaning(text) for text in distinct.filter(~is_rate).to_pylist()]
    labels = meanings[codes]
    expected = "0/1, -1/1, true/false, yes/no or a rate from 0 to 1, or name the click's value in "
    expected += f"{objective.key}.positive"
    if named:
        expected = " or ".join(map(repr, (*named, *(objective.negative or ["another"]))))
    cells.reject(np.isinf(labels), f"is not a label; use {expected}")
    return labels
