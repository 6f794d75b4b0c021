"""Rows that are sorted by key and time, and cut into parts by their keys.

A side table gives an event its key's newest row from before it. A history gives it the newest
`max_length`. The columns are `key`, `time`, and `c0`, `c1`, … for those of the `SideSpec`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from ctrdist.features.bags import as_lists

ALWAYS = -np.inf
"""The time of the rows of a side table that has no time column."""


class SideSpec(BaseModel):
    key: str
    """The column of the log by which its rows are found."""
    columns: list[str]
    """Those that it gives. For a history, its first sequence's and then those beside it."""
    max_length: int | None
    """None for a side table."""
    latest: float | None
    """Its newest time, if it has any."""
    checksums: list[str]
    """The SHA-256 of each part's file. Their number is a power of two."""
    is_catalogue: bool = False
    """See `side.catalogue`."""

    def is_like(self, other: "SideSpec") -> bool:
        """Whether both stand for the same side table or history, in two runs of a chain."""
        if self.max_length and other.max_length:
            return self.columns[0] == other.columns[0]
        return (
            self.max_length == other.max_length
            and self.is_catalogue == other.is_catalogue
            and self.key == other.key
        )


def part_of(keys: np.ndarray, count: int) -> np.ndarray:
    """Keys are hashes, so `count` equal ranges hold about equally many. It is a power of two."""
    return ((keys >> 32) + 2**31) * count >> 32


def overlapping(part: int, count: int, other_count: int) -> range:
    """The parts of `other_count` that may have keys of this one of `count`."""
    first = part * other_count // count
    return range(first, first + max(other_count // count, 1))


def within(tables: Sequence[pa.Table], part: int, count: int) -> pa.Table:
    """The rows of the `overlapping` parts that have this one's keys."""
    rows = pa.concat_tables(tables)
    return rows.filter(part_of(rows["key"].to_numpy(), count) == part)


def windows(column: pa.Array, stops: np.ndarray, lengths: np.ndarray) -> pa.Array:
    """For each of `stops`, a list of so many cells before it."""
    places = np.arange(lengths.sum()) + (stops - lengths.cumsum()).repeat(lengths)
    return as_lists(column.take(places), lengths)


@dataclass(frozen=True)
class SideTable:
    spec: SideSpec
    parts: Sequence[pa.Table]

    def cells(
        self, columns: Sequence[str], keys: np.ndarray, times: np.ndarray | None = None
    ) -> dict[str, pa.Array]:
        """For each key, as of its time. Without times, the newest."""
        numbers = part_of(keys, len(self.parts))
        order = np.argsort(numbers, kind="stable")
        by_part = [
            self._cells_in(
                self.parts[numbers[rows[0]] if len(rows) else 0],
                columns,
                keys[rows],
                None if times is None else times[rows],
            )
            for rows in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)
        ]
        if len(by_part) == 1:
            return by_part[0]
        back = np.argsort(order)
        return {name: pa.concat_arrays([c[name] for c in by_part]).take(back) for name in columns}

    def has(self, keys: np.ndarray, times: np.ndarray | None = None) -> np.ndarray:
        """Whether each key has a row, as of its time."""
        numbers = part_of(keys, len(self.parts))
        has_row = np.zeros(len(keys), bool)
        for number in np.unique(numbers):
            rows = numbers == number
            starts, stops = _spans(
                self.parts[number], keys[rows], None if times is None else times[rows]
            )
            has_row[rows] = stops > starts
        return has_row

    def _cells_in(
        self, part: pa.Table, columns: Sequence[str], keys: np.ndarray, times: np.ndarray | None
    ) -> dict[str, pa.Array]:
        starts, stops = _spans(part, keys, times)
        stored = {name: part[f"c{self.spec.columns.index(name)}"].chunk(0) for name in columns}
        if self.spec.max_length:
            lengths = np.minimum(stops - starts, self.spec.max_length)
            return {name: windows(column, stops, lengths) for name, column in stored.items()}
        newest = pa.array(stops - 1, mask=stops == starts)
        return {name: column.take(newest) for name, column in stored.items()}


def _spans(
    part: pa.Table, keys: np.ndarray, times: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Where each key's rows from before its time start and stop."""
    stored_keys = part["key"].chunk(0).to_numpy()
    starts, stops = stored_keys.searchsorted(keys), stored_keys.searchsorted(keys, "right")
    if times is not None:
        stops = _bisected(part["time"].chunk(0).to_numpy(), starts, stops, times)
    return starts, stops


def _bisected(
    stored: np.ndarray, starts: np.ndarray, stops: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """Where the stored times that are earlier than `times` end, within each rising range."""
    low, high = starts.copy(), stops.copy()
    undecided = np.flatnonzero(low < high)
    while len(undecided):
        middles = (low[undecided] + high[undecided]) // 2
        is_earlier = stored[middles] < times[undecided]
        low[undecided[is_earlier]] = middles[is_earlier] + 1
        high[undecided[~is_earlier]] = middles[~is_earlier]
        undecided = undecided[low[undecided] < high[undecided]]
    return low
