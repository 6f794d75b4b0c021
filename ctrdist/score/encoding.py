"""Encodes rows together with the values that they share, which are encoded only once."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ctrdist.config.features import Field
from ctrdist.errors import JobError
from ctrdist.features.encoder import Encoder
from ctrdist.features.layout import side_by_side
from ctrdist.formats.files import Chunk
from ctrdist.formats.frames import IN_MEMORY
from ctrdist.formats.parse import parse
from ctrdist.score.drift import Drift
from ctrdist.suggest.reading import chunks_to_score

_COPIES_PER_BYTE = 16
_FREE_COPIES = 2**24
"""How many bytes of shared cells may be copied to the rows: for each of their own, and besides."""


class EncodedRows(NamedTuple):
    size: int
    columns: dict[str, pa.Array]
    """Named as in `Layout`. A column of one row holds for all the rows."""


class SplitEncoder:
    """Splits some fields into those that read only `shared` columns, and those of the rows."""

    def __init__(
        self, encoder: Encoder, fields: Sequence[Field], shared: Mapping[str, Any]
    ) -> None:
        """`shared` is by the model's own spelling of each column."""
        self._encoder = encoder
        self._shared = shared
        self._crosses = [field for field in fields if field.crosses]
        read = [field for field in fields if not field.crosses]
        once = {field.name for field in read if shared.keys() >= set(field.raw_columns)}
        for history in side_by_side(read):  # its sequences are aligned with each other
            names = {field.name for field in history}
            if not names <= once:
                once -= names
        self._once = encoder.only([field for field in read if field.name in once])
        self._each = encoder.only([field for field in read if field.name not in once])
        self.row_columns = [column for column in self._each.columns if column not in shared]
        """The columns that the rows must give."""

    def encode(self, chunks: Iterator[Chunk], drift: Drift) -> Iterator[EncodedRows]:
        """`chunks` have the `row_columns`."""
        shared_drift = Drift({})
        shared_columns, shared_ids = self._encode_shared(shared_drift)
        for chunk in chunks:
            size = len(chunk.content)
            columns, ids = self._encode(self._each, self._with_copies(chunk), drift)
            drift.add(shared_drift, times=size)
            yield EncodedRows(size, shared_columns | columns | self._cross(shared_ids | ids, size))

    def encode_shared(self, size: int, drift: Drift) -> EncodedRows:
        """For `size` rows, if there are no `row_columns`."""
        shared_drift = Drift({})
        columns, _ = self._encode_shared(shared_drift)
        drift.add(shared_drift, times=size)
        return EncodedRows(size, columns)

    def _encode_shared(self, drift: Drift) -> tuple[dict[str, pa.Array], dict[str, np.ndarray]]:
        if not self._once.fields:
            return {}, {}
        return self._encode(self._once, self._shared_row(self._once.columns), drift)

    def _shared_row(self, columns: Sequence[str]) -> Chunk:
        (chunk,) = chunks_to_score([self._shared], self._encoder.job.data, columns)
        return dataclasses.replace(chunk, uri="`shared`")

    def _with_copies(self, chunk: Chunk) -> Chunk:
        """A shared column that is read item by item beside one of the rows is copied to each."""
        names = [column for column in self._each.columns if column in self._shared]
        if not names:
            return chunk
        table = chunk.content
        row = self._shared_row(names).content
        assert isinstance(table, pa.Table) and isinstance(row, pa.Table)
        if row.nbytes * len(table) > _FREE_COPIES + _COPIES_PER_BYTE * table.nbytes:
            raise JobError(
                f"the column {names[0]!r} in `shared` is read beside a column of {IN_MEMORY}, but "
                "is far longer; give each row one item for each of its items, or share both"
            )
        for name in names:
            table = table.append_column(name, row[name].take(np.zeros(len(table), np.int32)))
        return dataclasses.replace(chunk, content=table)

    def _encode(
        self, part: Encoder, chunk: Chunk, drift: Drift
    ) -> tuple[dict[str, pa.Array], dict[str, np.ndarray]]:
        """The encoded columns of a part's fields, and each field's ids."""
        raw = parse(chunk, part.columns, "")
        values = part.read(raw)
        raw.refuse_bad_rows()
        ids = part.ids(values)
        drift.count(part, raw, values, ids)
        table = part.table(values, ids, len(raw.lines))
        return {name: table[name].chunk(0) for name in table.column_names}, ids

    def _cross(self, ids: Mapping[str, np.ndarray], size: int) -> dict[str, pa.Array]:
        columns = {}
        for cross in self._crosses:
            parts = {field.name: np.resize(ids[field.name], size) for field in cross.crosses}
            (lookup,) = self._encoder.layout.field_columns[cross.name].lookups
            columns[lookup.ids] = pa.array(self._encoder.crossed_ids(cross, parts))
        return columns
