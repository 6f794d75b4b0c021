"""Metrics for each value of a column."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrdist.analysis.outcomes import Outcomes
from ctrdist.config.job import Job
from ctrdist.features.hashing import text_keys
from ctrdist.metrics.reports import Report

MAX_SLICES = 50


def metrics_by_value(job: Job, outcomes: Outcomes, texts: pa.Array) -> list[Report]:
    """For each of the most frequent values, and under None for all the others together."""
    _, first_rows, codes, counts = np.unique(
        text_keys(texts), return_index=True, return_inverse=True, return_counts=True
    )
    frequent = np.lexsort((first_rows, -counts))[:MAX_SLICES]
    slices = []
    for code in frequent:
        value = pc.utf8_trim_whitespace(texts[first_rows[code]]).as_py()
        slices.append({"value": value, **outcomes.take(codes == code).report(job)})
    if len(counts) > MAX_SLICES:
        others = outcomes.take(~np.isin(codes, frequent))
        slices.append({"value": None, **others.report(job)})
    return slices
