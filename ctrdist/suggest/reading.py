"""Reads the rows of files and frames, with what the job leaves unsaid decided for each file."""

from ctrdist.formats.files import check_columns, chunks, chunks_of, columns_of, pieces
from ctrdist.formats.frames import chunks_in, chunks_to_score

__all__ = [
    "check_columns",
    "chunks",
    "chunks_in",
    "chunks_of",
    "chunks_to_score",
    "columns_of",
    "pieces",
]
