"""Reads a log's or a side table's columns for joining. Training and serving both do it here."""

import functools
from collections.abc import Mapping
from typing import cast

import numpy as np
import pyarrow as pa

from ctrdist.config.features import Field
from ctrdist.features import cells
from ctrdist.features.encoder import Encoder
from ctrdist.features.field_encoder import FieldEncoder
from ctrdist.features.keyed import KeyEncoder
from ctrdist.formats.files import Chunk
from ctrdist.formats.frames import IN_MEMORY
from ctrdist.formats.raw import Raw

NO_KEY = 0


class ColumnReader:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder

    def keys(self, raw: Raw, column: str) -> np.ndarray:
        """An id has one key, whether it is a number or text. A missing one has `NO_KEY`."""
        readers = self._readers.get(column)
        markers = readers[0].markers if readers else self.encoder.job.data.missing
        return cells.keys(cells.cells(raw, column), markers, respelled=True).keys

    def uniform(self, raw: Raw, column: str) -> pa.Array:
        """See `FieldEncoder.uniform`. It is text unless its fields agree on another type."""
        given = cells.cells(raw, column)
        reader = self._deciding_readers.get(column)
        return reader.uniform(given) if reader else cells.blanks_as_nulls(cells.any_texts(given))

    def event_ids(self, sequence: Field, columns: Mapping[str, pa.Array], rows: int) -> pa.Array:
        """What each row adds to a built sequence: its id in the column of the sequence's target."""
        assert sequence.target
        column = sequence.target.column
        if column not in columns:
            return pa.nulls(rows, pa.string())
        target = cast(KeyEncoder, self.encoder.by_field[sequence.target.name])
        return target.first_ids(cells.cells(raw_of({column: columns[column]}), column))

    @functools.cached_property
    def _readers(self) -> dict[str, list[FieldEncoder]]:
        readers: dict[str, list[FieldEncoder]] = {}
        for field in self.encoder.fields:
            for column in field.raw_columns:
                readers.setdefault(column, []).append(self.encoder.by_field[field.name])
        return readers

    @functools.cached_property
    def _deciding_readers(self) -> dict[str, FieldEncoder]:
        def form(reader: FieldEncoder) -> tuple[object, ...]:
            no_cells = cells.cells(raw_of({"": pa.nulls(0)}), "")
            return reader.uniform(no_cells).type, reader.markers, reader.feature.separator

        return {
            column: readers[0]
            for column, readers in self._readers.items()
            if len(readers) == 1 or len(set(map(form, readers))) == 1
        }


def raw_of(columns: Mapping[str, pa.Array]) -> Raw:
    """For cells that have been checked before."""
    table = pa.table(dict(columns))
    return Raw(Chunk(IN_MEMORY, table), dict(columns), 1 + np.arange(len(table)))
