"""Named Arrow columns that remember the line of each row, and which rows are bad."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from ctrdist.errors import JobError
from ctrdist.formats.arrays import plain
from ctrdist.formats.files import Chunk

SHOWN_CHARACTERS = 200
"""How much of a cell or a line a message shows."""


@dataclass(frozen=True, order=True)
class BadRow:
    line: int
    file: str
    column: str | None
    value: str
    problem: str
    unit: str = "line"

    def __str__(self) -> str:
        column = "" if self.column is None else f", column {self.column!r}"
        return f"{self.file}, {self.unit} {self.line}{column}: {self.value!r} {self.problem}"


@dataclass
class Raw:
    """Rows as the file has them. Code that finds an invalid cell calls `reject` on its row."""

    chunk: Chunk
    columns: dict[str, pa.Array]
    lines: np.ndarray
    bad: list[BadRow] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.good = np.ones(len(self.lines), bool)

    def reject(self, rows: np.ndarray, column: str, problem: str) -> None:
        """Marks rows as bad. `rows` is a boolean mask, or row indices."""
        rows = np.flatnonzero(rows) if rows.dtype == bool else np.unique(rows)
        for row in rows[self.good[rows]]:
            line = int(self.lines[row])
            value = self.shown(column, row)
            self.bad.append(BadRow(line, self.chunk.uri, column, value, problem, self._unit))
        self.good[rows] = False

    def refuse_bad_rows(self, advice: str = "") -> None:
        if self.bad:
            raise JobError(f"{min(self.bad, key=lambda row: row.line)}{advice}")

    def shown(self, column: str, row: int) -> str:
        """A cell as a message shows it."""
        cell = plain(self.columns[column].slice(row, 1))
        if pa.types.is_temporal(cell.type) or cell.type == pa.string():
            cell = cell.cast(pa.string()).view(pa.binary())
        value = cell[0].as_py()
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        return "" if value is None else str(value)[:SHOWN_CHARACTERS]

    def place(self, row: int) -> str:
        return f"{self.chunk.uri}, {self._unit} {self.lines[row]}"

    def slices(self, count: int) -> Iterator[tuple[slice, "Raw"]]:
        """Cuts the rows into `count` runs. Each gets the bad rows that lie before the next."""
        count = max(1, min(count, len(self.lines)))
        edges = [len(self.lines) * part // count for part in range(count + 1)]
        parts = np.searchsorted(self.lines[edges[1:-1]], [row.line for row in self.bad], "right")
        for part, rows in enumerate(itertools.starmap(slice, itertools.pairwise(edges))):
            columns = {name: column[rows] for name, column in self.columns.items()}
            bad = list(itertools.compress(self.bad, parts == part))
            raw = Raw(self.chunk, columns, self.lines[rows], bad)
            raw.good &= self.good[rows]
            yield rows, raw

    @property
    def _unit(self) -> str:
        return "line" if isinstance(self.chunk.content, bytes) else "row"


@dataclass(frozen=True)
class TextRows:
    """The rows of a chunk of text that are whole and valid UTF-8, before they are parsed."""

    chunk: Chunk
    texts: pa.Array
    """Each row with its line end. They lie one after another in `content`."""
    lines: np.ndarray

    @property
    def content(self) -> pa.Buffer:
        return self.texts.buffers()[2]

    def bad_row(self, row: int, problem: str) -> BadRow:
        shown = self.texts[row].as_py().rstrip("\r\n")[:SHOWN_CHARACTERS]
        return BadRow(int(self.lines[row]), self.chunk.uri, None, shown, problem)
