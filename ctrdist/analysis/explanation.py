"""`ctrdist explain`: the rows that score highest, and each field's part in that."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ctrdist.errors import JobError
from ctrdist.formats.frames import Rows
from ctrdist.formats.parse import parse
from ctrdist.metrics.reports import Report
from ctrdist.score.explaining import BASELINE
from ctrdist.score.predictor import Predictor
from ctrdist.suggest.reading import chunks_to_score

MOST_ROWS = 100


def explain_best(predictor: Predictor, rows: Rows, top: int, keep: Sequence[str]) -> Report:
    """By the first task's score. Each row is named by its number from 1, and its `keep` columns."""
    if not 1 <= top <= MOST_ROWS:
        raise JobError(f"--top must be from 1 to {MOST_ROWS}, but is {top}")
    wanted = list(dict.fromkeys([*predictor.columns.wanted, *keep]))
    optional = predictor.columns.optional.difference(set(keep) - predictor.filler.columns)
    tables: list[pa.Table] = []
    names: list[Report] = []
    rows_before = 0
    for chunk in chunks_to_score(rows, predictor.job.data, wanted, optional):
        raw = parse(chunk, wanted, predictor.job.data.label)
        encoded = predictor.encode_raw(raw, predictor.drift)
        best = _best(predictor, encoded, top)
        tables.append(encoded.take(best))
        for row in best.tolist():
            names.append(
                {"row": rows_before + row + 1, "kept": {c: raw.shown(c, row) for c in keep}}
            )
        rows_before += len(encoded)
    if not names:
        raise JobError("there are no rows to explain")

    candidates = pa.concat_tables(tables)
    best = _best(predictor, candidates, top)
    encoded = candidates.take(best)
    scores, parts = predictor.scores(encoded), predictor.explain_encoded(encoded)
    if predictor.job.tasks:
        first = predictor.job.all_tasks[0].name
        scores, parts = scores[first], parts[first]
    baseline = parts.pop(BASELINE)
    explained = []
    for place, candidate in enumerate(best):
        of_row = {field: float(values[place]) for field, values in parts.items()}
        explained.append(names[candidate] | {"score": float(scores[place]), "parts": of_row})
    return {"baseline": float(baseline[0]), "rows": explained}


def _best(predictor: Predictor, encoded: pa.Table, top: int) -> np.ndarray:
    return np.argsort(-predictor.logits(encoded).numpy(), kind="stable")[:top]


def row_name(row: Report) -> str:
    return ", ".join(row["kept"].values()) or f"row {row['row']}"


def fields_by_size(explanation: Report) -> list[str]:
    """The fields with the largest parts come first."""
    rows = explanation["rows"]
    return sorted(
        rows[0]["parts"], key=lambda field: -sum(abs(row["parts"][field]) for row in rows)
    )
