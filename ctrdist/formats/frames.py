"""Rows that a Python program holds become Arrow tables.

pandas, Polars and Ray objects are duck-typed, so that those libraries need not be imported.
"""

import hashlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from ctrdist import storage
from ctrdist.errors import JobError
from ctrdist.formats.arrays import plain
from ctrdist.formats.columns import fold, positions
from ctrdist.formats.files import Chunk
from ctrdist.formats.python_values import from_python, is_column
from ctrdist.formats.records import cells_of, check_nesting

Rows: TypeAlias = Any
"""A pandas or Polars frame, an Arrow table, a Ray Dataset, a dict of columns, one row as a dict, a
list of such dicts, or the path of files or a list of paths."""

IN_MEMORY = "the input"
"""What messages call rows that have no file."""
_CHUNK_ROWS = 2**16


def paths_in(rows: Rows) -> list[str] | None:
    """The files that `rows` names, or None if it holds the rows itself."""
    several = [rows] if isinstance(rows, str | os.PathLike) else rows
    if isinstance(several, Sequence) and several and isinstance(several[0], str | os.PathLike):
        return [storage.absolute(path) for path in several]
    return None


def column_names(rows: Rows) -> set[str]:
    """Those of rows in memory. For dicts, the keys that any of them has."""
    if isinstance(rows, Sequence):
        return {str(name) for row in rows if isinstance(row, Mapping) for name in row}
    if hasattr(rows, "collect_schema"):  # a lazy Polars frame warns of `columns`
        return set(rows.collect_schema().names())
    names = getattr(rows, "column_names", getattr(rows, "columns", rows))
    if callable(names):  # a Ray Dataset's
        names = names()
    return set(map(str, names)) if isinstance(names, Iterable) else set()


def columns_among(rows: Rows, names: Sequence[str]) -> list[str]:
    """Those of `names` that rows in memory have."""
    present = set(map(fold, column_names(rows)))
    return [name for name in names if fold(name) in present]


def checked_for_scoring(rows: Rows, wanted: Sequence[str], optional: Collection[str]) -> Rows:
    """Each dict must have every column that is not `optional`. Dicts come back as columns."""
    records = _as_records(rows)
    if records is not None:
        cells = [
            cells_of(row, wanted, optional, f"{IN_MEMORY}, row {number},")
            for number, row in enumerate(records, 1)
        ]
        rows = {name: [row.get(name) for row in cells] for name in wanted}
    if isinstance(rows, Mapping):
        folded = set(map(fold, wanted))
        for name, values in rows.items():
            if isinstance(values, list) and fold(str(name)) in folded:
                check_nesting(values, name)
    return rows


def frame_chunks(rows: Rows, wanted: Sequence[str], optional: Collection[str]) -> Iterator[Chunk]:
    """In the order of the rows. They may lack the `optional` columns, which then are missing."""
    required = [name for name in wanted if name not in optional]
    first = 1
    for table in _tables(rows, wanted, optional):
        positions(IN_MEMORY, required, table.column_names)
        for name in _absent(optional, wanted, table.column_names):
            table = table.append_column(name, pa.nulls(len(table)))
        for start in range(0, len(table) or 1, _CHUNK_ROWS):
            yield Chunk(IN_MEMORY, table.slice(start, _CHUNK_ROWS), first + start)
        first += len(table)


def as_files(rows: Rows, stem: str, wanted: Sequence[str] | None = None) -> list[str]:
    """Returns paths unchanged. Writes other rows to Parquet files that are named by their content,
    so that a run can go on when it is given the same rows again."""
    paths = paths_in(rows)
    if paths:
        return paths
    uris = []
    # The batches of a Ray Dataset may differ in their columns' types, as files do.
    tables = (_storable(table) for table in _tables(rows, wanted) if len(table))
    for number, (schema, alike) in enumerate(itertools.groupby(tables, lambda table: table.schema)):
        with tempfile.NamedTemporaryFile() as draft, open(draft.name, "rb") as content:
            with pq.ParquetWriter(draft.name, schema) as writer:
                for table in alike:
                    writer.write_table(table)
            digest = hashlib.file_digest(content, "sha256").hexdigest()[:16]
            uris.append(f"{stem}-{number}-{digest}.parquet")
            if not storage.exists(uris[-1]):
                content.seek(0)
                with storage.writing(uris[-1]) as file:
                    shutil.copyfileobj(content, file)
    if not uris:
        raise JobError(f"the {os.path.basename(stem)} rows are empty")
    return uris


