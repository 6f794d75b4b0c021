"""How a file is to be parsed. `suggest` decides that, from the job and the file's first lines."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ctrdist.config.section import MAX_COLUMNS
from ctrdist.errors import JobError
from ctrdist.formats.lines import MAX_LINE, RowBounds, row_bounds

HEAD_BYTES = MAX_LINE + 2**16
"""A text file's *head* is so many of its first bytes, as UTF-8 without a byte-order mark."""
ENCODING_ADVICE = (
    "name its encoding in data.encoding (for `ctrdist init`, in --encoding), such as windows-1252 "
    "or utf-16"
)


class FileFormat(enum.StrEnum):
    """The values of `data.format`."""

    CSV = "csv"
    JSONL = "jsonl"
    LIBSVM = "libsvm"
    LIBFFM = "libffm"
    PARQUET = "parquet"
    ORC = "orc"
    FEATHER = "feather"

    @property
    def is_sparse(self) -> bool:
        return self in (FileFormat.LIBSVM, FileFormat.LIBFFM)


class Quoting(enum.Enum):
    """What `"` means at the start of a delimited value."""

    OFF = enum.auto()
    """It is plain text."""
    ON = enum.auto()
    """It encloses the value, whatever that holds."""
    CHECKED = enum.auto()
    """It encloses the value, but a row is bad if that value would hold whole rows."""


@dataclass(frozen=True)
class Dialect:
    format: FileFormat
    delimiter: str = ","
    quoting: Quoting = Quoting.OFF
    columns: tuple[str, ...] = ()
    """For delimited text, all in their order. For JSON lines, the keys in the file's head."""
    skip: int = 0
    """Rows before the first row of data: the header, and any title above it."""

    def row_bounds(self, text: bytes, final: bool = True) -> RowBounds:
        if self.quoting is Quoting.OFF:
            return row_bounds(text, final=final)
        width = len(self.columns) if self.quoting is Quoting.CHECKED else 0
        return row_bounds(text, self.delimiter, final, width)


TABLE = Dialect(FileFormat.PARQUET)
"""Stands for all rows that come as Arrow tables, and need no parsing."""


@dataclass(frozen=True)
class ReadOptions:
    """What to read from each file, and how."""

    wanted: Sequence[str]
    encoding: str | None
    """That of text. None is UTF-8."""
    dialect_of: Callable[[str, bytes], Dialect]
    """Takes a text file's URI and its head. It is asked once each time that a file is read."""


def too_long(uri: str, line: int) -> JobError:
    return JobError(f"{uri}, line {line}: longer than the limit of {MAX_LINE:,} bytes")


def check_width(uri: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise JobError(f"{uri} has {columns:,} columns; the limit is {MAX_COLUMNS:,}")


def is_utf8(text: bytes) -> bool:
    return text.isascii() or len(text.decode(errors="ignore").encode()) == len(text)
