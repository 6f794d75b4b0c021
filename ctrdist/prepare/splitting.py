"""The split that each labelled row falls in."""

from datetime import UTC, datetime

import numpy as np

from ctrdist.config.job import Job
from ctrdist.errors import JobError
from ctrdist.features import cells
from ctrdist.features.cells import Cells
from ctrdist.features.moments import NO_TIME, moments, unit_of
from ctrdist.features.sources import CARRIED, TRAINING_SOURCES
from ctrdist.prepare.draws import Draws
from ctrdist.prepare.examples import Examples
from ctrdist.prepare.row_notes import TEST, VALID, notes_of


def chance_to_stay(labels: np.ndarray, keep_negatives: float) -> np.ndarray:
    """A row with the rate y is y of a positive, which stays, and 1 − y of a negative. Divided by
    this chance, its label is the rate among what stays."""
    rates = labels.astype(float)
    return rates + keep_negatives * (1 - rates)


def split_rows(examples: Examples, job: Job, source: str, draws: Draws) -> dict[str, np.ndarray]:
    """A mask of the good rows of each split, for rows from the files of `source`."""
    raw = examples.raw
    split = job.data.split
    if source not in TRAINING_SOURCES:
        return {source: raw.good}
    kept = raw.good
    if job.data.keep_negatives < 1:
        kept = draws.sampling < chance_to_stay(examples.labels[0], job.data.keep_negatives)
    if source == CARRIED:
        return {"train": kept & raw.good}
    notes = notes_of(raw)
    if notes:
        held_out, test = notes.splits == VALID, notes.splits == TEST
    elif split.last_of:  # it is decided once a user's rows are together
        held_out = test = np.zeros_like(raw.good)
    elif split.column:
        column = cells.cells(raw, split.column)
        times = moments(column)
        column.reject(~np.isfinite(times), NO_TIME)
        held_out = _from_on(times, "valid_from", split.valid_from, column)
        test = _from_on(times, "test_from", split.test_from, column)
    else:
        held_out = draws.split < split.valid + split.test
        test = draws.split < split.test
    masks = {"train": ~held_out & ~test & kept, "valid": held_out & ~test, "test": test}
    return {
        name: mask & raw.good
        for name, mask in masks.items()
        if name == "train" or split.makes(name)
    }


def _from_on(times: np.ndarray, key: str, start: float | None, column: Cells) -> np.ndarray:
    """Which times lie at or after `start`, the value of the split's `key`."""
    if start is None:
        return np.zeros(len(times), bool)
    _check_same_unit(times, key, start, column)
    return times >= start


def _check_same_unit(times: np.ndarray, key: str, start: float, column: Cells) -> None:
    """In another unit than the column, `start` would put every row on one side of the split."""
    start_unit = unit_of(start, start)
    if start_unit is None or np.isnan(times).all():
        return
    column_unit = unit_of(np.nanmin(times), np.nanmax(times))
    if column_unit is None or column_unit is start_unit:
        return
    example = column.raw.shown(column.column, int(np.nanargmin(times)))
    message = (
        f"{column.raw.chunk.uri}: the column {column.column!r} holds {column_unit.name}, such as "
        f"{example}, but data.split.{key} is in {start_unit.name}; "
    )
    if not start_unit.per_second:
        raise JobError(f"{message}write it in the column's unit, or a date as 2024-03-31")
    moment = datetime.fromtimestamp(start / start_unit.per_second, UTC)
    if column_unit.per_second:
        converted = round(moment.timestamp() * 1000) * column_unit.per_second // 1000
    else:
        converted = int(f"{moment:%Y%m%d}")
    raise JobError(f"{message}for {moment:%Y-%m-%d %H:%M} UTC, set it to {converted}")
