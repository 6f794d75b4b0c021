"""The .csv or .parquet file that `predict` and `recommend` write."""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from ctrdist import storage
from ctrdist.errors import JobError
from ctrdist.features import cells
from ctrdist.formats.arrays import plain, printable
from ctrdist.formats.files import format_of
from ctrdist.storage import outputs


def check_output(
    out: str, inputs: Sequence[storage.File], keep: Sequence[str], own_columns: Collection[str]
) -> None:
    if not out.endswith((".csv", ".parquet")):
        raise JobError(f"{out}: the output's name must end in .csv or .parquet")
    taken = [name for name in keep if name in own_columns]
    if taken:
        raise JobError(f"--keep: the output has a column {taken[0]!r} of its own")
    outputs.check_file(out, inputs, "a file of scores", _holds_scores)


def kept_column(column: pa.Array) -> pa.Array:
    """Keeps the type, unless it is an encoding or null, which may differ from file to file."""
    if pa.types.is_dictionary(column.type) or pa.types.is_null(column.type):
        return plain(column)
    return column


def _holds_scores(source: storage.Source) -> bool:
    if format_of(source) == "parquet":
        schema = source.parquet().schema_arrow
        if schema.metadata or not schema.names:  # pandas and Spark leave metadata
            return False
        is_score = re.fullmatch(r"score(_[\w-]+)?", schema.names[-1])
        return bool(is_score) and schema.types[-1] == pa.float32()
    return bool(re.match(rb'("(?:[^"]|"")*",)*"score(_[^"]+)?"\n', source.read_at(2**20, 0)))


def write_tables(file: BinaryIO, tables: Iterable[pa.Table], empty: pa.Schema, as_csv: bool) -> int:
    """The file has the first table's schema, or if there is none the `empty` one."""
    tables = iter(tables)
    first = next(tables, empty.empty_table())
    writer_class = csv.CSVWriter if as_csv else pq.ParquetWriter
    rows = 0
    schema = None
    with contextlib.ExitStack() as stack:
        for table in itertools.chain([first], tables):
            if as_csv:
                table = _escape_formulas(table)
            try:
                if schema is None:
                    schema = table.schema
                    writer = stack.enter_context(writer_class(file, schema))
                writer.write_table(table.cast(schema))
            except pa.ArrowException as error:
                raise JobError(f"--keep: the output can't hold these columns: {error}") from None
            rows += len(table)
    return rows


def _escape_formulas(table: pa.Table) -> pa.Table:
    """Puts an apostrophe before text that a spreadsheet would otherwise run as a formula."""

    def guarded(texts: pa.Array) -> pa.Array:
        formula = pc.match_substring_regex(texts, r"^\s*[=+\-@]")
        number = pc.match_substring_regex(texts, cells.NUMBER)
        quoted = pc.binary_join_element_wise("'", texts, "")
        return pc.if_else(pc.and_not(formula, number), quoted, texts)

    columns = [plain(column.combine_chunks()) for column in table.columns]
    columns = [
        guarded(printable(c)) if c.type in (pa.string(), pa.binary()) else c for c in columns
    ]
    return pa.table(columns, guarded(pa.array(table.column_names)).to_pylist())
