"""What the head of a text file shows, whichever columns are wanted of it."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ctrdist.config.data import TABLE_FORMATS, Data
from ctrdist.errors import JobError
from ctrdist.formats.dialect import HEAD_BYTES, FileFormat, Quoting, check_width, too_long
from ctrdist.formats.json_lines import record_in
from ctrdist.formats.lines import MAX_LINE, row_bounds
from ctrdist.suggest import foreign

_FIRST_ROWS = 30
_DELIMITERS = "\t,;|"
_LABEL_AND_QID = r"([^\s,;:]+\s+)?(qid:\S+\s+)?"
_SPARSE_ROWS = {
    FileFormat.LIBFFM: re.compile(_LABEL_AND_QID + r"\d+:[^\s:,;]+:[^\s:,;]+(\s+\d+:\S+)*"),
    FileFormat.LIBSVM: re.compile(_LABEL_AND_QID + r"\d+:[^\s:,;]+(\s+\d+:\S+)*"),
}
csv.field_size_limit(max(csv.field_size_limit(), HEAD_BYTES))


class Grid(NamedTuple):
    """The cells of a file's first rows, under one way of splitting them."""

    delimiter: str
    quoting: Quoting
    rows: list[list[str]]

    @property
    def width(self) -> int:
        return _usual_width(self.rows)


def text_format(uri: str, head: bytes, data: Data) -> FileFormat:
    """The format that the file looks like. Refuses one that ctrdist doesn't read."""
    foreign.refuse_by_signature(uri, head)
    if data.format in TABLE_FORMATS:
        raise JobError(f"{uri} is text, but the job's data.format is {data.format}")
    if _is_json_lines(head, data):
        return FileFormat.JSONL
    if not data.columns:
        foreign.refuse_json_document(uri, head)
    if len(re.split(rb"[\r\n]", head, maxsplit=1)[0]) > MAX_LINE:
        raise too_long(uri, 1)
    return _sparse_format(head) or FileFormat.CSV


def json_keys(uri: str, head: bytes) -> tuple[str, ...]:
    """In the order in which they first come up."""
    keys = dict.fromkeys(key for line in _lines(head) for key in record_in(line) or ())
    check_width(uri, len(keys))
    return tuple(keys)


def first_lines(head: bytes) -> list[str]:
    return [line.decode(errors="replace") for line in itertools.islice(_lines(head), _FIRST_ROWS)]


def grid_of(uri: str, head: bytes, delimiter: str | None, quoting: bool | None) -> Grid:
    """What is None is decided by the head."""
    if delimiter and (not delimiter.isascii() or delimiter in '"\r\n\0'):
        raise JobError(f"data.delimiter can't be {delimiter!r}; use another ASCII character")
    delimiter = delimiter or _likely_delimiter(head)
    if quoting is None:
        chosen = Quoting.OFF if _has_plain_quotes(head, delimiter) else Quoting.CHECKED
    else:
        chosen = Quoting.ON if quoting else Quoting.OFF
    rows = _first_rows(head, delimiter, chosen)
    check_width(uri, max(map(len, rows)))
    return Grid(delimiter, chosen, rows)


def _lines(head: bytes) -> Iterator[bytes]:
    """Those that aren't blank, without white space around them."""
    lines = (match[0].strip() for match in re.finditer(rb"[^\r\n]+", head))
    return filter(None, lines)


def _is_json_lines(head: bytes, data: Data) -> bool:
    """Lines of something else may stand among the objects. They are bad rows."""
    lines = list(itertools.islice(_lines(head), _FIRST_ROWS))
    is_object = [record_in(line) is not None for line in lines]
    if data.format == FileFormat.JSONL:
        return any(is_object)
    return any(is_object[:1]) or 2 * sum(is_object) > len(lines)


def _sparse_format(head: bytes) -> FileFormat | None:
    """libsvm or libffm if most rows are such, and no header stands above them."""
    uncommented = (line.partition(b"#")[0].strip() for line in _lines(head))
    with_ids = (line for line in uncommented if re.search(rb"[\s:,;|]", line))
    rows = [line.decode(errors="replace") for line in itertools.islice(with_ids, _FIRST_ROWS)]
    for sparse, pattern in _SPARSE_ROWS.items():
        fits = [bool(pattern.fullmatch(row)) for row in rows]
        if 2 * sum(fits) > len(rows):
            has_header = not fits[0] and rows[0].lstrip('"')[:1].isalpha()
            return None if has_header else sparse
    return None


def _likely_delimiter(head: bytes) -> str:
    """The one that makes the most rows equally wide."""

    def agreeing_rows(delimiter: str) -> int:
        rows = _first_rows(head, delimiter, Quoting.ON)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return max(widths.values(), default=0)

    present = [delimiter for delimiter in _DELIMITERS if delimiter.encode() in head]
    return max(present, key=agreeing_rows, default="\t")


def _has_plain_quotes(head: bytes, delimiter: str) -> bool:
    """Tab-separated text is often written with no quoting at all. Then every line has all its tabs,
    and quotes that were taken for special would not pair up within the rows."""
    if delimiter != "\t" or b'"' not in head:
        return False
    lines = [line for line in head.splitlines() if b"\t" in line]
    is_whole = len(head) < HEAD_BYTES - len("\ufeff".encode())
    tabs = np.array([line.count(b"\t") for line in (lines if is_whole else lines[:-1])])
    if not len(tabs) or (tabs != tabs[0]).any():
        return False
    bounds = row_bounds(head, delimiter, final=is_whole, width=int(tabs[0]) + 1)
    return len(bounds.open_quote) + len(bounds.encloses_rows) > 0


def _first_rows(head: bytes, delimiter: str, quoting: Quoting) -> list[list[str]]:
    is_quoted = quoting is not Quoting.OFF
    offsets = row_bounds(head, delimiter if is_quoted else None).offsets[: _FIRST_ROWS + 1]
    rows = []
    for start, stop in itertools.pairwise(offsets):
        text = head[start:stop].decode(errors="replace")
        reader = csv.reader([text], delimiter=delimiter, quotechar='"' if is_quoted else None)
        rows.append([cell.strip() for cell in next(reader, [])])
    return rows


def _usual_width(rows: Iterable[Sequence[str]]) -> int:
    widths = Counter(len(row) for row in rows if any(row))
    return max(widths, key=widths.__getitem__, default=0)
