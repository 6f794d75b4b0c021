"""A chunk of a file becomes named Arrow columns, which remember the line of each row."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ctrdist.errors import JobError
from ctrdist.formats.arrays import plain
from ctrdist.formats.columns import fold, positions
from ctrdist.formats.dialect import partition_values, too_long
from ctrdist.formats.files import Chunk
from ctrdist.formats.lines import MAX_LINE, RowBounds


@dataclass(frozen=True, order=True)
class BadRow:
    line: int
    file: str
    column: str | None
    value: str
    problem: str
    unit: str = "line"

    def __str__(self) -> str:
        column = "" if self.column is None else f", column {self.column!r}"
        return f"{self.file}, {self.unit} {self.line}{column}: {self.value!r} {self.problem}"


@dataclass
class Raw:
    """Rows as the file has them. Code that finds an invalid cell calls `reject` on its row."""

    chunk: Chunk
    columns: dict[str, pa.Array]
    lines: np.ndarray
    bad: list[BadRow] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.good = np.ones(len(self.lines), bool)

    def reject(self, rows: np.ndarray, column: str, problem: str) -> None:
        """Marks rows as bad. `rows` is a boolean mask, or row indices."""
        rows = np.flatnonzero(rows) if rows.dtype == bool else np.unique(rows)
        for row in rows[self.good[rows]]:
            line, value = int(self.lines[row]), self.shown(column, row)
            self.bad.append(BadRow(line, self.chunk.uri, column, value, problem, self._unit))
        self.good[rows] = False

    def refuse_bad_rows(self, advice: str = "") -> None:
        if self.bad:
            raise JobError(f"{min(self.bad, key=lambda row: row.line)}{advice}")

    def shown(self, column: str, row: int) -> str:
        """A cell as a message shows it."""
        cell = plain(self.columns[column].slice(row, 1))
        if pa.types.is_temporal(cell.type) or cell.type == pa.string():
            cell = cell.cast(pa.string()).view(pa.binary())
        value = cell[0].as_py()
        value = value.decode(errors="replace") if isinstance(value, bytes) else value
        return "" if value is None else str(value)[:200]

    def place(self, row: int) -> str:
        return f"{self.chunk.uri}, {self._unit} {self.lines[row]}"

    def slices(self, count: int) -> Iterator[tuple[slice, "Raw"]]:
        """Cuts the rows into `count` runs. Each gets the bad rows that lie before the next."""
        count = max(1, min(count, len(self.lines)))
        edges = [len(self.lines) * part // count for part in range(count + 1)]
        parts = np.searchsorted(self.lines[edges[1:-1]], [row.line for row in self.bad], "right")
        for part, rows in enumerate(itertools.starmap(slice, itertools.pairwise(edges))):
            columns = {name: column[rows] for name, column in self.columns.items()}
            bad = list(itertools.compress(self.bad, parts == part))
            raw = Raw(self.chunk, columns, self.lines[rows], bad)
            raw.good &= self.good[rows]
            yield rows, raw

    @property
    def _unit(self) -> str:
        return "line" if isinstance(self.chunk.content, bytes) else "row"


def absent_columns(chunk: Chunk, wanted: Sequence[str]) -> list[str]:
    """The wanted columns that neither this chunk's file nor its partition folders have."""
    if chunk.dialect.format not in ("csv", "parquet"):
        return []
    known = {*map(fold, _own_columns(chunk)), *partition_values(chunk.uri)}
    return [name for name in wanted if fold(name) not in known]


