"""Labelled rows: their features, labels and weights, and the split that each falls in."""

from dataclasses import dataclass

import numpy as np

from ctrdist.config.job import Job
from ctrdist.config.markers import Markers, flag_markers, number_markers
from ctrdist.config.tasks import Task
from ctrdist.features import cells
from ctrdist.features.encoder import Encoder, Values
from ctrdist.formats.parse import Raw
from ctrdist.objectives.binary import binary_labels
from ctrdist.prepare.labels import if_empty_is_negative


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
    job, data = encoder.job, encoder.job.data
    labels, negatives, weights = list[np.ndarray](), [], None
    for objective in job.all_tasks:
        column, missing = cells.cells(raw, objective.label), label_markers(job, objective)
        if objective.binary:
            own = binary_labels(column, objective, missing, "whole_labels" not in job.legacy)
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


def label_markers(job: Job, objective: Task) -> Markers:
    if "marked_labels" in job.legacy:
        return job.data.missing
    return flag_markers(job) if objective.binary else number_markers(job)
