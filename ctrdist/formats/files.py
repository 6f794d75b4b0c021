"""Cuts raw files into pieces that any process can parse, in any order."""

import codecs
import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ctrdist import storage
from ctrdist.base.threads import REQUESTS, ahead
from ctrdist.config.data import Data
from ctrdist.errors import JobError, StoreError
from ctrdist.formats import dialect
from ctrdist.formats.columns import fold, positions
from ctrdist.formats.dialect import Dialect
from ctrdist.formats.lakes import current_files
from ctrdist.formats.lines import MAX_LINE, RowBounds, row_bounds

CHUNK_BYTES = 8 * 2**20
PIECE_BYTES = 32 * 2**20
_PARQUET_PART_BYTES = 128 * 2**20
_SMALL_BYTES = 4 * 2**20
_NO_ROWS = row_bounds(b"")
_MAGIC = {b"PAR1": "parquet", b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}


class Span(NamedTuple):
    """One file to read, or one range of a large Parquet file's row groups."""

    number: int
    file: storage.File
    part: int = 0
    parts: int = 1


@dataclass(frozen=True)
class Chunk:
    """What is parsed at once: about `CHUNK_BYTES` of a text file, or a batch of Parquet rows."""

    uri: str
    content: bytes | pa.Table
    """Whole rows of text, or rows of a table."""
    first: int = 1
    """The number of its first line or row in the file."""
    dialect: Dialect = Dialect("parquet")
    place: tuple[int, ...] = ()
    """(file, part, chunk) numbers."""
    file_bytes: int = 0
    bounds: RowBounds = _NO_ROWS
    """For text: where its rows are."""

    @property
    def file_number(self) -> int:
        return self.place[0]


@dataclass(frozen=True)
class Piece:
    """One task's work: about `PIECE_BYTES` of consecutive chunks, from one file or several."""

    name: str
    """Names sort in the order of the input."""
    chunks: tuple[Chunk, ...]
    file_bytes: int
    last: bool = False
    """Whether it is the last piece of its group of files (see `group_files`)."""


def find_files(patterns: Iterable[str]) -> list[storage.File]:
    """Files of no bytes, which Spark and Hadoop leave for parts without rows, are passed over."""
    files: list[storage.File] = []
    for pattern in patterns:
        if not (found := storage.find(pattern)):
            raise JobError(f"{pattern}: no such file" + " in it" * storage.exists(pattern))
        files += current_files(pattern, found)
    seen = set()
    for file in files:
        if file.uri in seen:
            raise JobError(f"{file.uri} is named twice, so its rows would count twice")
        seen.add(file.uri)
    if not any(file.size for file in files):
        raise JobError(f"{files[0].uri if files else pattern} is empty")
    return [file for file in files if file.size]


def check_columns(files: Sequence[storage.File], data: Data, wanted: Sequence[str]) -> None:
    """Refuses a column that no file has. One that only some files have is missing in the others."""
    names: dict[str, str] = {}
    # The first file nearly always has them all, and the last is the likeliest to have a new one.
    for some in (files[:1], files[:0:-1]):
        for found in ahead(lambda file: columns_of(file.uri, data, wanted), some, REQUESTS):
            names |= {fold(name): name for name in found}
            if all(fold(name) in names for name in wanted):
                return
    if names:
        others = f", like the other {len(files) - 1:,} file(s)," * (len(files) > 1)
        positions(files[0].uri + others, wanted, list(names.values()))


def columns_of(uri: str, data: Data, wanted: Sequence[str]) -> list[str]:
    with opened(uri) as source:
        if (kind := format_of(source)) == "parquet" or data.format == "parquet":
            names = source.parquet().schema_arrow.names
        elif (head := dialect.text_head(uri, source.head(dialect.HEAD_BYTES, kind))).strip():
            found = dialect.sniff(uri, head, data, wanted)
            names = found.columns if found.format == "csv" else wanted
        else:
            return []
    return [*names, *dialect.partition_values(uri)]


def group_files(files: Sequence[storage.File]) -> list[list[Span]]:
    """Groups the files, one group per reader: a large file, a part of one, or many small files."""
    groups: list[list[Span]] = []
    size = PIECE_BYTES
    for number, (file, parts) in enumerate(zip(files, ahead(_parts, files, REQUESTS), strict=True)):
        for part in range(parts):
            if size + file.size // parts > PIECE_BYTES:
                groups.append([])
                size = 0
            groups[-1].append(Span(number, file, part, parts))
            size += file.size // parts
    return groups


