"""The split that each labelled row falls in."""

import numpy as np

from ctrdist.config.data import seconds
from ctrdist.config.job import Job
from ctrdist.features import cells
from ctrdist.features.cells import Cells, distinct_texts
from ctrdist.features.sources import CARRIED, TRAINING_SOURCES
from ctrdist.prepare.draws import Draws
from ctrdist.prepare.examples import Examples


def chance_to_stay(labels: np.ndarray, keep_negatives: float) -> np.ndarray:
    """A row with the rate y is y of a positive, which stays, and 1 − y of a negative. Divided by
    this chance, its label is the rate among what stays."""
    rates = labels.astype(float)
    return rates + keep_negatives * (1 - rates)


def split_rows(examples: Examples, job: Job, source: str, draws: Draws) -> dict[str, np.ndarray]:
    """A mask of the good rows of each split, for rows from the files of `source`."""
    raw, split = examples.raw, job.data.split
    if source not in TRAINING_SOURCES:
        return {source: raw.good}
    kept = raw.good
    if job.data.keep_negatives < 1:
        kept = draws.sampling < chance_to_stay(examples.labels[0], job.data.keep_negatives)
    if source == CARRIED:
        return {"train": kept & raw.good}
    if split.column:
        times = _times(cells.cells(raw, split.column))
        valid, test = (
            times >= (np.inf if start is None else start)
            for start in (split.valid_from, split.test_from)
        )
    else:
        valid, test = draws.split < split.valid + split.test, draws.split < split.test
    masks = {"train": ~valid & ~test & kept, "valid": valid & ~test, "test": test}
    return {
        name: mask & raw.good
        for name, mask in masks.items()
        if name == "train" or split.makes(name)
    }


def _times(column: Cells) -> np.ndarray:
    """Numbers as they are, and dates as Unix seconds."""

    def meaning(text: str) -> float:
        try:
            return float(seconds(text.strip()))
        except ValueError:
            return np.nan

    distinct, codes = distinct_texts(column)
    moments = np.array([meaning(text) for text in distinct.to_pylist()], float)[codes]
    column.reject(~np.isfinite(moments), "is not a time; use numbers or ISO 8601, as 2024-03-31")
    return moments
