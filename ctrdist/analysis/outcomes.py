"""A model's logits for labelled rows, held in memory beside their labels and weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctrdist.analysis.labelled import read_labelled
from ctrdist.config.job import Job
from ctrdist.errors import JobError
from ctrdist.features.hashing import text_keys
from ctrdist.formats.frames import IN_MEMORY, Rows, paths_in
from ctrdist.metrics.accumulator import JobMetrics
from ctrdist.metrics.reports import Report
from ctrdist.score.reader import BundleReader

NO_GROUP = 0
"""The key of a row whose group's cell is empty."""


@dataclass(frozen=True)
class Outcomes:
    logits: Tensor
    """[rows, tasks]"""
    labels: Tensor
    """[rows, tasks]. A missing label is NaN."""
    weights: Tensor
    """[rows]"""

    @staticmethod
    def joined(parts: Sequence["Outcomes"]) -> "Outcomes":
        return Outcomes(
            logits=torch.cat([part.logits for part in parts]),
            labels=torch.cat([part.labels for part in parts]),
            weights=torch.cat([part.weights for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.weights)

    def take(self, rows: np.ndarray) -> "Outcomes":
        """`rows` is a mask, or holds the numbers of rows."""
        index = torch.tensor(rows)
        return Outcomes(self.logits[index], self.labels[index], self.weights[index])

    def report(self, job: Job) -> Report:
        metrics = JobMetrics(job)
        metrics.add(self.logits, self.labels, self.weights)
        return metrics.report()


class GroupedOutcomes(NamedTuple):
    outcomes: Outcomes
    groups: np.ndarray
    """[rows]: the key of each row's group."""


def read_outcomes(
    predictor: BundleReader, rows: Rows, group_by: str | None = None
) -> GroupedOutcomes:
    """Bad rows keep their place, with NaN labels, so that two models' rows stay aligned."""
    parts = []
    groups = []
    columns = [group_by] if group_by else []
    for chunk in read_labelled(predictor, rows, columns, predictor.drift):
        labels = np.where(chunk.good, chunk.labels, np.nan).T
        weights = np.where(chunk.good, chunk.weights, 0)
        logits = predictor.task_logits(chunk.encoded)
        parts.append(Outcomes(logits, torch.tensor(labels), torch.tensor(weights)))
        if group_by:
            groups.append(text_keys(chunk.texts[group_by]))
        else:
            groups.append(np.full(len(weights), NO_GROUP))
    outcomes = Outcomes.joined(parts)
    not_finite = int((~outcomes.logits.isfinite().all(1)).sum())
    if not_finite:
        raise JobError(f"{not_finite:,} rows of {name_of(rows)} get a score that is not finite")
    return GroupedOutcomes(outcomes, np.concatenate(groups))


def numbered_groups(keys: np.ndarray) -> np.ndarray:
    """From 0. A row without a group is a group of its own."""
    return np.unique(np.where(keys == NO_GROUP, np.arange(len(keys)), keys), return_inverse=True)[1]


def name_of(rows: Rows) -> str:
    """What a message calls the rows."""
    paths = paths_in(rows)
    return paths[0] if paths else IN_MEMORY
