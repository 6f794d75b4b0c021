"""The times that order events, and that split them."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrdist.config.data import seconds
from ctrdist.errors import JobError
from ctrdist.features.cells import Cells, distinct_texts, numbers_among

NO_TIME = "is not a time; use numbers or ISO 8601, as 2024-03-31"


class TimeUnit(NamedTuple):
    name: str
    low: float
    high: float
    per_second: int | None


_UNITS = (
    TimeUnit("days written as numbers", 1990_01_01, 2100_01_01, None),
    TimeUnit("dates or Unix seconds", 6.3e8, 4.1e9, 1),
    TimeUnit("milliseconds", 6.3e11, 4.1e12, 10**3),
    TimeUnit("microseconds", 6.3e14, 4.1e15, 10**6),
    TimeUnit("nanoseconds", 6.3e17, 4.1e18, 10**9),
)


def moments(column: Cells) -> np.ndarray:
    """Numbers as they are, and dates as Unix seconds, in float64. Anything else is NaN."""
    if pa.types.is_timestamp(column.array.type):
        microseconds = column.array.cast(pa.timestamp("us", column.array.type.tz), safe=False)
        return microseconds.view(pa.int64()).to_numpy(False) / 10**6
    numbers = numbers_among(column)
    if not np.isnan(numbers).any() or pa.types.is_floating(column.array.type):
        return numbers
    distinct, codes = distinct_texts(column)
    return np.array([_meaning(text) for text in distinct.to_pylist()], float)[codes]


def _meaning(text: str) -> float:
    try:
        return float(seconds(text.strip()))
    except ValueError:
        return np.nan


def unit_of(earliest: float, latest: float) -> TimeUnit | None:
    """The unit in which both are times of the years 1990 to 2100. None for other numbers."""
    return next((unit for unit in _UNITS if unit.low <= earliest <= latest <= unit.high), None)


def check_one_unit(latest: dict[str, float | None]) -> None:
    """Takes the latest time of each of some places. In two units, all of one place's times would
    come before the other's."""
    units = {unit_of(time, time): place for place, time in latest.items() if time is not None}
    known = [f"{place} has {unit.name}" for unit, place in units.items() if unit]
    if len(known) > 1:
        raise JobError(f"data.time: {known[0]}, but {known[1]}; write both in one unit")