def _parts(file: storage.File) -> int:
    if file.size <= _PARQUET_PART_BYTES:
        return 1
    with opened(file.uri) as source:
        return -(-file.size // _PARQUET_PART_BYTES) if format_of(source) == "parquet" else 1


def pieces(name: str, spans: Iterable[Span], data: Data, wanted: Sequence[str]) -> Iterator[Piece]:
    held, size, numbers = list[Chunk](), 0, itertools.count()

    def piece(last: bool) -> Piece:
        return Piece(
            f"{name}-{next(numbers):06}", tuple(held), sum(c.file_bytes for c in held), last
        )

    for chunk in chunks_of(spans, data, wanted):
        if held and size > PIECE_BYTES - CHUNK_BYTES // 2:
            yield piece(last=False)
            held, size = [], 0
        held.append(chunk)
        size += len(chunk.content) if isinstance(chunk.content, bytes) else chunk.content.nbytes
    if held:
        yield piece(last=True)


def chunks_of(spans: Iterable[Span], data: Data, wanted: Sequence[str]) -> Iterator[Chunk]:
    """Yields chunks in order. Small files are read concurrently, as each takes a few requests."""

    def read(span: Span) -> Iterable[Chunk]:
        found = chunks(span, data, wanted)
        return list(found) if span.file.size < _SMALL_BYTES else found

    return itertools.chain.from_iterable(ahead(read, spans, REQUESTS))


def chunks(span: Span, data: Data, wanted: Sequence[str]) -> Iterator[Chunk]:
    with opened(span.file.uri) as source:
        try:
            if (kind := format_of(source)) == "parquet" or data.format == "parquet":
                yield from _parquet_chunks(source, span, wanted)
            else:
                yield from _text_chunks(source, kind, span, data, wanted)
        except (pa.ArrowInvalid, OSError, JobError) as error:
            if not isinstance(error, StoreError):
                _check_unchanged(source, span.file)
            raise
        _check_unchanged(source, span.file)


def _check_unchanged(source: storage.Source, listed: storage.File) -> None:
    """Fails if the file changed mid-read, which would otherwise go unseen or look like damage."""
    if source.size != listed.size or source.replaced():
        raise JobError(f"{listed.uri} changed while it was read; run again once it is complete")


def opened(uri: str) -> contextlib.AbstractContextManager[storage.Source]:
    return storage.decoding(uri, lambda cause: JobError(f"can't read {uri}: {cause}"))


def format_of(source: storage.Source) -> str | None:
    """`parquet`, `gzip` or `zstd`, by the file's first bytes. None for plain text."""
    magic = source.read_at(4, 0)
    return next((name for start, name in _MAGIC.items() if magic.startswith(start)), None)


def _text_chunks(
    source: storage.Source, codec: str | None, span: Span, data: Data, wanted: Sequence[str]
) -> Iterator[Chunk]:
    uri, stream = source.uri, source.stream(codec)
    text = stream.read(CHUNK_BYTES)
    if not (head := dialect.text_head(uri, text)).strip() and len(text) < dialect.HEAD_BYTES:
        return
    found = dialect.sniff(uri, head, data, wanted)
    header = row_bounds(head, found.quoting)
    text = text.removeprefix(codecs.BOM_UTF8)[header.offsets[found.skip] :]
    line, reported = int(header.lines[found.skip]) + 1, 0
    for number in itertools.count():
        more = stream.read(CHUNK_BYTES)
        rows = row_bounds(text, found.quoting, final=not more)
        if end := rows.offsets[-1]:
            read = source.streamed() - reported
            yield Chunk(uri, text[:end], line, found, (span.number, 0, number), read, rows)
            line += int(rows.lines[-1])
            reported += read
        if not more:
            return
        if len(text) - end > MAX_LINE + 1:
            raise dialect.too_long(uri, line)
        text = text[end:] + more


def _parquet_chunks(source: storage.Source, span: Span, wanted: Sequence[str]) -> Iterator[Chunk]:
    uri = span.file.uri
    parquet = source.parquet(buffer_size=2**18)
    present, names = parquet.schema_arrow.names, {fold(name) for name in wanted}
    dialect.check_width(uri, len(present))
    sizes = [parquet.metadata.row_group(i).num_rows for i in range(parquet.num_row_groups)]
    start, stop = (len(sizes) * part // span.parts for part in (span.part, span.part + 1))
    columns = [name for name in present if fold(name) in names]
    # Under `legacy: [chunk_draws]`, chunks seed the random split, so this formula must stay.
    width = len(columns) if len(columns) >= len(names) else len(present)
    rows = min(2**15, max(2**10, 2**21 // max(width, 1)))
    columns = columns or present[:1]
    source.fetch(parquet, range(start, stop), columns)
    batches = _batches(parquet, rows, range(start, stop), columns)
    row = sum(sizes[:start]) + 1
    for number, batch in enumerate(batches if start < stop else ()):
        read = span.file.size * len(batch) // (sum(sizes) or 1)
        place = (span.number, span.part, number)
        yield Chunk(uri, pa.table(batch), row, place=place, file_bytes=read)
        row += len(batch)


def _batches(
    parquet: pq.ParquetFile, rows: int, groups: range, columns: list[str]
) -> Iterator[pa.RecordBatch]:
    """Decoding takes three times the values' size, so long lists are decoded in parts and joined.

    Not beside a dictionary column, for which Arrow also ends a batch with each row group.
    """
    paths, stored = parquet.reader.column_paths, [parquet.metadata.row_group(i) for i in groups]
    leaves = [i for i, path in enumerate(paths) if len(path) > 1 and path[0] in columns]
    items = sum(group.column(i).num_values for group in stored for i in leaves)
    long = items * rows > 2**21 * sum(group.num_rows for group in stored)
    kinds = (str(field.type) for field in parquet.schema_arrow if field.name in columns)
    parts = math.gcd(rows, 32) if long and not any("dictionary" in kind for kind in kinds) else 1
    small = parquet.iter_batches(rows // parts, list(groups), columns, use_threads=False)
    while some := list(itertools.islice(small, parts)):
        batch, some = pa.concat_batches(some) if len(some) > 1 else some[0], []
        yield batch
