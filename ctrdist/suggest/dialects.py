"""Decides the dialect of one text file, for a job that wants certain columns of it.

The job's answers hold for every file in which they find its columns. Any other file is decided as
if the job gave none, so that a model can score, or be updated with, files that are saved otherwise.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ctrdist.config.data import Data
from ctrdist.errors import JobError
from ctrdist.formats.columns import fold
from ctrdist.formats.dialect import ENCODING_ADVICE, Dialect, FileFormat, is_utf8
from ctrdist.suggest import foreign
from ctrdist.suggest.first_lines import Grid, first_lines, grid_of, json_keys, text_format

_REPLACED = "\ufffd"
"""What decoding puts in place of bytes that aren't UTF-8."""


class _Header(NamedTuple):
    row: int
    names: int
    """How many of the wanted columns it names."""


def dialect_of(data: Data, wanted: Sequence[str], uri: str, head: bytes) -> Dialect:
    looks_like = text_format(uri, head, data)
    if looks_like is FileFormat.JSONL:
        return Dialect(FileFormat.JSONL, columns=json_keys(uri, head))
    said_sparse = data.format in (FileFormat.LIBSVM, FileFormat.LIBFFM)
    if looks_like.is_sparse and data.format != FileFormat.CSV:
        return Dialect(FileFormat(data.format) if said_sparse else looks_like)

    grid = _best_grid(data, wanted, uri, head)
    header = _header_in(grid, data, wanted)
    if header:
        if not any(_REPLACED in name for name in wanted):  # as a stored model's column may have it
            check_header_encoding(uri, head, grid.rows[header.row])
        _check_only_titles_above(uri, grid, header.row)
        columns = tuple(grid.rows[header.row])
        return Dialect(FileFormat.CSV, grid.delimiter, grid.quoting, columns, skip=header.row + 1)
    if said_sparse:
        return Dialect(FileFormat(data.format))
    if data.columns:
        columns = _columns_by_width(grid, data, wanted) or data.columns
        return Dialect(FileFormat.CSV, grid.delimiter, grid.quoting, columns)
    if looks_like.is_sparse:
        return Dialect(looks_like)
    check_header_encoding(uri, head, grid.rows[0])
    foreign.refuse_by_rows(uri, first_lines(head))
    raise JobError(
        f"{uri}: no header names the column {wanted[0]!r}; if the file has none, list its "
        "columns in data.columns"
    )


def check_header_encoding(uri: str, head: bytes, header: Sequence[str]) -> None:
    garbled = [name for name in header if _REPLACED in name]
    if garbled and garbled[0].encode() not in head and not is_utf8(head):
        raise JobError(f"{uri}: {garbled[0]!r} in its first row is not UTF-8; {ENCODING_ADVICE}")


def _best_grid(data: Data, wanted: Sequence[str], uri: str, head: bytes) -> Grid:
    def columns_found(grid: Grid) -> int:
        header = _header_in(grid, data, wanted)
        if header:
            return header.names
        return len(wanted) if _columns_by_width(grid, data, wanted) else 0

    as_the_job_says = grid_of(uri, head, data.delimiter, data.quoting)
    says_nothing = data.delimiter is None and data.quoting is None
    if says_nothing or columns_found(as_the_job_says) == len(wanted):
        return as_the_job_says
    return max(as_the_job_says, grid_of(uri, head, None, None), key=columns_found)


def _header_in(grid: Grid, data: Data, wanted: Sequence[str]) -> _Header | None:
    """A header is the first row that names the most wanted columns, if those are enough."""
    names = {fold(name) for name in wanted}
    enough = len(names) // 2 + 1 if data.columns and not data.header else 1
    if data.header is False:  # then a row of values mustn't pass for the columns 0, 1 and 2
        names = {name for name in names if not name.isdigit()}
    counts = [len(names & {fold(cell) for cell in row}) for row in grid.rows]
    most = max(counts)
    return _Header(counts.index(most), most) if most >= enough else None


def _check_only_titles_above(uri: str, grid: Grid, header: int) -> None:
    most_cells = max(2, len(grid.rows[header]) // 2)
    for line, row in enumerate(grid.rows[:header], 1):
        if sum(map(bool, row)) > most_cells:
            raise JobError(f"{uri}, line {line}: a row above the header in line {header + 1}")


def _columns_by_width(grid: Grid, data: Data, wanted: Sequence[str]) -> tuple[str, ...] | None:
    """Those of `data.columns` that a file of this width, without a header, can be taken to have."""
    if not data.columns:
        return None
    choices = [data.columns]
    if data.label not in wanted:  # rows to score may lack the label, or all that isn't read
        names = {fold(name) for name in wanted}
        choices.append(tuple(name for name in data.columns if name != data.label))
        choices.append(tuple(name for name in data.columns if fold(name) in names))
    if data.weight and data.weight in wanted:  # rows to evaluate may lack their weights
        choices.append(tuple(name for name in data.columns if fold(name) != fold(data.weight)))
    return next((columns for columns in choices if len(columns) == grid.width), None)
