"""Parses CSV, and text with any other delimiter."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ctrdist.errors import JobError
from ctrdist.formats.columns import fold, positions
from ctrdist.formats.dialect import Quoting
from ctrdist.formats.lines import MAX_LINE
from ctrdist.formats.raw import BadRow, Raw, TextRows

_REPEATED_HEADER = (
    "repeats the header, as when files are joined by `cat`; name the files themselves, or remove "
    "the line"
)


class _Parsed(NamedTuple):
    table: pa.Table
    """Its columns are named by their indices."""
    misfits: list[csv.InvalidRow]
    """The rows with another number of columns, which the table lacks."""


def parse_delimited(rows: TextRows, wanted: Sequence[str], label: str) -> Raw:
    chunk = rows.chunk
    indices = positions(chunk.uri, wanted, chunk.dialect.columns)
    if not len(rows.texts):
        return Raw(chunk, dict.fromkeys(indices, rows.texts), rows.lines)
    table, misfits = _read_csv(rows, sorted(set(indices.values())) or [0])
    filler = f' \t\r\n"{chunk.dialect.delimiter}'
    bad = [_wrong_width(rows, misfit) for misfit in misfits if misfit.text.strip(filler)]
    parsed_rows = np.delete(np.arange(len(rows.texts)), [misfit.number - 1 for misfit in misfits])
    if len(parsed_rows) != len(table):
        raise JobError(f"{chunk.uri}: can't tell where the rows end, from line {chunk.first} on")

    is_data = np.ones(len(table), bool)
    if all(column.null_count for column in table.columns):
        # Without a label, a line of bare delimiters is a row whose values are all missing.
        has_label = fold(label) in map(fold, chunk.dialect.columns)
        trimmed = pc.ascii_trim(rows.texts, filler if has_label else "\r\n")
        is_data = pc.binary_length(trimmed).to_numpy()[parsed_rows] > 0
    for place in _with_a_columns_name(table, chunk.dialect.columns, chunk.dialect.skip):
        row = int(parsed_rows[place])
        if _is_header(rows, row):
            bad.append(rows.bad_row(row, _REPEATED_HEADER))
            is_data[place] = False
    if not is_data.all():
        table = table.filter(is_data)
        parsed_rows = parsed_rows[is_data]
    columns = {name: table[str(i)].combine_chunks() for name, i in indices.items()}
    return Raw(chunk, columns, rows.lines[parsed_rows], bad)


def _read_csv(rows: TextRows, indices: Sequence[int]) -> _Parsed:
    chunk = rows.chunk
    names = [str(i) for i in range(len(chunk.dialect.columns))]
    # Arrow parses faster when it need not look for quotes.
    has_quotes = chunk.dialect.quoting is not Quoting.OFF and b'"' in chunk.content
    misfits: list[csv.InvalidRow] = []

    def set_aside(row: csv.InvalidRow) -> str:
        misfits.append(row)
        return "skip"

    table = csv.read_csv(
        pa.BufferReader(rows.content),
        # Blocks that fit the CPU cache parse twice as fast.
        csv.ReadOptions(column_names=names, use_threads=False, block_size=MAX_LINE + 3),
        csv.ParseOptions(
            delimiter=chunk.dialect.delimiter,
            quote_char='"' if has_quotes else False,
            newlines_in_values=bool((np.diff(chunk.bounds.lines) > 1).any()),
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            include_columns=[names[i] for i in indices],
        ),
    )
    return _Parsed(table, misfits)


def _wrong_width(rows: TextRows, misfit: csv.InvalidRow) -> BadRow:
    problem = f"has {misfit.actual_columns} columns, but should have {misfit.expected_columns}"
    return rows.bad_row(misfit.number - 1, problem)


def _with_a_columns_name(table: pa.Table, header: Sequence[str], skip: int) -> np.ndarray:
    """The places of the rows that may be a header, as each of their cells names some column.

    A header of one cell, or of numbers, can't be told from a row.
    """
    if not skip or len(header) < 2 or not any(map(str.isalpha, "".join(header))):
        return np.zeros(0, int)
    names = pa.array([lead + name for name in header for lead in ("", " ", "\ufeff")])
    if "" in header:
        names = pa.concat_arrays([names, pa.nulls(1, pa.string())])
    first, *others = table.columns
    places = np.flatnonzero(pc.is_in(first, names))
    for column in others:
        if len(places):
            places = places[pc.is_in(column.take(places), names).to_numpy()]
    return places


def _is_header(rows: TextRows, row: int) -> bool:
    """Refuses a header of another order, as setting it aside would leave the rows below misread."""
    dialect = rows.chunk.dialect
    cells = rows.texts[row].as_py().split(dialect.delimiter)
    names = [cell.strip('\ufeff \t\r\n"') for cell in cells]
    if sorted(names) != sorted(dialect.columns):
        return False
    if tuple(names) != dialect.columns:
        raise JobError(
            f"{rows.chunk.uri}, line {rows.lines[row]}: repeats the header in another order, as "
            "when files are joined by `cat`; name the files themselves"
        )
    return True
