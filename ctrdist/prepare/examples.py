"""Labelled rows: their features, labels and weights."""

from dataclasses import dataclass

import numpy as np

from ctrdist.features import cells
from ctrdist.features.encoder import Encoder, Values
from ctrdist.formats.parse import Raw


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


def read_examples(raw: Raw, encoder: Encoder) -> Examples:
    job = encoder.job
    labels: list[np.ndarray] = []
    negatives = []
    for task in job.all_tasks:
        column = cells.cells(raw, task.label)
        values, spellings = task.objective.read_labels(column, task, job)
        negatives += [(task.label, spelling) for spelling in spellings]
        if task.needs_every_label:
            column.reject(np.isnan(values), task.objective.problem_of_no_label(task))
        if task.after is not None:  # the label says whether both happened
            ruled_out = labels[task.after] == 0
            if "dropped_pending" in job.legacy:
                ruled_out &= ~np.isnan(values)
            values = np.where(ruled_out, 0, values)
        labels.append(values)
    weights = _weights(raw, job.data.weight) if job.data.weight else None
    return Examples(raw, encoder.read(raw), np.array(labels, np.float32), weights, negatives)


def _weights(raw: Raw, column: str) -> np.ndarray:
    weights = cells.numbers(cells.cells(raw, column)).astype(np.float32)
    raw.reject(~(weights >= 0), column, "is not a weight, which must be 0 or more")
    return weights
