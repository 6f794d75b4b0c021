"""Reads files of typed columns: Parquet, ORC and Feather."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ctrdist import storage
from ctrdist.formats.columns import fold
from ctrdist.formats.dialect import FileFormat, check_width


class Batches(NamedTuple):
    batches: Iterable[pa.RecordBatch]
    rows_before: int
    """The rows of the file that come before the first batch."""
    file_rows: int


def schema_of(source: storage.Source, stored_as: FileFormat) -> pa.Schema:
    if stored_as is FileFormat.PARQUET:
        return source.parquet().schema_arrow
    if stored_as is FileFormat.ORC:
        return _orc(source).schema
    return pa.ipc.open_file(source.seekable()).schema


def row_count(source: storage.Source, stored_as: FileFormat) -> int:
    if stored_as is FileFormat.PARQUET:
        return int(source.parquet().metadata.num_rows)
    if stored_as is FileFormat.ORC:
        return int(_orc(source).nrows)
    return int(pa.ipc.open_file(source.seekable()).count_rows())


def read_batches(
    source: storage.Source, stored_as: FileFormat, wanted: Sequence[str], part: int, parts: int
) -> Batches:
    """The wanted columns that the file has. Only Parquet files are read in several `parts`."""
    if stored_as is FileFormat.PARQUET:
        return _parquet_batches(source, wanted, part, parts)
    present = schema_of(source, stored_as).names
    columns, rows = _selection(source.uri, present, wanted)
    indices = [i for i, name in enumerate(present) if name in columns]
    if stored_as is FileFormat.ORC:
        batches = _orc(source).iter_batches(rows, columns=indices)
    else:
        batches = _feather_batches(source, indices, rows)
    return Batches(batches, 0, row_count(source, stored_as))


class _Selection(NamedTuple):
    columns: list[str]
    batch_rows: int


def _selection(uri: str, present: Sequence[str], wanted: Sequence[str]) -> _Selection:
    """If none is wanted, one column is read all the same, to count the rows."""
    check_width(uri, len(present))
    names = {fold(name) for name in wanted}
    columns = [name for name in present if fold(name) in names]
    # Under `legacy: [chunk_draws]`, chunks seed the random split, so this formula must stay.
    width = len(columns) if len(columns) >= len(names) else len(present)
    rows = min(2**15, max(2**10, 2**21 // max(width, 1)))
    return _Selection(columns or list(present[:1]), rows)


def _orc(source: storage.Source) -> "pa.orc.ORCFile":
    from pyarrow import orc  # some builds of Arrow lack it

    return orc.ORCFile(source.seekable())


def _feather_batches(
    source: storage.Source, indices: list[int], rows: int
) -> Iterator[pa.RecordBatch]:
    options = pa.ipc.IpcReadOptions(included_fields=indices, use_threads=False)
    reader = pa.ipc.open_file(source.seekable(), options=options)
    for number in range(reader.num_record_batches):
        stored = reader.get_batch(number)
        stored.validate(full=True)  # Feather's buffers are used as they are, without decoding
        for start in range(0, len(stored), rows):
            yield pa.concat_batches([stored.slice(start, rows)])  # a slice would pickle them all


def _parquet_batches(
    source: storage.Source, wanted: Sequence[str], part: int, parts: int
) -> Batches:
    parquet = source.parquet(buffer_size=2**18)
    columns, rows = _selection(source.uri, parquet.schema_arrow.names, wanted)
    sizes = [parquet.metadata.row_group(i).num_rows for i in range(parquet.num_row_groups)]
    groups = range(len(sizes) * part // parts, len(sizes) * (part + 1) // parts)
    source.fetch(parquet, groups, columns)
    batches = _decoded(parquet, rows, groups, columns) if groups else []
    return Batches(batches, sum(sizes[: groups.start]), sum(sizes))


def _decoded(
    parquet: pq.ParquetFile, rows: int, groups: range, columns: list[str]
) -> Iterator[pa.RecordBatch]:
    """Decoding takes three times the values' size, so long lists are decoded in parts and joined.

    Not beside a dictionary column, for which Arrow also ends a batch with each row group.
    """
    row_groups = [parquet.metadata.row_group(i) for i in groups]
    paths = parquet.reader.column_paths
    leaves = [i for i, path in enumerate(paths) if len(path) > 1 and path[0] in columns]
    items = sum(group.column(i).num_values for group in row_groups for i in leaves)
    has_long_lists = items * rows > 2**21 * sum(group.num_rows for group in row_groups)
    has_dictionary = any(
        "dictionary" in str(field.type) for field in parquet.schema_arrow if field.name in columns
    )
    parts = math.gcd(rows, 32) if has_long_lists and not has_dictionary else 1
    small = parquet.iter_batches(rows // parts, list(groups), columns, use_threads=False)
    while some := list(itertools.islice(small, parts)):
        batch = pa.concat_batches(some) if len(some) > 1 else some[0]
        some.clear()  # frees the parts while the batch is in use
        yield batch
