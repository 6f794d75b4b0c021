"""Raw files, cut into pieces that can be parsed anywhere and in any order."""

import codecs
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrdist import storage
from ctrdist.config.data import Data
from ctrdist.data.dialect import MAX_LINE, Dialect, check_width, fold, sniff, too_long
from ctrdist.errors import JobError

CHUNK_BYTES = 8 * 2**20
PIECE_BYTES = 32 * 2**20
_PARQUET_PART_BYTES = 128 * 2**20
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}


class Span(NamedTuple):
    """A file, or one part of a large Parquet file's row groups."""

    number: int
    file: storage.File
    part: int = 0
    parts: int = 1


@dataclass(frozen=True)
class Chunk:
    uri: str
    content: bytes | pa.Table
    """Whole lines, or rows of a table."""
    first: int = 1
    """The number of its first line or row in the file."""
    dialect: Dialect = Dialect("parquet")
    place: tuple[int, ...] = ()
    """Which chunk of which file it is: the seed of what is drawn for its rows."""
    file_bytes: int = 0


@dataclass(frozen=True)
class Piece:
    name: str
    """Names sort in the order of the input."""
    chunks: tuple[Chunk, ...]
    file_bytes: int


def find_files(patterns: Iterable[str]) -> list[storage.File]:
    files: list[storage.File] = []
    for pattern in patterns:
        if not (found := storage.find(pattern)):
            raise JobError(f"{pattern}: no such file" + " in it" * storage.exists(pattern))
        files += found
    seen = set()
    for file in files:
        if not file.size:
            raise JobError(f"{file.uri} is empty")
        if file.uri in seen:
            raise JobError(f"{file.uri} is named twice, so its rows would count twice")
        seen.add(file.uri)
    return files


def group_files(files: Sequence[storage.File]) -> list[list[Span]]:
    """What each reader gets: one large file or a part of it, or many small ones."""
    groups: list[list[Span]] = []
    size = PIECE_BYTES
    for number, file in enumerate(files):
        large = file.size > _PARQUET_PART_BYTES and is_parquet(file.uri)
        parts = -(-file.size // _PARQUET_PART_BYTES) if large else 1
        for part in range(parts):
            if size + file.size // parts > PIECE_BYTES:
                groups.append([])
                size = 0
            groups[-1].append(Span(number, file, part, parts))
            size += file.size // parts
    return groups


def pieces(name: str, spans: Iterable[Span], data: Data, wanted: Sequence[str]) -> Iterator[Piece]:
    remaining = itertools.chain.from_iterable(chunks(span, data, wanted) for span in spans)
    for number in itertools.count():
        held, size = [], 0
        for chunk in remaining:
            held.append(chunk)
            size += len(chunk.content) if isinstance(chunk.content, bytes) else chunk.content.nbytes
            if size > PIECE_BYTES - CHUNK_BYTES // 2:
                break
        if not held:
            return
        yield Piece(f"{name}-{number:06}", tuple(held), sum(chunk.file_bytes for chunk in held))


def chunks(span: Span, data: Data, wanted: Sequence[str]) -> Iterator[Chunk]:
    with reading(span.file.uri):
        if data.format == "parquet" or is_parquet(span.file.uri):
            yield from _parquet_chunks(span, wanted)
        else:
            yield from _text_chunks(span, data, wanted)


@contextlib.contextmanager
def reading(uri: str) -> Iterator[None]:
    """A file that can't be decoded is the data's fault. A store that doesn't answer is not."""
    try:
        yield
    except (OSError, pa.ArrowInvalid) as error:
        if "AWS Error" in str(error):
            raise
        raise JobError(f"can't read {uri}: {error}") from None


def is_parquet(uri: str) -> bool:
    with storage.open_file(uri) as file:
        return bool(file.read(4) == b"PAR1")


def decompressed(file: pa.NativeFile) -> pa.NativeFile:
    magic = file.read(4)
    file.seek(0)
    codec = next((name for start, name in _CODECS.items() if magic.startswith(start)), None)
    return pa.CompressedInputStream(file, codec) if codec else file


def _text_chunks(span: Span, data: Data, wanted: Sequence[str]) -> Iterator[Chunk]:
    uri = span.file.uri
    with storage.open_file(uri) as file:
        stream = decompressed(file)
        text = stream.read(CHUNK_BYTES).removeprefix(codecs.BOM_UTF8)
        dialect = sniff(uri, text, data, wanted)
        text = b"".join(text.split(b"\n", dialect.skip)[dialect.skip :])
        line, told = dialect.skip + 1, 0
        for number in itertools.count():
            more = stream.read(CHUNK_BYTES)
            end = text.rfind(b"\n") + 1 if more else len(text)
            if end:
                read = file.tell() - told
                yield Chunk(uri, text[:end], line, dialect, (span.number, 0, number), read)
                line += int(np.count_nonzero(np.frombuffer(text, np.uint8, end) == 10))
                told += read
            if not more:
                return
            if len(text) - end > MAX_LINE:
                raise too_long(uri, line)
            text = text[end:] + more


def _parquet_chunks(span: Span, wanted: Sequence[str]) -> Iterator[Chunk]:
    uri = span.file.uri
    with storage.open_file(uri) as file:
        parquet = pq.ParquetFile(file, pre_buffer=False, buffer_size=2**18)
        present, names = parquet.schema_arrow.names, {fold(name) for name in wanted}
        check_width(uri, len(present))
        sizes = [parquet.metadata.row_group(i).num_rows for i in range(parquet.num_row_groups)]
        start, stop = (len(sizes) * part // span.parts for part in (span.part, span.part + 1))
        columns = [name for name in present if fold(name) in names]
        # With a column missing, all are read, so that the message can name the nearest.
        columns = columns if len(columns) >= len(names) else present
        rows = min(2**15, max(2**10, 2**21 // len(columns)))
        batches = parquet.iter_batches(rows, list(range(start, stop)), columns, use_threads=False)
        row = sum(sizes[:start]) + 1
        for number, batch in enumerate(batches if start < stop else ()):
            read = span.file.size * len(batch) // sum(sizes)
            place = (span.number, span.part, number)
            yield Chunk(uri, pa.table(batch), row, place=place, file_bytes=read)
            row += len(batch)