def parse(chunk: Chunk, wanted: Sequence[str], label: str) -> Raw:
    """A column that the file lacks counts as missing. It may not lack the label, or all."""
    partition, own = partition_values(chunk.uri), set(map(fold, _own_columns(chunk)))
    absent = absent_columns(chunk, wanted)
    if len(absent) == len(wanted) and fold(label) not in own:  # a stray file, such as of scores
        absent = []
    constant = {name: None for name in absent if name != label} | {
        name: partition[fold(name)] for name in wanted if fold(name) in partition.keys() - own
    }
    wanted = [name for name in wanted if name not in constant]
    if isinstance(chunk.content, bytes):
        raw = _text(chunk, chunk.content, wanted, label)
    else:
        table, found = chunk.content, positions(chunk.uri, wanted, _own_columns(chunk))
        columns = {name: _one_array(table.column(i)) for name, i in found.items()}
        raw = Raw(chunk, columns, chunk.first + np.arange(len(table)))
    for name, value in constant.items():
        raw.columns[name] = pa.repeat(pa.scalar(value, pa.string()), len(raw.lines))
    return raw


def _own_columns(chunk: Chunk) -> Sequence[str]:
    return chunk.dialect.columns if isinstance(chunk.content, bytes) else chunk.content.column_names


def _one_array(column: pa.ChunkedArray) -> pa.Array:
    if column.num_chunks == 1:
        return column.chunk(0)  # combine_chunks would copy it
    return pa.concat_arrays([plain(chunk) for chunk in column.chunks] or [pa.nulls(0)])


def _text(chunk: Chunk, text: bytes, wanted: Sequence[str], label: str) -> Raw:
    bounds = chunk.bounds
    if (long := np.diff(bounds.offsets) > MAX_LINE + 2).any():
        raise too_long(chunk.uri, chunk.first + int(bounds.lines[long.argmax()]))
    problems = dict.fromkeys(bounds.open_quote.tolist(), "opens a quote and doesn't close it")
    if not _is_utf8(text):
        wrong = (row for row, content in enumerate(_rows(text, bounds)) if not _is_utf8(content))
        problems |= dict.fromkeys(wrong, "is not UTF-8; save the file as that")
    kept, lines = np.ones(len(bounds.lines) - 1, bool), chunk.first + bounds.lines[:-1]
    kept[list(problems)] = False
    lengths, good = np.diff(bounds.offsets)[kept], text
    if problems:  # every row gets the same line end, so that a CR and an LF can't become neighbours
        rows = [
            row.rstrip(b"\r\n") + b"\n" for row in itertools.compress(_rows(text, bounds), kept)
        ]
        lengths, good = np.array(list(map(len, rows)), int), b"".join(rows)
    offsets = np.append(0, lengths.cumsum()).astype(np.int32)
    listed = pa.StringArray.from_buffers(len(lengths), pa.py_buffer(offsets), pa.py_buffer(good))
    read = _delimited if chunk.dialect.format == "csv" else _sparse
    raw = read(chunk, listed, lines[kept], wanted, label)
    for row, problem in problems.items():
        content = text[bounds.offsets[row] : bounds.offsets[row + 1]].rstrip(b"\r\n")
        shown = content[:200].decode(errors="replace")
        raw.bad.append(BadRow(int(lines[row]), chunk.uri, None, shown, problem))
    return raw


def _rows(text: bytes, bounds: RowBounds) -> Iterator[bytes]:
    return (text[start:stop] for start, stop in itertools.pairwise(bounds.offsets.tolist()))


def _is_utf8(text: bytes) -> bool:
    return text.isascii() or len(text.decode(errors="ignore").encode()) == len(text)


