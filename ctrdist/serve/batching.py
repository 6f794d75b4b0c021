"""Scores a request alone, or small ones together. Each gets what it would have got alone."""

import contextlib
import threading
from collections.abc import Hashable, Mapping
from typing import Any

from starlette.requests import ClientDisconnect

from ctrdist.score.predictor import Predictor, Scores
from ctrdist.score.reader import BundleReader
from ctrdist.score.recommender import as_predictor
from ctrdist.serve.protocols import Call, OutputScores

_MOST_ROWS = 16
"""A request with more gains little from the company of others."""
_PLAIN = frozenset({str, int, float, type(None)})
_EXACT_FLOATS = 2.0**53


def scores_alone(predictor: Predictor, call: Call, abandoned: threading.Event) -> OutputScores:
    blocks = []
    _stop_if_set(abandoned)
    for logits in predictor.block_logits(call.rows, call.shared):
        _stop_if_set(abandoned)
        blocks.append(logits)
    return _by_output(predictor, predictor.joined_scores(blocks))


def scores_together(reader: BundleReader, calls: Mapping[int, Call]) -> dict[int, OutputScores]:
    """For those of the calls that could be scored together. If one of them is wrong, none of its
    company gets scores here, so that each error is found alone."""
    if len(calls) < 2 or reader.job.model.head:  # a user's head may mix the rows of a batch
        return {}
    alike: dict[Hashable, dict[int, list[dict[str, Any]]]] = {}
    for number, call in calls.items():
        if not call.shared and 0 < call.size <= _MOST_ROWS:
            rows = _records(call)
            alike.setdefault(_form(rows) or number, {})[number] = rows
    scores: dict[int, OutputScores] = {}
    for company in alike.values():
        if len(company) > 1:
            with contextlib.suppress(Exception):
                scores |= _scores_of(as_predictor(reader), company)
    return scores


def _scores_of(
    predictor: Predictor, company: Mapping[int, list[dict[str, Any]]]
) -> dict[int, OutputScores]:
    all_rows = [row for rows in company.values() for row in rows]
    by_output = _by_output(predictor, predictor.predict(all_rows))
    scores = {}
    start = 0
    for number, rows in company.items():
        scores[number] = {name: x[start : start + len(rows)] for name, x in by_output.items()}
        start += len(rows)
    return scores


def _records(call: Call) -> list[dict[str, Any]]:
    if isinstance(call.rows, list):
        return call.rows
    return [dict(zip(call.rows, row, strict=True)) for row in zip(*call.rows.values(), strict=True)]


def _form(rows: list[dict[str, Any]]) -> Hashable | None:
    """Equal for rows whose cells, in one column, are read as they are alone: plain values, and
    lists of them in the same columns. None if other cells might change how they are read."""
    values = [cell for row in rows for cell in row.values()]
    types = set(map(type, values))
    list_columns = set()
    if list in types:
        list_columns = {name for row in rows for name, cell in row.items() if type(cell) is list}
        values = [value for cell in values for value in (cell if type(cell) is list else [cell])]
        types = set(map(type, values))
    if not types <= _PLAIN:
        return None
    # Among text, such a float would pass for an exact id.
    if float in types and any(abs(x) >= _EXACT_FLOATS for x in values if type(x) is float):
        return None
    return ("lists", *sorted(list_columns))


def _by_output(predictor: Predictor, scores: Scores) -> OutputScores:
    by_task = list(scores.values()) if predictor.job.tasks else [scores]
    return dict(zip(predictor.job.score_names, by_task, strict=True))


def _stop_if_set(abandoned: threading.Event) -> None:
    if abandoned.is_set():
        raise ClientDisconnect
