"""Parses JSON lines: one object to a line, whose keys are the columns.

A value means what it does in a dict that is handed to `predict`. Left to infer types, Arrow would
round an id above 2⁶³ to a float, and turn text into a timestamp. So Arrow reads with the types of
the first rows, and a chunk that has other types, or a bad line, is read line by line.
"""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from ctrdist.errors import JobError
from ctrdist.formats.columns import fold, positions
from ctrdist.formats.files import Chunk
from ctrdist.formats.lines import MAX_LINE
from ctrdist.formats.python_values import from_python
from ctrdist.formats.raw import Raw, TextRows

_TYPING_ROWS = 200
_SINGLE_TYPES = (pa.null(), pa.bool_(), pa.int64(), pa.float64(), pa.string())
_ARROWS_TYPES = (*_SINGLE_TYPES, *map(pa.list_, _SINGLE_TYPES))

Record = dict[str, Any]


def record_in(line: str | bytes) -> Record | None:
    """None if the line is anything but one JSON object."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def has_key(chunk: Chunk, name: str) -> bool:
    """A writer may leave nulls out, so a key may first come up long after the file's head."""
    spellings = {json.dumps(name), json.dumps(name, ensure_ascii=False)}
    return any(spelling.encode() in chunk.content for spelling in spellings)


def parse_json_lines(rows: TextRows, wanted: Sequence[str], label: str) -> Raw:
    keys = _keys_for(rows.chunk, wanted)
    filled = np.flatnonzero(pc.binary_length(pc.ascii_trim_whitespace(rows.texts)))
    table = _read_with_arrow(rows, filled, list(dict.fromkeys(keys.values())))
    if table is None:
        return _read_line_by_line(rows, filled, keys)
    columns = {name: table[key].combine_chunks() for name, key in keys.items()}
    return Raw(rows.chunk, columns, rows.lines[filled])


def _keys_for(chunk: Chunk, wanted: Sequence[str]) -> dict[str, str]:
    """Each wanted column's key, as the file spells it."""
    in_head = set(map(fold, chunk.dialect.columns))
    later = [name for name in wanted if fold(name) not in in_head and has_key(chunk, name)]
    keys = [*chunk.dialect.columns, *later]
    return {name: keys[i] for name, i in positions(chunk.uri, wanted, keys).items()}


def _read_with_arrow(rows: TextRows, filled: np.ndarray, keys: Sequence[str]) -> pa.Table | None:
    """None unless each filled line is one object, with the simple types of the first rows."""
    first = [record or {} for record in itertools.islice(_records(rows, filled), _TYPING_ROWS)]
    schema = pa.schema({key: _column(rows.chunk, key, first).type for key in keys})
    if not keys or not all(kind in _ARROWS_TYPES for kind in schema.types):
        return None
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(rows.content),
            pyarrow.json.ReadOptions(use_threads=False, block_size=MAX_LINE + 3),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
    except pa.ArrowException:
        return None
    objects = pc.starts_with(pc.ascii_ltrim_whitespace(rows.texts), "{").true_count
    return table if len(table) == objects == len(filled) else None


def _read_line_by_line(rows: TextRows, filled: np.ndarray, keys: Mapping[str, str]) -> Raw:
    records = []
    lines = []
    bad = []
    for row, record in zip(filled, _records(rows, filled), strict=True):
        if record is None:
            bad.append(rows.bad_row(row, "is not one JSON object"))
        else:
            records.append(record)
            lines.append(rows.lines[row])
    columns = {name: _column(rows.chunk, key, records) for name, key in keys.items()}
    return Raw(rows.chunk, columns, np.array(lines, np.int64), bad)


def _records(rows: TextRows, filled: np.ndarray) -> Iterator[Record | None]:
    return (record_in(rows.texts[row].as_py()) for row in filled.tolist())


def _column(chunk: Chunk, key: str, records: Sequence[Record]) -> pa.Array:
    try:
        return from_python([record.get(key) for record in records])
    except (pa.ArrowException, TypeError, ValueError, RecursionError) as error:
        raise JobError(
            f"{chunk.uri}, from line {chunk.first} on: the column {key!r} can't be read: {error}"
        ) from None
