"""`kind: vector`: a list of floats of one length in each cell, such as a pretrained embedding."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pydantic

from ctrdist.config.features import MAX_IDS, DimKey, Feature, Field, SeparatorKey
from ctrdist.errors import JobError
from ctrdist.features import cells
from ctrdist.features.bags import as_lists
from ctrdist.features.cells import Cells
from ctrdist.features.field_encoder import FieldEncoder, Fitted
from ctrdist.features.parsed import Vectors
from ctrdist.features.vectors import split_floats
from ctrdist.formats.arrays import flattened, is_list


class Vector(Feature):
    holds_lists = True

    separator: SeparatorKey = "|"
    length: int | None = pydantic.Field(default=None, ge=1, le=MAX_IDS)
    """A vector's number of floats. By default the usual one in the training rows."""
    dim: DimKey = None

    def fields(self, name: str) -> list[Field]:
        return [
            Field(field_name, column, self, is_vector=True)
            for field_name, column in self.field_columns(name)
        ]

    def encoder_class(self) -> type["VectorEncoder"]:
        return VectorEncoder


class VectorEncoder(FieldEncoder[Vector, Vectors]):
    def read_cells(self, column: Cells) -> Vectors:
        lists = column.array
        if not is_list(lists.type):
            lists = split_floats(cells.texts(column), self.feature.separator)
        lengths, items = flattened(lists)
        if not cells.is_single(items.type):
            raise column.refusal("a vector is one list of numbers")
        rows = np.repeat(np.arange(len(lengths)), lengths)
        floats = cells.numbers(Cells(column.raw, column.column, items, rows)).astype(np.float32)
        gaps = np.bincount(rows[np.isnan(floats)], minlength=len(lengths))
        column.reject((gaps > 0) & (gaps < lengths), "has a gap among its numbers")
        if gaps.any():  # a vector of nothing but NaN is missing
            floats = floats[gaps[rows] == 0]
            lengths = np.where(gaps, 0, lengths)
        column.reject(lengths > MAX_IDS, f"has more than the limit of {MAX_IDS:,} numbers")
        if self._length:
            for wrong in np.setdiff1d(lengths, [0, self._length]):
                numbers = "1 number" if wrong == 1 else f"{wrong:,} numbers"
                problem = f"has {numbers}, but the vector has {self._length:,}"
                column.reject(lengths == wrong, problem)
        return Vectors(lengths, floats)

    def uniform(self, column: Cells) -> pa.Array:
        vectors = self.read_cells(column)
        return as_lists(vectors.floats, vectors.lengths, is_null=vectors.lengths == 0)

    def fitter(self) -> "_UsualLength | None":
        return None if self._length else _UsualLength(self._length_name, self.field.column)

    @property
    def sizing_key(self) -> str | None:
        return None if self.feature.length else "length"

    @property
    def vector_length(self) -> int:
        return self._length or 1

    def dense(self, parsed: Vectors) -> pa.FixedSizeListArray:
        """Zeros stand for a missing vector, and for that of a bad row."""
        length = self.vector_length
        fitting = parsed.lengths == length
        matrix = np.zeros((len(fitting), length), np.float32)
        matrix[fitting] = parsed.floats[np.repeat(fitting, parsed.lengths)].reshape(-1, length)
        return pa.FixedSizeListArray.from_arrays(matrix.ravel(), length)

    def recipe(self) -> dict[str, Any]:
        return {"length": self.vector_length, "separator": self.feature.separator}

    @property
    def _length(self) -> int | None:
        """None while it is still being found."""
        fitted = self.state.fitted.get(self._length_name)
        return self.feature.length if fitted is None else int(fitted[0])

    @property
    def _length_name(self) -> str:
        return f"length/{self.field.name}"


@dataclass(frozen=True)
class _UsualLength:
    name: str
    column: str

    def observed(self, parsed: Vectors, training: np.ndarray) -> np.ndarray:
        return parsed.lengths[training & (parsed.lengths > 0)]

    def summary(self, observed: np.ndarray, stride: int) -> list[tuple[int, int]]:
        """Each length, with its number of rows."""
        return list(Counter(observed.tolist()).items())

    def fitted(self, summaries: list[tuple[int, int]]) -> Fitted:
        rows = Counter[int]()
        for length, count in summaries:
            rows[length] += count
        if not rows:
            raise JobError(f"no training row has a vector in the column {self.column!r}")
        return {self.name: np.array([max(rows, key=lambda length: (rows[length], length))])}
