"""The columns of files that have no job yet."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ctrdist import storage
from ctrdist.config.data import Data
from ctrdist.errors import JobError
from ctrdist.features import cells
from ctrdist.formats import columnar, files
from ctrdist.formats.columns import fold
from ctrdist.formats.dialect import FileFormat, Quoting, check_width
from ctrdist.suggest import foreign
from ctrdist.suggest.dialects import check_header_encoding
from ctrdist.suggest.first_lines import Grid, first_lines, grid_of, json_keys, text_format

CRITEO = ("label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27)))
MISSING_MARK = "?"
_NO_VALUE = (*cells.NO_NUMBER, MISSING_MARK)


class TypedColumn(NamedTuple):
    name: str
    type: str


@dataclass(frozen=True)
class FileSchema:
    format: FileFormat
    names: Sequence[str]
    has_header: bool = True
    delimiter: str | None = None
    quoting: Quoting | None = None
    typed: frozenset[TypedColumn] = frozenset()
    """For a file of typed columns: those that may hold any value."""

    @property
    def filled(self) -> frozenset[TypedColumn]:
        """The columns that may hold values, each with its type."""
        return self.typed or frozenset(TypedColumn(name, self.format) for name in self.names)


def schema_of(uri: str, given: Data, known: FileSchema | None = None) -> FileSchema | None:
    """None if the file has no rows. A `known` schema settles whether text has a header."""
    with files.opened(uri) as source:
        stored_as = files.format_of(source)
        if isinstance(stored_as, FileFormat):
            return _table_schema(source, stored_as)
        head = files.text_head(source, stored_as, given.encoding)
    if not head:
        return None
    looks_like = text_format(uri, head, given)
    if looks_like is FileFormat.JSONL:
        return FileSchema(looks_like, json_keys(uri, head))
    chosen = looks_like if given.format in ("auto", FileFormat.JSONL) else FileFormat(given.format)
    if chosen is FileFormat.LIBSVM:
        return FileSchema(chosen, ["label", "ids"])
    if chosen is FileFormat.LIBFFM:
        fields = sorted(set(map(int, re.findall(rb"(?<!\S)(\d{1,9}):\d+:", head))))
        check_width(uri, len(fields))
        return FileSchema(chosen, ["label", *(f"field{number}" for number in fields)])
    return _delimited_schema(uri, head, given, known)


def _table_schema(source: storage.Source, stored_as: FileFormat) -> FileSchema | None:
    if not columnar.row_count(source, stored_as):
        return None
    schema = columnar.schema_of(source, stored_as)
    is_parquet = stored_as is FileFormat.PARQUET
    filled = _filled_columns(source.parquet()) if is_parquet else set(schema.names)
    typed = frozenset(
        TypedColumn(field.name, str(field.type))
        for field in schema
        if field.name in filled and field.type != pa.null()
    )
    return FileSchema(stored_as, schema.names, typed=typed)


def _filled_columns(parquet: pq.ParquetFile) -> set[str]:
    groups = [parquet.metadata.row_group(i) for i in range(parquet.num_row_groups)]

    def has_values(chunk: pq.ColumnChunkMetaData) -> bool:
        return not chunk.statistics or chunk.statistics.null_count != chunk.num_values

    leaves = enumerate(parquet.reader.column_paths)
    return {path[0] for i, path in leaves if any(has_values(group.column(i)) for group in groups)}


def _delimited_schema(uri: str, head: bytes, given: Data, known: FileSchema | None) -> FileSchema:
    grid = grid_of(uri, head, given.delimiter, given.quoting)

    def schema(names: Sequence[str], has_header: bool) -> FileSchema:
        return FileSchema(FileFormat.CSV, names, has_header, grid.delimiter, grid.quoting)

    if known and not known.has_header:
        return schema(known.names, has_header=False)
    header = _header_in(grid, given, known.names if known else ())
    if header and len(header) > 1:
        check_header_encoding(uri, head, header)
        return schema(header, has_header=True)
    if given.columns:
        return schema(given.columns, has_header=False)
    foreign.refuse_by_rows(uri, first_lines(head))
    if grid.width < 2:
        raise JobError(f"{uri} has one column; separate them by tabs, commas, semicolons or bars")
    if _is_criteo(grid):
        return schema(CRITEO[-grid.width :], has_header=False)
    return schema([f"column{i}" for i in range(grid.width)], has_header=False)


def _full_rows(grid: Grid) -> list[list[str]]:
    width = grid.width
    return [row for row in grid.rows if len(row) == width and any(row)]


def _is_criteo(grid: Grid) -> bool:
    ids = (cell for row in _full_rows(grid) for cell in row[-26:])
    return grid.width in (39, 40) and all(re.fullmatch(r"[0-9a-f]{8}|", cell) for cell in ids)


def _header_in(grid: Grid, given: Data, known_names: Sequence[str]) -> list[str] | None:
    """`known_names` are the columns of the files before."""
    rows = _full_rows(grid)
    if given.header is False or not rows:
        return None
    if given.header:
        return rows[0]
    if given.columns:
        names = set(map(fold, given.columns))
        return rows[0] if 2 * len(names & set(map(fold, rows[0]))) > len(names) else None
    for number, row in enumerate(rows[:5]):
        if any(cell in known_names for cell in row if cell) or _is_header(row, rows[number + 1 :]):
            return row
    return None


def _is_header(row: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Whether `row` is a header, by a vote of its cells.

    A word above numbers, or above at most two distinct words, votes yes. A number, or a word that
    recurs below, votes no.
    """
    if not below:
        return True
    if list(row) == [str(i) for i in range(len(row))]:  # pandas names columns so
        return len(row) > 2
    votes = 0
    for cell, *column in zip(row, *below, strict=True):
        if cell.lower() in _NO_VALUE:
            continue
        values = [value for value in column if value.lower() not in _NO_VALUE]
        are_numbers = all(re.match(cells.NUMBER, value) for value in values)
        if re.match(cells.NUMBER, cell) or cell in values:
            votes -= 1
        elif values and (are_numbers or len(set(values)) <= 2):
            votes += 1
    return votes > 0
