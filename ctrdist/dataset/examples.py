"""Labelled rows: their features, labels and weights, and the split that each falls in."""

from dataclasses import dataclass

import numpy as np

from ctrdist.config.job import Job
from ctrdist.config.markers import label_markers
from ctrdist.dataset.draws import Draws
from ctrdist.dataset.labels import if_empty_is_negative
from ctrdist.features import cells
from ctrdist.features.encoder import Encoder, Values
from ctrdist.formats.parse import Raw

CARRIED = "carried"
"""The source of the rows that the run before an update held out. They are all for training."""
TRAINING_SOURCES = ("train", CARRIED)


@dataclass(frozen=True)
class Examples:
    raw: Raw
    values: Values
    labels: np.ndarray
    """[tasks, rows]. With `tasks`, a missing label is NaN."""
    weights: np.ndarray | None
    negatives: list[tuple[str, int]]
    """For each label column, the negative values that these rows use: 0, −1 or both."""

    def label_columns(self, encoder: Encoder) -> dict[str, np.ndarray]:
        return dict(zip(encoder.layout.labels, self.labels, strict=True))


def wanted_columns(encoder: Encoder, source: str) -> list[str]:
    data = encoder.job.data
    extra = (data.weight, data.split.column if source == "train" else None)
    labels = (objective.label for objective in encoder.job.objectives)
    features = encoder.training_columns if source in TRAINING_SOURCES else encoder.columns
    return list(dict.fromkeys([*labels, *features, *filter(None, extra)]))


def read_examples(raw: Raw, encoder: Encoder) -> Examples:
    job, data = encoder.job, encoder.job.data
    labels, negatives, weights = list[np.ndarray](), [], None
    for objective in job.objectives:
        column, missing = cells.cells(raw, objective.label), label_markers(job, objective)
        if objective.binary:
            own = cells.binary_labels(column, objective, missing, "whole_labels" not in job.legacy)
            negatives += [(objective.label, value) for value in (0, -1) if (own == value).any()]
            own, problem = own.clip(0, 1), f"is not a label. {if_empty_is_negative(objective)}"
        else:
            own, problem = cells.numbers(column, missing), "is not a number, which a label must be"
        if not job.tasks:
            column.reject(np.isnan(own), problem)
        if objective.after is not None:  # the label says whether both happened
            ruled_out = labels[objective.after] == 0
            if "dropped_pending" in job.legacy:
                ruled_out &= ~np.isnan(own)
            own = np.where(ruled_out, 0, own)
        labels.append(own)
    if data.weight:
        weights = cells.numbers(cells.cells(raw, data.weight)).astype(np.float32)
        raw.reject(~(weights >= 0), data.weight, "is not a weight, which must be 0 or more")
    return Examples(raw, encoder.read(raw), np.array(labels, np.float32), weights, negatives)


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
        times = cells.times(cells.cells(raw, split.column))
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
