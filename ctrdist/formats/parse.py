"""A chunk of a file becomes named Arrow columns."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from ctrdist.formats.arrays import plain
from ctrdist.formats.columns import fold, positions
from ctrdist.formats.delimited import parse_delimited
from ctrdist.formats.dialect import ENCODING_ADVICE, FileFormat, is_utf8, too_long
from ctrdist.formats.files import Chunk
from ctrdist.formats.json_lines import has_key, parse_json_lines
from ctrdist.formats.lines import MAX_LINE, RowBounds
from ctrdist.formats.raw import SHOWN_CHARACTERS, BadRow, Raw, TextRows
from ctrdist.formats.sparse import parse_sparse

_TEXT_PARSERS = {
    FileFormat.CSV: parse_delimited,
    FileFormat.JSONL: parse_json_lines,
    FileFormat.LIBSVM: parse_sparse,
    FileFormat.LIBFFM: parse_sparse,
}
_OPEN_QUOTE = (
    "opens a quote and doesn't close it; if quotes are plain text, set data.quoting: false"
)
_ENCLOSES_ROWS = (
    "opens a quote that would swallow the rows below it; set data.quoting to false if quotes are "
    "plain text, or to true if those lines are one value"
)


def absent_columns(chunk: Chunk, wanted: Sequence[str]) -> list[str]:
    """The wanted columns that neither this chunk's file nor its partition has."""
    if chunk.dialect.format.is_sparse:
        return []
    known = {*map(fold, _stored_columns(chunk)), *chunk.partition}
    absent = [name for name in wanted if fold(name) not in known]
    if chunk.dialect.format is FileFormat.JSONL:
        return [name for name in absent if not has_key(chunk, name)]
    return absent


def parse(chunk: Chunk, wanted: Sequence[str], label: str) -> Raw:
    """A column that the file lacks counts as missing. It may not lack the label, or all."""
    stored = set(map(fold, _stored_columns(chunk)))
    absent = absent_columns(chunk, wanted)
    if len(absent) == len(wanted) and fold(label) not in stored:  # a stray file, such as of scores
        absent = []
    constants: dict[str, str | None] = {name: None for name in absent if name != label}
    for name in wanted:
        if fold(name) in chunk.partition and fold(name) not in stored:
            constants[name] = chunk.partition[fold(name)]
    to_read = [name for name in wanted if name not in constants]
    if isinstance(chunk.content, bytes):
        raw = _parse_text(chunk, chunk.content, to_read, label)
    else:
        table = chunk.content
        indices = positions(chunk.uri, to_read, table.column_names)
        columns = {name: _one_array(table.column(i)) for name, i in indices.items()}
        raw = Raw(chunk, columns, chunk.first + np.arange(len(table)))
    for name, value in constants.items():
        raw.columns[name] = pa.repeat(pa.scalar(value, pa.string()), len(raw.lines))
    return raw


def _stored_columns(chunk: Chunk) -> Sequence[str]:
    return chunk.dialect.columns if isinstance(chunk.content, bytes) else chunk.content.column_names


def _one_array(column: pa.ChunkedArray) -> pa.Array:
    if column.num_chunks == 1:
        return column.chunk(0)  # combine_chunks would copy it
    return pa.concat_arrays([plain(chunk) for chunk in column.chunks] or [pa.nulls(0)])


def _parse_text(chunk: Chunk, text: bytes, wanted: Sequence[str], label: str) -> Raw:
    bounds = chunk.bounds
    lines = chunk.first + bounds.lines[:-1]
    is_long = np.diff(bounds.offsets) > MAX_LINE + 2
    if is_long.any():
        raise too_long(chunk.uri, int(lines[is_long.argmax()]))
    problems = _unreadable_rows(text, bounds)
    rows = TextRows(chunk, _rows_without(text, bounds, problems), np.delete(lines, list(problems)))
    raw = _TEXT_PARSERS[chunk.dialect.format](rows, wanted, label)
    for row, problem in problems.items():
        content = text[bounds.offsets[row] : bounds.offsets[row + 1]].rstrip(b"\r\n")
        shown = content[:SHOWN_CHARACTERS].decode(errors="replace")
        raw.bad.append(BadRow(int(lines[row]), chunk.uri, None, shown, problem))
    return raw


def _unreadable_rows(text: bytes, bounds: RowBounds) -> dict[int, str]:
    """What is wrong with each row that must not reach Arrow, by its index."""
    problems = dict.fromkeys(bounds.open_quote.tolist(), _OPEN_QUOTE)
    problems |= dict.fromkeys(bounds.encloses_rows.tolist(), _ENCLOSES_ROWS)
    if not is_utf8(text):
        for row, content in enumerate(_rows(text, bounds)):
            if not is_utf8(content):
                problems[row] = f"is not UTF-8; {ENCODING_ADVICE}"
    return problems


def _rows_without(text: bytes, bounds: RowBounds, problems: dict[int, str]) -> pa.Array:
    offsets = bounds.offsets
    if problems:  # every row gets the same line end, so that a CR and an LF can't become neighbours
        kept = [
            content.rstrip(b"\r\n") + b"\n"
            for row, content in enumerate(_rows(text, bounds))
            if row not in problems
        ]
        offsets = np.cumsum([0, *map(len, kept)])
        text = b"".join(kept)
    starts = pa.py_buffer(offsets.astype(np.int32))
    return pa.StringArray.from_buffers(len(offsets) - 1, starts, pa.py_buffer(text))


def _rows(text: bytes, bounds: RowBounds) -> Iterator[bytes]:
    return (text[start:stop] for start, stop in itertools.pairwise(bounds.offsets.tolist()))
