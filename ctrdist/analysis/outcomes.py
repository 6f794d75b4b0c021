"""A model's logits for labelled rows, held in memory beside their labels and weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctrdist.analysis.labelled import Labelled, read_labelled
from ctrdist.errors import JobError
from ctrdist.features.hashing import text_keys
from ctrdist.score.predictor import Predictor


class Outcomes(NamedTuple):
    """Bad rows keep their place, with NaN labels, so that two models' rows stay aligned."""

    logits: Tensor
    labels: Tensor
    """[rows, tasks] both."""
    weights: Tensor
    groups: Tensor
    """The key of each row's group, or 0 if it has none."""


def outcomes(predictor: Predictor, files: Sequence[str], group_by: str | None = None) -> Outcomes:
    def of_chunk(part: Labelled) -> Outcomes:
        groups = np.zeros(len(part.good), np.int64)
        if group_by:
            groups = text_keys(part.texts[group_by])
        weights = np.where(part.good, part.weights, 0)
        labels = np.where(part.good, part.labels, np.nan).T
        logits = predictor.task_logits(part.encoded)
        return Outcomes(logits, *map(torch.tensor, (labels, weights, groups)))

    columns = [group_by] if group_by else []
    parts = [of_chunk(part) for part in read_labelled(predictor, files, columns, predictor.drift)]
    found = Outcomes(*map(torch.cat, zip(*parts, strict=True)))
    if broken := int((~found.logits.isfinite().all(1)).sum()):
        raise JobError(f"{broken:,} rows of {files[0]} get a score that is not finite")
    return found
