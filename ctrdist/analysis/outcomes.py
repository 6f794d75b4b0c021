"""A model's logits for labelled rows, held in memory beside their labels and weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctrdist.dataset.examples import read_examples, wanted_columns
from ctrdist.errors import JobError
from ctrdist.features import cells
from ctrdist.features.hashing import text_keys
from ctrdist.formats.files import Chunk
from ctrdist.formats.frames import chunks_in
from ctrdist.formats.parse import BadRow, parse
from ctrdist.serve.predictor import Predictor
from ctrdist.threads import ahead


class Outcomes(NamedTuple):
    """Bad rows keep their place, with NaN labels, so that two models' rows stay aligned."""

    logits: Tensor
    labels: Tensor
    """[rows, tasks] both."""
    weights: Tensor
    groups: Tensor
    """The key of each row's group, or 0 if it has none."""


def outcomes(predictor: Predictor, files: Sequence[str], group_by: str | None = None) -> Outcomes:
    encoder, data, bad = predictor.encoder, predictor.job.data, list[BadRow]()
    wanted = list(dict.fromkeys([*wanted_columns(encoder, "test"), *filter(None, [group_by])]))

    def of_chunk(chunk: Chunk) -> Outcomes:
        examples = read_examples(raw := parse(chunk, wanted, data.label), encoder)
        groups = np.zeros(len(raw.lines), np.int64)
        if group_by:
            groups = text_keys(cells.texts(cells.cells(raw, group_by)))
        if not data.max_bad_share:
            raw.refuse_bad_rows()
        bad.extend(raw.bad)
        logits = predictor.task_logits(predictor.encoded(raw, examples.values, predictor.drift))
        weights = np.where(raw.good, 1 if examples.weights is None else examples.weights, 0)
        labels = np.where(raw.good, examples.labels, np.nan).T
        return Outcomes(logits, *map(torch.tensor, (labels, weights, groups)))

    parts = list(ahead(of_chunk, chunks_in(files, data, wanted)))
    if not (rows := sum(len(part.labels) for part in parts)):
        raise JobError(f"{files[0]} has no rows")
    if len(bad) > data.max_bad_share * rows:
        raise JobError(f"more rows are bad than data.max_bad_share allows; the first: {bad[0]}")
    found = Outcomes(*map(torch.cat, zip(*parts, strict=True)))
    if broken := int((~found.logits.isfinite().all(1)).sum()):
        raise JobError(f"{broken:,} rows of {files[0]} get a score that is not finite")
    return found
