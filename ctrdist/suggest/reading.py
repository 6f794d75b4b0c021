"""Reads the rows of files and frames, with what the job leaves unsaid decided for each file."""

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence

from ctrdist import storage
from ctrdist.base.threads import REQUESTS, ahead
from ctrdist.config.data import Data
from ctrdist.formats import columnar, files, frames
from ctrdist.formats.columns import fold, positions
from ctrdist.formats.dialect import FileFormat, ReadOptions
from ctrdist.formats.files import Chunk, Piece, Span
from ctrdist.formats.frames import Rows
from ctrdist.formats.partitions import folder_values, partition_of
from ctrdist.suggest.dialects import dialect_of


def chunks(span: Span, data: Data, wanted: Sequence[str]) -> Iterator[Chunk]:
    return files.chunks(span, _reading(data, wanted))


def chunks_of(spans: Iterable[Span], data: Data, wanted: Sequence[str]) -> Iterator[Chunk]:
    return files.chunks_of(spans, _reading(data, wanted))


def pieces(name: str, spans: Iterable[Span], data: Data, wanted: Sequence[str]) -> Iterator[Piece]:
    return files.pieces(name, spans, _reading(data, wanted))


def chunks_in(
    rows: Rows, data: Data, wanted: Sequence[str], optional: Collection[str] = ()
) -> Iterator[Chunk]:
    """In the order of the rows. They may lack the `optional` columns, which then are missing."""
    paths = frames.paths_in(rows)
    if not paths:
        yield from frames.frame_chunks(rows, wanted, optional)
        return
    listed = files.find_files(paths)
    data = data.for_scoring()
    check_columns(listed, data, [name for name in wanted if name not in optional])
    yield from chunks_of((Span(number, file) for number, file in enumerate(listed)), data, wanted)


def chunks_to_score(
    rows: Rows, data: Data, wanted: Sequence[str], optional: Collection[str] = ()
) -> Iterator[Chunk]:
    """Like `chunks_in`, but each dict must have every column that is not `optional`."""
    return chunks_in(frames.checked_for_scoring(rows, wanted, optional), data, wanted, optional)


def check_columns(listed: Sequence[storage.File], data: Data, wanted: Sequence[str]) -> None:
    """Refuses a column that no file has. One that only some files have is missing in the others."""

    def columns_in(file: storage.File) -> list[str]:
        stored = _stored_columns(file.uri, data, wanted)
        return [*stored, *partition_of(file)] if stored is not None else []

    seen: dict[str, str] = {}
    # The first file nearly always has them all, and the last is the likeliest to have a new one.
    for some in (listed[:1], reversed(listed[1:])):
        for columns in ahead(columns_in, some, REQUESTS):
            seen |= {fold(name): name for name in columns}
            if all(fold(name) in seen for name in wanted):
                return
    if seen:
        others = f", like the other {len(listed) - 1:,} file(s)," if len(listed) > 1 else ""
        positions(listed[0].uri + others, wanted, list(seen.values()))


def names_in(rows: Rows, data: Data, wanted: Sequence[str]) -> list[str]:
    """The columns of rows in memory, or of the first of some files."""
    paths = frames.paths_in(rows)
    if paths:
        return columns_of(files.find_files(paths)[0].uri, data.for_scoring(), wanted)
    return list(frames.column_names(rows))


def columns_of(uri: str, data: Data, wanted: Sequence[str]) -> list[str]:
    """Those of the file, and of the partition folders above it."""
    stored = _stored_columns(uri, data, wanted)
    return [*stored, *folder_values(uri)] if stored is not None else []


def _stored_columns(uri: str, data: Data, wanted: Sequence[str]) -> Sequence[str] | None:
    """None for text of nothing but white space."""
    with files.opened(uri) as source:
        stored_as = files.format_of(source)
        if isinstance(stored_as, FileFormat):
            return list(columnar.schema_of(source, stored_as).names)
        head = files.text_head(source, stored_as, data.encoding)
    if not head:
        return None
    dialect = dialect_of(data, wanted, uri, head)
    return wanted if dialect.format.is_sparse else dialect.columns


def _reading(data: Data, wanted: Sequence[str]) -> ReadOptions:
    return ReadOptions(wanted, data.encoding, functools.partial(dialect_of, data, wanted))
