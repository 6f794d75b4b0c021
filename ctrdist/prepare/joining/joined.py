"""The joined rows, back in the order of the log, as the pieces that `prepare` encodes."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrdist.base.threads import REQUESTS, ahead
from ctrdist.formats.files import Piece
from ctrdist.prepare.joining import parts
from ctrdist.prepare.joining.parts import Partitioned, PartOf, RowFile, Workspace
from ctrdist.prepare.joining.plan import SOURCES
from ctrdist.prepare.joining.staging import SOURCE_SHIFT
from ctrdist.prepare.row_notes import JoinedChunk, RowNotes

PIECE_ROWS = 2**16
"""A shard of groups is read whole, so this bounds how many rows the shuffle must take together."""


class LogRanges(NamedTuple):
    """Parts that are ranges of the log, each within one source."""

    starts: np.ndarray

    @property
    def part_of(self) -> PartOf:
        return functools.partial(_range_of, self.starts)

    def source(self, part: int) -> str:
        return SOURCES[self.starts[part] >> SOURCE_SHIFT]


def log_ranges(rows: Partitioned) -> LogRanges:
    """They follow from the rows alone, so that the shards are the same on any engine."""
    row_bytes = 1 << (rows.size // sum(file.rows for file in rows.files)).bit_length()
    stride = max(parts.PART_BYTES // (row_bytes * parts.ROWS_PER_MARK), 1)
    marks = np.sort(np.array([mark for file in rows.files for mark in file.marks], np.int64))
    return LogRanges(np.union1d(marks[stride::stride], np.arange(len(SOURCES)) << SOURCE_SHIFT))


def _range_of(starts: np.ndarray, rows: pa.Table) -> np.ndarray:
    return starts.searchsorted(rows["first"].to_numpy(), "right") - 1


class JoinedRange(NamedTuple):
    """A `PieceGroup`. No group of rows lies in two pieces."""

    source: str
    number: int
    space: Workspace
    files: list[RowFile]
    columns: dict[str, str]
    """As `JoinPlan.columns`."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def pieces(self, name: str) -> Iterator[Piece]:
        rows = pa.concat_tables(ahead(self.space.read, self.files, REQUESTS))
        order = np.lexsort([rows["row"].to_numpy(), rows["first"].to_numpy()])
        groups = rows["first"].to_numpy()[order]
        edges = [*np.unique(groups.searchsorted(groups[::PIECE_ROWS])), len(rows)]
        for number, (start, stop) in enumerate(itertools.pairwise(edges)):
            chunk = self._chunk(rows.take(order[start:stop]))
            size = int(self.size * (stop - start) // len(rows))
            yield Piece(f"{name}-{number:06}", (chunk,), size, last=bool(stop == len(rows)))

    def _chunk(self, rows: pa.Table) -> JoinedChunk:
        notes = RowNotes(*(rows[name].to_numpy() for name in ("split", "draw", "hash", "first")))
        columns = pa.table({name: rows[staged] for name, staged in self.columns.items()})
        return JoinedChunk(f"the joined rows of data.{self.source}", columns, notes=notes)
