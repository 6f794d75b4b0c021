"""What is settled about a row of a joined log before it leaves its file."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ctrdist.formats.files import Chunk
from ctrdist.formats.raw import Raw

TRAIN, VALID, TEST = range(3)


class RowNotes(NamedTuple):
    """[rows] each."""

    splits: np.ndarray
    """`TRAIN`, `VALID` or `TEST`, as `data.split` has it."""
    keys: np.ndarray
    """As `row_keys` gave them."""
    hashes: np.ndarray
    """As `row_hashes` gave them. So a row is recognised whatever it is joined with."""
    groups: np.ndarray
    """A number for each group, whose rows are consecutive. Without groups, one for each row."""


@dataclass(frozen=True, kw_only=True)
class JoinedChunk(Chunk):
    notes: RowNotes


def notes_of(raw: Raw) -> RowNotes | None:
    """None for rows that come straight from their file."""
    if not isinstance(raw.chunk, JoinedChunk):
        return None
    return RowNotes(*(column[raw.lines - raw.chunk.first] for column in raw.chunk.notes))
