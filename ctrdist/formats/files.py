"""Cuts raw files into chunks and pieces that any process can parse, in any order."""

import codecs
import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from ctrdist import storage
from ctrdist.base.threads import REQUESTS, ahead
from ctrdist.errors import JobError, StoreError
from ctrdist.formats import columnar
from ctrdist.formats.dialect import (
    HEAD_BYTES,
    TABLE,
    Dialect,
    FileFormat,
    ReadOptions,
    is_utf8,
    too_long,
)
from ctrdist.formats.lakes import current_files
from ctrdist.formats.lines import MAX_LINE, RowBounds, row_bounds
from ctrdist.formats.partitions import Partition, partition_of

CHUNK_BYTES = 8 * 2**20
PIECE_BYTES = 32 * 2**20
_PARQUET_PART_BYTES = 128 * 2**20
_SMALL_BYTES = 4 * 2**20
_NO_ROWS = row_bounds(b"")
_SIGNATURES = {
    b"PAR1": FileFormat.PARQUET,
    b"ARROW1\0\0": FileFormat.FEATHER,
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
}


class Span(NamedTuple):
    """One file to read, or one range of a large Parquet file's row groups."""

    number: int
    file: storage.File
    part: int = 0
    parts: int = 1


class ChunkPlace(NamedTuple):
    """Each is a number from 0."""

    file: int = 0
    part: int = 0
    chunk: int = 0


