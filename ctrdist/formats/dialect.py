"""What a file's first lines say about it: its format, its delimiter and its columns."""

import codecs
import csv
import itertools
import re
import urllib.parse
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ctrdist.config.data import Data
from ctrdist.config.section import MAX_COLUMNS
from ctrdist.errors import JobError
from ctrdist.formats.columns import fold
from ctrdist.formats.lines import MAX_LINE, row_bounds

HEAD_BYTES = MAX_LINE + 2**16
"""How much of a text file decides its dialect."""

_HEAD_ROWS = 30
_LABEL_AND_QID = r"([^\s,;:]+\s+)?(qid:\S+\s+)?"
_SPARSE = {
    "libffm": re.compile(_LABEL_AND_QID + r"\d+:[^\s:,;]+:[^\s:,;]+(\s+\d+:\S+)*"),
    "libsvm": re.compile(_LABEL_AND_QID + r"\d+:[^\s:,;]+(\s+\d+:\S+)*"),
}
csv.field_size_limit(max(csv.field_size_limit(), HEAD_BYTES))


@dataclass(frozen=True)
class Dialect:
    format: str
    delimiter: str = ","
    columns: tuple[str, ...] = ()
    skip: int = 0
    """Rows before the first row of data: the header, and any title above it."""

    @property
    def quoting(self) -> str | None:
        """The delimiter, if the format lets quoted values span lines."""
        return self.delimiter if self.format == "csv" else None


def text_head(uri: str, content: bytes) -> bytes:
    """The start of a text file, without a byte-order mark. Refuses what is not text."""
    head = content[:HEAD_BYTES].removeprefix(codecs.BOM_UTF8)
    first = re.split(rb"[\r\n]", head, maxsplit=1)[0]
    if b"\0" in first or first.startswith((b"\xff\xfe", b"\xfe\xff", b"BZh", b"\xfd7zXZ")):
        raise JobError(f"{uri} is neither Parquet nor UTF-8 text, plain, gzip or zstd")
    if len(first) > MAX_LINE:
        raise too_long(uri, 1)
    return head


def too_long(uri: str, line: int) -> JobError:
    return JobError(f"{uri}, line {line}: longer than the limit of {MAX_LINE:,} bytes")


def sparse_format(head: bytes) -> str | None:
    """`libsvm` or `libffm` if most rows are such, and no header stands above them."""
    lines = (line[0].partition(b"#")[0].strip() for line in re.finditer(rb"[^\r\n]+", head))
    with_ids = (line.decode(errors="replace") for line in lines if re.search(rb"[\s:,;|]", line))
    rows = list(itertools.islice(with_ids, _HEAD_ROWS))
    for name, pattern in _SPARSE.items():
        fits = [bool(pattern.fullmatch(row)) for row in rows]
        if 2 * sum(fits) > len(rows) and (fits[0] or not rows[0].lstrip('"')[:1].isalpha()):
            return name
    return None


def head_rows(uri: str, head: bytes, delimiter: str | None) -> tuple[str, list[list[str]]]:
    """The delimiter, and the first rows' cells. If none is given, the one that makes the most rows
    equally wide is chosen."""

    def cells(delimiter: str) -> list[list[str]]:
        offsets = row_bounds(head, delimiter).offsets[: _HEAD_ROWS + 1]
        rows = (head[a:b].decode(errors="replace") for a, b in itertools.pairwise(offsets))
        return [[c.strip() for c in next(csv.reader([s], delimiter=delimiter), [])] for s in rows]

    def agreeing(delimiter: str) -> int:
        widths = Counter(len(row) for row in cells(delimiter) if len(row) > 1)
        return max(widths.values(), default=0)

    if delimiter and (not delimiter.isascii() or delimiter in '"\r\n\0'):
        raise JobError(f"data.delimiter can't be {delimiter!r}; use another ASCII character")
    delimiter = delimiter or max(
        (d for d in "\t,;|" if d.encode() in head), key=agreeing, default="\t"
    )
    rows = cells(delimiter)
    check_width(uri, max(map(len, rows)))
    return delimiter, rows


def check_width(uri: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise JobError(f"{uri} has {columns:,} columns; the limit is {MAX_COLUMNS:,}")


def usual_width(rows: Iterable[Sequence[str]]) -> int:
    return next(iter(Counter(len(row) for row in rows if any(row)).most_common(1)), (0, 0))[0]


def sniff(uri: str, head: bytes, data: Data, wanted: Sequence[str]) -> Dialect:
    """A header is a line that names the wanted columns. Without one, `data.columns` names them."""
    kind = data.format if data.format in ("csv", *_SPARSE) else sparse_format(head) or "csv"
    if kind != "csv":
        return Dialect(kind)
    delimiter, rows = head_rows(uri, head, data.delimiter)
    names = {fold(name) for name in wanted}
    hits = [len(names & {fold(cell) for cell in row}) for row in rows]
    if max(hits) > (len(names) // 2 if data.columns else 0):
        at = hits.index(max(hits))
        for number, row in enumerate(rows[:at], 1):
            if sum(map(bool, row)) > max(2, len(rows[at]) // 2):
                raise JobError(f"{uri}, line {number}: a row above the header in line {at + 1}")
        return Dialect(kind, delimiter, tuple(rows[at]), at + 1)
    if data.delimiter and len(wanted) > 1 and usual_width(rows) == 1:
        raise JobError(f"{uri} is not delimited by {delimiter!r}, the job's data.delimiter")
    if not data.columns:
        raise JobError(
            f"{uri}: no header names the column {wanted[0]!r}; if the file has none, list its "
            "columns in data.columns"
        )
    # Rows to score may lack the label, or every column that scoring doesn't read.
    unlabelled = [name for name in data.columns if name != data.label or name in wanted]
    needed = [name for name in data.columns if fold(name) in names]
    shorter = [unlabelled, needed] if data.label not in wanted else []
    fitting = (columns for columns in shorter if len(columns) == usual_width(rows))
    return Dialect(kind, delimiter, tuple(next(fitting, data.columns)))


def partition_values(uri: str) -> dict[str, str]:
    """The Hive partition columns in a path: the folder `day=3/` gives the column `day`."""
    pairs = re.findall(r"([^/=]+)=([^/]*)(?=/)", uri.replace("__HIVE_DEFAULT_PARTITION__", ""))
    return {fold(key): urllib.parse.unquote(value) for key, value in pairs}
