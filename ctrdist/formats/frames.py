"""Rows that a Python program holds become Arrow tables.

pandas, Polars and Ray objects are duck-typed, so that those libraries need not be imported.
"""

import dataclasses
import hashlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrdist import storage
from ctrdist.config.data import Data
from ctrdist.errors import JobError
from ctrdist.formats.arrays import plain
from ctrdist.formats.dialect import fold, positions
from ctrdist.formats.files import Chunk, Span, check_columns, chunks_of, find_files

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


def chunks_with(
    shared: Mapping[str, Any], rows: Rows, data: Data, wanted: Sequence[str]
) -> Iterator[Chunk]:
    """Like `chunks_in`, and every row also gets the `shared` values."""
    if not shared:
        yield from chunks_in(rows, data, wanted)
        return
    if paths_in(rows):
        raise JobError("`shared` goes with rows in memory, not with files")
    given = {fold(str(name)): value for name, value in shared.items()}
    own = [name for name in wanted if fold(name) not in given]
    values = {n: as_array([given[fold(n)]], n) for n in wanted if fold(n) in given}
    if twice := [n for n in values if fold(n) in map(fold, _column_names(rows))]:
        raise JobError(f"the column {twice[0]!r} is both in `shared` and in the rows")
    if not own:
        raise JobError("`shared` has every column that the model reads; leave one to the rows")
    for chunk in chunks_in(rows, data, own):
        table = chunk.content
        assert isinstance(table, pa.Table)
        for name, value in values.items():
            table = table.append_column(name, value.take(np.zeros(len(table), np.int32)))
        yield dataclasses.replace(chunk, content=table)


def _column_names(rows: Rows) -> Iterable[str]:
    if isinstance(rows, Sequence):
        return {str(name) for row in rows if isinstance(row, Mapping) for name in row}
    names = getattr(rows, "column_names", getattr(rows, "columns", rows))
    return map(str, names) if isinstance(names, Iterable) else ()


def chunks_in(rows: Rows, data: Data, wanted: Sequence[str]) -> Iterator[Chunk]:
    """In the order of the rows."""
    if paths := paths_in(rows):
        check_columns(files := find_files(paths), data := data.for_scoring(), wanted)
        yield from chunks_of((Span(*item) for item in enumerate(files)), data, wanted)
        return
    first = 1
    for table in _tables(rows, wanted):
        positions(IN_MEMORY, wanted, table.column_names)
        for start in range(0, len(table) or 1, _CHUNK_ROWS):
            yield Chunk(IN_MEMORY, table.slice(start, _CHUNK_ROWS), first + start)
        first += len(table)


def as_files(rows: Rows, stem: str, wanted: Sequence[str] | None = None) -> list[str]:
    """Returns paths unchanged. Writes other rows to Parquet files that are named by their content,
    so that a run can go on when it is given the same rows again."""
    if paths := paths_in(rows):
        return paths
    uris = []
    # The batches of a Ray Dataset may differ in their columns' types, as files do.
    tables = map(_storable, filter(None, _tables(rows, wanted)))
    for number, (schema, alike) in enumerate(itertools.groupby(tables, lambda t: t.schema)):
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
        return _from_python(values)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise JobError(f"the column {name!r} of {IN_MEMORY} can't be read: {error}") from None


def _from_python(values: Any) -> pa.Array:
    if str(getattr(values, "dtype", "object")) == "object":
        values = list(values)
        if any(map(_is_map, (value for value in values if isinstance(value, list | dict)))):
            values = list(map(_as_entries, values))
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):  # such as numbers among text, or huge ids
        return pa.array([_as_text(value) for value in values])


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


def _tables(rows: Rows, wanted: Sequence[str] | None) -> Iterator[pa.Table]:
    if hasattr(rows, "map_batches") and hasattr(rows, "iter_batches"):  # a Ray Dataset
        options = rows.context.execution_options
        before, options.preserve_order = options.preserve_order, True
        try:
            yield from rows.iter_batches(batch_size=_CHUNK_ROWS, batch_format="pyarrow")
        finally:
            options.preserve_order = before
    elif hasattr(rows, "lazy"):  # a Polars DataFrame or LazyFrame
        yield _from_columns(rows.lazy().collect().to_dict(), wanted)
    elif isinstance(rows, pa.Table | pa.RecordBatch):
        yield pa.table(rows)
    else:
        yield _from_columns(rows, wanted)


def _from_columns(rows: Rows, wanted: Sequence[str] | None) -> pa.Table:
    """Only the wanted columns are converted, so the others may hold anything."""
    if isinstance(rows, Mapping) and not all(map(_is_column, rows.values())):
        rows = [rows]
    elif getattr(rows, "ndim", 2) == 1 and hasattr(rows, "keys"):  # one row of a pandas frame
        rows = [dict(rows)]
    if isinstance(rows, Sequence) and all(hasattr(row, "get") for row in rows):
        keys = dict.fromkeys(key for row in rows for key in row) if rows else wanted or ()
        rows = {key: [row.get(key) for row in rows] for key in keys}
    if not hasattr(rows, "keys"):
        raise JobError(
            "rows must be a pandas or Polars frame, an Arrow table, a Ray Dataset, dicts or "
            f"paths, but are of the type {type(rows).__name__}"
        )
    names = list(rows.keys())
    texts = [str(name) for name in names]
    found = positions(IN_MEMORY, texts if wanted is None else wanted, texts)
    columns = {name: as_array(rows[names[i]], name) for name, i in found.items()}
    if len(lengths := {len(column) for column in columns.values()}) > 1:
        raise JobError(f"the columns of {IN_MEMORY} have different lengths: {sorted(lengths)}")
    return pa.table(columns)


def _is_column(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _is_map(value: Any) -> bool:
    """pandas holds an Arrow map as a list of (key, value) tuples."""
    if isinstance(value, dict):
        return True
    return bool(value) and isinstance(value[0], tuple) and len(value[0]) == 2


def _as_entries(value: Any) -> Any:
    pairs = value.items() if isinstance(value, Mapping) else value
    if not _is_column(pairs):
        return pairs
    return [dict(zip(("key", "value"), p, strict=False)) if _is_column(p) else p for p in pairs]


def _as_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_text(item) for key, item in value.items()}
    if _is_column(value):
        return [_as_text(item) for item in value]
    if value is None or type(value).__name__ == "NAType" or value != value:  # NAType is pd.NA's
        return None
    return value if isinstance(value, bytes) else str(value)
