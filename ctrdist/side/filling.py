"""Fills in what rows to score leave out, from a bundle's side tables and histories."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrdist.features import cells
from ctrdist.features.bags import as_lists
from ctrdist.features.encoder import Encoder
from ctrdist.features.moments import NO_TIME, check_one_unit, moments
from ctrdist.formats.arrays import flattened, with_texts_as_bytes
from ctrdist.formats.raw import Raw
from ctrdist.side.columns import NO_KEY, ColumnReader, raw_of
from ctrdist.side.table import SideSpec, SideTable


class ScoringColumns(NamedTuple):
    wanted: list[str]
    """All that is read of rows to score."""
    optional: frozenset[str]
    """Those of them that the rows may lack."""


def scoring_columns(encoder: Encoder, specs: Iterable[SideSpec]) -> ScoringColumns:
    """A client of the earlier model lacks the columns that only added features need."""
    earlier = [field for field in encoder.served_fields if not field.feature.added]
    required = {column for field in earlier for column in field.raw_columns}
    wanted = list(encoder.columns)
    time = encoder.job.data.time
    for spec in specs:
        if not set(spec.columns).isdisjoint(encoder.columns):
            wanted += [spec.key, *([time] if time and spec.latest is not None else [])]
        if not required.isdisjoint(spec.columns):
            required = required.difference(spec.columns) | {spec.key}
    required -= {field.column for field in encoder.fields if field.built}
    return ScoringColumns(list(dict.fromkeys(wanted)), frozenset(wanted) - required)


class Filler:
    """A cell that has a value keeps it. A row with a time gets only what came before that."""

    def __init__(self, encoder: Encoder, tables: Sequence[SideTable]) -> None:
        self.tables = [t for t in tables if not set(t.spec.columns).isdisjoint(encoder.columns)]
        self.columns = {c for table in tables for c in table.spec.columns} & set(encoder.columns)
        """Those that it can fill."""
        self._all_tables = tables
        self._reader = ColumnReader(encoder)
        self._time = encoder.job.data.time
        self._sequences = {field.column: field for field in encoder.fields if field.built}

    def fill(self, raw: Raw, shared: Raw | None = None) -> None:
        """Changes the columns that `raw` has. A key or a time may be in the one row `shared`."""
        for table in self.tables:
            columns = [c for c in table.spec.columns if c in raw.columns and c in self.columns]
            given = {name: self._given(raw, name) for name in columns}
            with_gaps = [name for name, column in given.items() if _has_gaps(column)]
            if not with_gaps:
                continue
            stored = table.cells(with_gaps, *self.keys_and_times(table.spec, raw, shared))
            own_history = given.get(table.spec.columns[0]) if table.spec.max_length else None
            for name, found in stored.items():
                if own_history is not None and name != table.spec.columns[0]:
                    beside = self._beside(name, table.spec.columns[0], own_history)
                    found = pc.if_else(own_history.is_valid(), beside, found)
                column = given[name]
                raw.columns[name] = found if column is None else pc.coalesce(column, found)

    def shared_values(self, shared: Raw, in_rows: Collection[str]) -> dict[str, Any]:
        """The Python values of the columns that follow from the one row `shared` alone, for rows
        that have the columns `in_rows`."""
        columns = [c for t in self.tables for c in self._shared_columns(t.spec, shared, in_rows)]
        before = dict.fromkeys(columns, pa.nulls(1)) | shared.columns
        filled = Raw(shared.chunk, dict(before), shared.lines)
        self.fill(filled)
        filled.refuse_bad_rows()
        return {
            name: with_texts_as_bytes(filled.columns[name])[0].as_py()
            for name in columns
            if filled.columns[name] is not before[name]
        }

    def _shared_columns(self, spec: SideSpec, shared: Raw, in_rows: Collection[str]) -> list[str]:
        has_own_time = spec.latest is not None and self._time in in_rows
        is_found_once = spec.key in shared.columns and not has_own_time
        if spec.max_length:  # the sequences beside a history go with it
            first = spec.columns[0]
            is_found_once = first in shared.columns or (is_found_once and first not in in_rows)
        columns = self.columns.intersection(spec.columns).difference(in_rows)
        return sorted(columns) if is_found_once else []

    def _given(self, raw: Raw, name: str) -> pa.Array | None:
        """None if no cell has a value."""
        column = raw.columns[name]
        return None if column.null_count == len(column) else self._reader.uniform(raw, name)

    def keys_and_times(
        self, spec: SideSpec, raw: Raw, shared: Raw | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        def holder_of(column: str | None) -> Raw | None:
            return next((rows for rows in (raw, shared) if rows and column in rows.columns), None)

        with_key, with_time = holder_of(spec.key), holder_of(self._time)
        keys = self._reader.keys(with_key, spec.key) if with_key else np.array([NO_KEY])
        times = self._times(with_time, spec) if with_time and spec.latest is not None else None
        if times is not None:
            times = np.broadcast_to(times, raw.lines.shape)
        return np.broadcast_to(keys, raw.lines.shape), times

    def _times(self, raw: Raw, spec: SideSpec) -> np.ndarray | None:
        """A row without a time comes after all that is stored."""
        column = cells.cells(raw, str(self._time))
        if column.array.null_count == len(column.array):
            return None
        times = moments(column)
        is_blank = cells.blanks_as_nulls(cells.any_texts(column)).is_null().to_numpy(False)
        column.reject(np.isnan(times) & ~is_blank, NO_TIME)
        for time in (np.fmin.reduce(times), np.fmax.reduce(times)):
            check_one_unit({raw.chunk.uri: time, "the model's log": spec.latest})
        return np.nan_to_num(times, nan=np.inf)

    def _beside(self, column: str, first_column: str, history: pa.Array) -> pa.Array:
        """The ids beside a history that a row brings: those of its items in their side table."""
        sequence, items = self._sequences[column], self._sequences[first_column].target
        assert sequence.target
        assert items
        lengths, ids = flattened(history)
        wanted = sequence.target.column
        found: dict[str, pa.Array] = {}
        for table in self._all_tables:
            is_of_items = not table.spec.max_length and table.spec.key == items.column
            if is_of_items and wanted in table.spec.columns:
                keys = self._reader.keys(raw_of({items.column: ids}), items.column)
                found = table.cells([wanted], keys)
        return as_lists(self._reader.event_ids(sequence, found, len(ids)), lengths)


def _has_gaps(column: pa.Array | None) -> bool:
    return column is None or column.null_count > 0