def _delimited(
    chunk: Chunk, rows: pa.Array, lines: np.ndarray, wanted: Sequence[str], label: str
) -> Raw:
    """Parses CSV. `rows` holds the text of each row, and `lines` its line number."""
    dialect = chunk.dialect
    found = positions(chunk.uri, wanted, dialect.columns)
    if not len(rows):
        return Raw(chunk, dict.fromkeys(found, rows), lines)
    names = [str(i) for i in range(len(dialect.columns))]
    misfits: list[csv.InvalidRow] = []

    def set_aside(row: csv.InvalidRow) -> str:
        misfits.append(row)
        return "skip"

    table = csv.read_csv(
        pa.BufferReader(rows.buffers()[2]),
        # Blocks that fit the CPU cache parse twice as fast.
        csv.ReadOptions(column_names=names, use_threads=False, block_size=MAX_LINE + 3),
        csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char='"' if b'"' in chunk.content else False,  # it parses faster without
            newlines_in_values=bool((np.diff(chunk.bounds.lines) > 1).any()),
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            include_columns=[names[i] for i in set(found.values()) or [0]],
        ),
    )
    filler = f' \t\r\n"{dialect.delimiter}'
    bad = [
        BadRow(
            int(lines[row.number - 1]),
            chunk.uri,
            None,
            row.text[:200],
            f"has {row.actual_columns} columns, but should have {row.expected_columns}",
        )
        for row in misfits
        if row.text.strip(filler)
    ]
    kept = np.delete(np.arange(len(rows)), [row.number - 1 for row in misfits])
    if len(kept) != len(table):
        raise JobError(f"{chunk.uri}: can't tell where the rows end, from line {chunk.first} on")
    if all(column.null_count for column in table.columns):
        # Without a label, a line of bare delimiters is a row whose values are all missing.
        labelled = fold(label) in map(fold, dialect.columns)
        rest = pc.ascii_trim(rows, filler if labelled else "\r\n")
        filled = pc.binary_length(rest).to_numpy()[kept] > 0
        table, kept = (table, kept) if filled.all() else (table.filter(filled), kept[filled])
    columns = {name: table[names[i]].combine_chunks() for name, i in found.items()}
    return Raw(chunk, columns, lines[kept], bad)


def _sparse(
    chunk: Chunk, rows: pa.Array, lines: np.ndarray, wanted: Sequence[str], label: str
) -> Raw:
    """libsvm has the column `ids`, and libffm `field0`, `field1`, …: lists of `id:value`.

    Both have the column `qid`, which is missing in the rows that don't give one.
    """
    rows = pc.list_element(pc.split_pattern(rows, "#", max_splits=1), 0)
    rows = pc.ascii_trim_whitespace(rows)
    filled = pc.indices_nonzero(pc.binary_length(rows))
    words = pc.ascii_split_whitespace(rows := rows.take(filled))
    items, owners = words.values, pc.list_parent_indices(words).to_numpy()
    first = pc.list_element(words, 0)
    labels = pc.if_else(pc.match_substring(first, ":"), None, first)
    raw = Raw(chunk, {label: labels, "the line": rows}, lines[filled.to_numpy()])
    ffm = chunk.dialect.format == "libffm"
    pattern = r"^(?P<field>\d{1,9}):(?P<item>\d+:[^:]+)$" if ffm else r"^(?P<item>\d+:[^:]+)$"
    parts = pc.extract_regex(items, pattern)
    fits, known = parts.is_valid().to_numpy(False), pc.starts_with(items, "qid:").to_numpy(False)
    known[words.offsets.to_numpy()[:-1]] |= labels.is_valid().to_numpy(False)
    raw.reject(owners[~fits & ~known], "the line", f"is not label {'field:' * ffm}id:value …")
    parts, owners = parts.filter(fits), owners[fits]
    fields = parts.field("field").cast(pa.int32()).to_numpy() if ffm else np.zeros(len(parts))
    if "qid" in wanted:
        raw.columns["qid"] = pc.extract_regex(rows, r"(?:^|\s)qid:(?P<qid>\S*)").flatten()[0]
    for name in set(wanted) - {label, "qid"}:
        if not (match := re.fullmatch(r"field(\d+)" if ffm else r"ids()", name)):
            has = "field0, field1, …" if ffm else "ids"
            raise JobError(f"{chunk.uri} has no column {name!r}; {chunk.dialect.format} has {has}")
        own = fields == int(match[1] or 0)
        offsets = np.searchsorted(owners[own], np.arange(len(words) + 1)).astype(np.int32)
        raw.columns[name] = pa.ListArray.from_arrays(offsets, parts.field("item").filter(own))
    return raw
