"""Labelled rows: their features, labels and weights, and the split that each falls in."""

from dataclasses import dataclass

import numpy as np

from ctrdist.config.job import Job
from ctrdist.features import cells
from ctrdist.features.encoder import Encoder, Values
from ctrdist.formats.files import Chunk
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
    data, optional = encoder.job.data, bool(encoder.job.tasks)
    labels, negatives, weights = list[np.ndarray](), [], None
    for objective in encoder.job.objectives:
        column = cells.cells(raw, objective.label)
        if objective.binary:
            own = cells.binary_labels(column, objective, data.missing, optional)
            negatives += [(objective.label, value) for value in (0, -1) if (own == value).any()]
            own = own.clip(0, 1)
        else:
            own = cells.numbers(column, data.missing)
            column.reject(np.isnan(own) & (not optional), "is not a number, which a label must be")
        if objective.after is not None:  # the label says whether both happened
            own = own * (labels[objective.after] != 0)
        labels.append(own)
    if data.weight:
        weights = cells.numbers(cells.cells(raw, data.weight)).astype(np.float32)
        raw.reject(~(weights >= 0), data.weight, "is not a weight, which must be 0 or more")
    return Examples(raw, encoder.read(raw), np.array(labels, np.float32), weights, negatives)


def random_draws(chunk: Chunk, rows: int, job: Job) -> np.ndarray:
    """[2, rows]: seeded uniform numbers, for the split and for the down-sampling of negatives."""
    return np.random.default_rng([job.data.split.seed, *chunk.place]).random((2, rows))


def split_rows(
    examples: Examples, job: Job, source: str, draws: np.ndarray
) -> dict[str, np.ndarray]:
    """A mask of the good rows of each split, for rows from the files of `source`."""
    raw, split = examples.raw, job.data.split
    if source not in TRAINING_SOURCES:
        return {source: raw.good}
    kept = (examples.labels[0] == 1) | (draws[0 if split.column else 1] < job.data.keep_negatives)
    if source == CARRIED:
        return {"train": kept & raw.good}
    if split.column:
        times = cells.times(cells.cells(raw, split.column))
        valid, test = (
            times >= (np.inf if start is None else start)
            for start in (split.valid_from, split.test_from)
        )
    else:
        valid, test = draws[0] < split.valid + split.test, draws[0] < split.test
    masks = {"train": ~valid & ~test & kept, "valid": valid & ~test, "test": test}
    return {
        name: mask & raw.good
        for name, mask in masks.items()
        if name == "train" or split.makes(name)
    }
