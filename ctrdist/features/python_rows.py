"""Rows of Python values, made safe to put into Arrow columns. See `FieldEncoder.cell_writer`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ctrdist.features.encoder import Encoder
from ctrdist.features.field_encoder import CellWriter
from ctrdist.formats.columns import fold
from ctrdist.formats.frames import Rows


class PythonRows:
    def __init__(self, encoder: Encoder) -> None:
        """A column is left alone if some field reads it that needs no writer."""
        writers: dict[str, list[CellWriter | None]] = {}
        for field in encoder.served_fields:
            writer = encoder.by_field[field.name].cell_writer()
            writers.setdefault(fold(field.column), []).append(writer)
        self._writers = {
            name: first for name, (first, *rest) in writers.items() if first and all(rest)
        }

    def written(self, rows: Rows) -> Rows:
        """The same rows in the same form. Only those that hold Python objects may change."""
        if not self._writers:
            return rows
        if isinstance(rows, list | tuple):
            written = [self.written(row) if isinstance(row, Mapping) else row for row in rows]
            return written if isinstance(rows, list) else tuple(written)
        if isinstance(rows, Mapping):
            return {name: self._written_cells(name, cells) for name, cells in rows.items()}
        if hasattr(rows, "select_dtypes"):  # a pandas frame
            frame = rows.copy(deep=False)
            for name, dtype in rows.dtypes.items():
                writer = self._writers.get(fold(str(name)))
                if writer and str(dtype) == "object":
                    frame[name] = np.array(list(map(writer, rows[name])), object)
            return frame
        return rows

    def _written_cells(self, column: Any, cells: Any) -> Any:
        """`cells` is one cell, or a column of them."""
        writer = self._writers.get(fold(str(column)))
        if not writer:
            return cells
        return list(map(writer, cells)) if isinstance(cells, list | tuple) else writer(cells)