@dataclass(frozen=True)
class Chunk:
    """What is parsed at once: about `CHUNK_BYTES` of a text file, or a batch of typed rows."""

    uri: str
    content: bytes | pa.Table
    """Whole rows of UTF-8 text, or rows of a table."""
    first: int = 1
    """The number of its first line or row in the file."""
    dialect: Dialect = TABLE
    place: ChunkPlace = field(default=ChunkPlace())
    file_bytes: int = 0
    bounds: RowBounds = _NO_ROWS
    """For text: where its rows are."""
    partition: Partition = field(default_factory=dict)

    @property
    def file_number(self) -> int:
        return self.place.file

    @property
    def nbytes(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.nbytes


@dataclass(frozen=True)
class Piece:
    """What one process works on at a time: about `PIECE_BYTES` of consecutive chunks."""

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
        listed = storage.find(pattern)
        if not listed and storage.exists(pattern):
            raise JobError(f"{pattern}: no such file in it (names such as _x and .x don't count)")
        if not listed:
            raise JobError(f"{pattern}: no such file")
        files += current_files(pattern, listed)
    seen = set()
    for file in files:
        if file.uri in seen:
            raise JobError(f"{file.uri} is named twice, so its rows would count twice")
        seen.add(file.uri)
    if not any(file.size for file in files):
        raise JobError(f"{files[0].uri if files else pattern} is empty")
    return [file for file in files if file.size]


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
        is_parquet = format_of(source) is FileFormat.PARQUET
    return math.ceil(file.size / _PARQUET_PART_BYTES) if is_parquet else 1


def pieces(name: str, spans: Iterable[Span], reading: ReadOptions) -> Iterator[Piece]:
    numbers = itertools.count()

    def piece(members: list[Chunk], last: bool) -> Piece:
        file_bytes = sum(chunk.file_bytes for chunk in members)
        return Piece(f"{name}-{next(numbers):06}", tuple(members), file_bytes, last)

    pending: list[Chunk] = []
    size = 0
    for chunk in chunks_of(spans, reading):
        if pending and size > PIECE_BYTES - CHUNK_BYTES // 2:
            yield piece(pending, last=False)
            pending = []
            size = 0
        pending.append(chunk)
        size += chunk.nbytes
    if pending:
        yield piece(pending, last=True)


def chunks_of(spans: Iterable[Span], reading: ReadOptions) -> Iterator[Chunk]:
    """Yields chunks in order. Small files are read concurrently, as each takes a few requests."""

    def read(span: Span) -> Iterable[Chunk]:
        unread = chunks(span, reading)
        return list(unread) if span.file.size < _SMALL_BYTES else unread

    return itertools.chain.from_iterable(ahead(read, spans, REQUESTS))


def chunks(span: Span, reading: ReadOptions) -> Iterator[Chunk]:
    with opened(span.file.uri) as source:
        try:
            stored_as = format_of(source)
            if isinstance(stored_as, FileFormat):
                yield from _table_chunks(source, stored_as, span, reading.wanted)
            else:
                yield from _text_chunks(source, stored_as, span, reading)
        except (pa.ArrowInvalid, OSError, JobError) as error:
            if not isinstance(error, StoreError):
                _check_unchanged(source, span.file)
            raise
        _check_unchanged(source, span.file)


def _check_unchanged(source: storage.Source, listed: storage.File) -> None:
    """Fails if the file changed mid-read, which would otherwise go unseen or look like damage."""
    if source.size != listed.size or source.replaced():
        raise JobError(f"{listed.uri} changed while it was read; run again once it is complete")


@contextlib.contextmanager
def opened(uri: str) -> Iterator[storage.Source]:
    try:
        with storage.decoding(uri, lambda cause: JobError(f"can't read {uri}: {cause}")) as source:
            yield source
    except UnicodeError as error:
        raise JobError(f"{uri} is not in the job's data.encoding: {error}") from None


def format_of(source: storage.Source) -> FileFormat | str | None:
    """What the file's signature says: a `FileFormat` of typed columns, or text's compression."""
    start = source.read_at(8, 0)
    # A header may start with these letters too, but an ORC file also has them before its last byte.
    if (
        start.startswith(b"ORC")
        and source.size > 7
        and source.read_at(3, source.size - 4) == b"ORC"
    ):
        return FileFormat.ORC
    return next((name for mark, name in _SIGNATURES.items() if start.startswith(mark)), None)


def text_head(source: storage.Source, codec: str | None, encoding: str | None) -> bytes:
    """Empty if the file holds only white space."""
    _check_encoding(source, codec, encoding)
    return _head_of(_as_utf8(source.start(HEAD_BYTES, codec), encoding).read(HEAD_BYTES))


def _check_encoding(source: storage.Source, codec: str | None, encoding: str | None) -> None:
    """An encoding such as windows-1252 takes any bytes, so it would garble UTF-8 in silence."""
    if not encoding or codecs.lookup(encoding).name.startswith("utf"):
        return
    whole_lines, _, _ = source.start(HEAD_BYTES, codec).read(HEAD_BYTES).rpartition(b"\n")
    if not whole_lines.isascii() and is_utf8(whole_lines):
        raise JobError(
            f"{source.uri} is in UTF-8, but the job's data.encoding is {encoding}; save it in that "
            "encoding or as Parquet, or change the key"
        )


def _head_of(text: bytes) -> bytes:
    head = text[:HEAD_BYTES].removeprefix(codecs.BOM_UTF8)
    return head if head.strip() or len(text) >= HEAD_BYTES else b""


def _as_utf8(stream: pa.NativeFile, encoding: str | None) -> pa.NativeFile:
    return pa.transcoding_input_stream(stream, encoding or "utf-8", "utf-8")


def _text_chunks(
    source: storage.Source, codec: str | None, span: Span, reading: ReadOptions
) -> Iterator[Chunk]:
    _check_encoding(source, codec, reading.encoding)
    stream = _as_utf8(source.stream(codec), reading.encoding)
    text = stream.read(CHUNK_BYTES)
    head = _head_of(text)
    if not head:
        return
    dialect = reading.dialect_of(source.uri, head)
    head_rows = dialect.row_bounds(head)
    text = text.removeprefix(codecs.BOM_UTF8)[head_rows.offsets[dialect.skip] :]
    line = int(head_rows.lines[dialect.skip]) + 1
    partition = partition_of(span.file)
    reported_bytes = 0
    for number in itertools.count():
        more = stream.read(CHUNK_BYTES)
        rows = dialect.row_bounds(text, final=not more)
        end = rows.offsets[-1]
        if end:
            file_bytes = source.streamed() - reported_bytes
            place = ChunkPlace(span.number, 0, number)
            yield Chunk(source.uri, text[:end], line, dialect, place, file_bytes, rows, partition)
            line += int(rows.lines[-1])
            reported_bytes += file_bytes
        if not more:
            return
        if len(text) - end > MAX_LINE + 1:
            raise too_long(source.uri, line)
        text = text[end:] + more


def _table_chunks(
    source: storage.Source, stored_as: FileFormat, span: Span, wanted: Sequence[str]
) -> Iterator[Chunk]:
    read = columnar.read_batches(source, stored_as, wanted, span.part, span.parts)
    partition = partition_of(span.file)
    row = read.rows_before + 1
    for number, batch in enumerate(read.batches):
        yield Chunk(
            source.uri,
            pa.table(batch),
            first=row,
            place=ChunkPlace(span.number, span.part, number),
            file_bytes=span.file.size * len(batch) // (read.file_rows or 1),
            partition=partition,
        )
        row += len(batch)
