"""Which table row each key has. An id keeps its row as others come and go.

In an encoder's fitted state, `vocabulary/TABLE` holds the sorted keys, and key i has the row i + 2.
Once an update has changed that, `rows/TABLE` has each key's row, and `size/TABLE` the table's size.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from ctrdist.features.hashing import vocabulary_places

MISSING, UNSEEN = 0, 1
"""Reserved ids. `UNSEEN` means out of vocabulary, so hashed and bucketed fields don't need it."""
VOCABULARY_PARTS = "vocabulary/", "rows/", "size/"
GENERATIONS = "generations/"
"""With a crossed table's name: for each row, how many ids have held it before its present one."""
FIRST_ROW = 2


@dataclass(frozen=True)
class Vocabulary:
    keys: np.ndarray
    rows: np.ndarray | None
    size: int
    """The table's number of rows, including reserved and free ones."""

    @classmethod
    def of(cls, fitted: Mapping[str, np.ndarray], table: str) -> Self:
        """Empty for a table that `fitted` doesn't have."""
        keys = fitted.get(f"vocabulary/{table}", np.zeros(0, np.int64))
        (size,) = fitted.get(f"size/{table}", [FIRST_ROW + len(keys)])
        return cls(keys, fitted.get(f"rows/{table}"), int(size))

    @classmethod
    def from_row_keys(cls, row_keys: np.ndarray) -> Self:
        """The inverse of `row_keys`."""
        rows = np.flatnonzero(row_keys)
        rows = rows[np.argsort(row_keys[rows])].astype(np.int32)
        return cls(row_keys[rows], rows, len(row_keys))

    def fitted(self, table: str) -> dict[str, np.ndarray]:
        state = {f"vocabulary/{table}": self.keys}
        if self.rows is None or np.array_equal(self.rows, np.arange(FIRST_ROW, self.size)):
            return state
        return state | {f"rows/{table}": self.rows, f"size/{table}": np.array([self.size])}

    def ids(self, keys: np.ndarray) -> np.ndarray:
        places = vocabulary_places(keys, self.keys)
        if self.rows is None or not len(self.rows):
            ids = (places + FIRST_ROW).astype(np.int32)  # which makes −1 UNSEEN
        else:
            ids = np.where(places < 0, np.int32(UNSEEN), self.rows[places])
        ids[keys == 0] = MISSING
        return ids

    @property
    def key_rows(self) -> slice | np.ndarray:
        """Indexes a table by the keys, in their order."""
        return slice(FIRST_ROW, None) if self.rows is None else self.rows

    def row_keys(self) -> np.ndarray:
        """[size]: the key of each row, or 0 for a reserved or free one."""
        keys = np.zeros(self.size, np.int64)
        keys[self.key_rows] = self.keys
        return keys

    def changed_to(self, keys: np.ndarray) -> "Vocabulary":
        """The vocabulary of these sorted keys. New ones take the free rows, and then new rows."""
        rows = self.ids(keys)
        new = np.flatnonzero(rows == UNSEEN)
        size = max(self.size, FIRST_ROW + len(keys))
        free = np.ones(size, bool)
        free[:FIRST_ROW] = free[rows] = False
        rows[new] = np.flatnonzero(free)[: len(new)]
        return Vocabulary(keys, rows, size)

    def rows_gained_since(self, earlier: "Vocabulary") -> np.ndarray:
        """The sorted rows of the keys that `earlier` lacks."""
        return np.sort(self.ids(self.keys[earlier.ids(self.keys) == UNSEEN]))


def tables_in(fitted: Mapping[str, np.ndarray]) -> list[str]:
    """The tables that have a vocabulary."""
    return [name.partition("/")[2] for name in fitted if name.startswith("vocabulary/")]