def as_array(values: Any, name: str) -> pa.Array:
    """The column `name`, from a Series, an array or a list of Python values."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "to_arrow"):  # a Polars Series
        if str(values.dtype) not in ("Object", "Int128", "UInt128"):  # which Arrow doesn't have
            return values.to_arrow()
        values = values.to_list()
    try:
        return from_python(values)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise JobError(f"the column {name!r} of {IN_MEMORY} can't be read: {error}") from None


def _storable(table: pa.Table) -> pa.Table:
    """Refuses, by name, a column of a type that Parquet doesn't have."""
    for i, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        if pa.types.is_run_end_encoded(column.type):
            table = table.set_column(i, name, plain(column.combine_chunks()))
        try:
            pq.write_table(table.select([i])[:1], pa.MockOutputStream())
        except pa.ArrowException as error:
            raise JobError(f"the column {name!r} can't be stored as Parquet: {error}") from None
    return table


def _tables(
    rows: Rows, wanted: Sequence[str] | None, optional: Collection[str] = ()
) -> Iterator[pa.Table]:
    if hasattr(rows, "map_batches") and hasattr(rows, "iter_batches"):  # a Ray Dataset
        options = rows.context.execution_options
        before = options.preserve_order
        options.preserve_order = True
        try:
            yield from rows.iter_batches(batch_size=_CHUNK_ROWS, batch_format="pyarrow")
        finally:
            options.preserve_order = before
    elif hasattr(rows, "lazy"):  # a Polars DataFrame or LazyFrame
        yield _from_columns(rows.lazy().collect().to_dict(), wanted, optional)
    elif isinstance(rows, pa.Table | pa.RecordBatch):
        yield pa.table(rows)
    else:
        yield _from_columns(rows, wanted, optional)


def _as_records(rows: Rows) -> Sequence[Any] | None:
    """The rows as dicts, if they come as one or as several."""
    if isinstance(rows, Mapping):
        return None if all(map(is_column, rows.values())) else [rows]
    if getattr(rows, "ndim", 2) == 1 and hasattr(rows, "keys"):  # one row of a pandas frame
        return [dict(rows)]
    if isinstance(rows, Sequence) and all(hasattr(row, "get") for row in rows):
        return rows
    return None


def _from_columns(rows: Rows, wanted: Sequence[str] | None, optional: Collection[str]) -> pa.Table:
    """Only the wanted columns are converted, so the others may hold anything."""
    records = _as_records(rows)
    if records:
        names = list(dict.fromkeys(key for row in records for key in row))
    elif records is not None:
        names = list(wanted or ())
    elif hasattr(rows, "keys"):
        names = list(rows.keys())
    else:
        raise JobError(
            "rows must be a pandas or Polars frame, an Arrow table, a Ray Dataset, dicts or "
            f"paths, but are of the type {type(rows).__name__}"
        )

    def column(key: Any) -> Any:
        return rows[key] if records is None else [row.get(key) for row in records]

    texts = [str(name) for name in names]
    if wanted is None:
        wanted = texts
    absent = _absent(optional, wanted, texts)
    indices = positions(IN_MEMORY, [name for name in wanted if name not in absent], texts)
    columns = {name: as_array(column(names[i]), name) for name, i in indices.items()}
    lengths = {len(values) for values in columns.values()}
    if len(lengths) > 1:
        raise JobError(f"the columns of {IN_MEMORY} have different lengths: {sorted(lengths)}")
    if names and absent and not columns:  # a table without columns would have no rows
        columns = {absent[0]: pa.nulls(len(column(names[0])))}
    return pa.table(columns)


def _absent(optional: Collection[str], wanted: Sequence[str], names: Sequence[str]) -> list[str]:
    """The wanted, optional columns that are not among `names`."""
    present = set(map(fold, names)) if optional else set()
    return [name for name in wanted if name in optional and fold(name) not in present]
