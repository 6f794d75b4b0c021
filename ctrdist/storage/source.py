"""Reading parts of a file. From an object store, the requests are large and run side by side."""

import bisect
import contextlib
import errno
import functools
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from ctrdist.base.threads import REQUESTS, ahead
from ctrdist.errors import StoreError
from ctrdist.storage.places import PERMANENT, is_local, resolve, store_errors

BLOCK_BYTES = 2**23
"""The most that one request reads."""
_BLOCKS_AHEAD = 4
_GAP_BYTES = 2**20
"""Reading a gap of this size takes about as long as another request."""
_FOOTER_BYTES = 2**16
_KNOWN_FOOTERS = 512
"""A reader comes back to a shard for each of its row groups. A footer takes about 0.2 MB."""


class Source:
    """An open file.

    Arrow's decoders raise a bare OSError both for bad content and for a failed request. So the
    requests are made here, where they raise `StoreError`, and the decoders get bytes in memory.
    """

    def __init__(self, uri: str, unchanging: bool = False) -> None:
        """An `unchanging` file in a store stays open, to save a request the next time."""
        self.uri, self._far, self._open = uri, not is_local(uri), contextlib.ExitStack()
        with store_errors("read", uri):
            system, path = resolve(uri)
            kept = _kept_open(id(system), path) if unchanging and self._far else None
            if kept is not None and not kept:
                kept.append(system.open_input_file(path))
            self._file = kept[0] if kept else self._open.enter_context(system.open_input_file(path))
            self._stored = self._file
            self.size: int = self._file.size()
            self._version = self.size, self._file.metadata()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if failure:  # the file may be mended before the next try
            _kept_open.cache_clear()
        self._open.close()

    def read_at(self, size: int, offset: int) -> bytes:
        """Fewer bytes if the file ends before."""
        with store_errors("read", self.uri):
            return bytes(self._file.read_at(size, offset)) if offset < self.size else b""

    def replaced(self) -> bool:
        """Whether the name now stands for other content than when it was opened."""
        with Source(self.uri) as now:
            return now._version != self._version

    def blocks(self) -> Iterator[bytes]:
        offsets = range(0, self.size, BLOCK_BYTES)
        blocks = ahead(lambda offset: self.read_at(BLOCK_BYTES, offset), offsets, _BLOCKS_AHEAD)
        return self._open.enter_context(contextlib.closing(blocks))

    def stream(self, codec: str | None = None) -> pa.NativeFile:
        """For reading from start to end, decompressed."""
        if not self._far:
            self._file.seek(0)
            return pa.CompressedInputStream(self._stored, codec) if codec else self._stored
        self._stored = pa.PythonFile(_Joined(self.blocks()), "r")
        # The buffer keeps the decompressor from taking the GIL for every 64 KiB.
        return pa.input_stream(self._stored, codec, 2**20 if codec else None)

    def head(self, size: int, codec: str | None = None) -> bytes:
        """The first bytes, decompressed. Unlike `stream`, this doesn't download ahead."""
        blocks = (self.read_at(size, offset) for offset in range(0, self.size, size))
        return bytes(pa.input_stream(pa.PythonFile(_Joined(blocks), "r"), codec).read(size))

    def streamed(self) -> int:
        """How many stored bytes the stream has taken."""
        return int(self._stored.tell())

    def parquet(self, **options: Any) -> pq.ParquetFile:
        """Reads the footer. Call `fetch` for the row groups that will be read."""
        if not self._far:
            return pq.ParquetFile(self._file, pre_buffer=False, **options)
        self._fetched = _Fetched(self)
        self._open.callback(self._fetched.hold, ())  # without waiting for the garbage collector
        known = _known_footer(self.uri, repr(self._version))
        if not known:
            self._download([(max(self.size - _FOOTER_BYTES, 0), self.size)])
            known.append(pq.read_metadata(self._fetched))
        return pq.ParquetFile(self._fetched, metadata=known[0], pre_buffer=False, **options)

    def fetch(
        self, parquet: pq.ParquetFile, groups: Iterable[int], columns: Sequence[str] | None = None
    ) -> None:
        """Downloads these columns of these row groups."""
        if not self._far:
            return

        def place(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
            starts = filter(None, (chunk.data_page_offset, chunk.dictionary_page_offset))
            start = min(starts, default=0)
            return start, min(start + chunk.total_compressed_size, self.size)

        stored = list(map(parquet.metadata.row_group, groups))
        if columns is None:  # a row group's columns lie one after another
            ends = ((group.column(0), group.column(group.num_columns - 1)) for group in stored)
            self._download((place(first)[0], place(last)[1]) for first, last in ends)
        else:
            wanted = set(columns)
            leaves = [i for i, path in enumerate(parquet.reader.column_paths) if path[0] in wanted]
            self._download(place(group.column(i)) for group in stored for i in leaves)

    def _download(self, ranges: Iterable[tuple[int, int]]) -> None:
        def request(place: tuple[int, int]) -> tuple[int, memoryview]:
            start, stop = place
            with store_errors("read", self.uri):
                content = self._file.get_stream(start, stop - start).read_buffer(stop - start)
            return start, memoryview(content)

        places = list(_requests(ranges))
        many = len(places) > 1
        self._fetched.hold(ahead(request, places, REQUESTS) if many else map(request, places))


@functools.lru_cache(maxsize=_KNOWN_FOOTERS)
def _kept_open(system: int, path: str) -> list[pa.NativeFile]:
    """Holds a file once it has been opened. In a store, an open file holds no connection."""
    return []


@functools.lru_cache(maxsize=_KNOWN_FOOTERS)
def _known_footer(uri: str, version: str) -> list[pq.FileMetaData]:
    """Holds the footer of this version of a file, once it has been read."""
    return []


@contextlib.contextmanager
def decoding(
    uri: str, bad_content: Callable[[Exception], Exception], unchanging: bool = False
) -> Iterator[Source]:
    """Opens a file for Arrow to decode. If it is missing or can't be decoded, this raises
    `bad_content(error)`. If the disk or the store fails, it raises `StoreError`."""
    try:
        with Source(uri, unchanging) as source:
            yield source
    except StoreError:
        raise
    except (OSError, pa.ArrowInvalid) as error:
        if (number := getattr(error, "errno", None)) and number not in (*PERMANENT, errno.ENOENT):
            raise StoreError(f"can't read {uri}: {error}") from error
        raise bad_content(error) from None


def _requests(ranges: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Joins ranges that lie close together, and cuts long ones into blocks."""
    joined: list[list[int]] = []
    for start, stop in sorted(ranges):
        if joined and start - joined[-1][1] <= _GAP_BYTES:
            joined[-1][1] = max(joined[-1][1], stop)
        else:
            joined.append([start, stop])
    for start, stop in joined:
        yield from ((at, min(at + BLOCK_BYTES, stop)) for at in range(start, stop, BLOCK_BYTES))


class _Fetched(io.RawIOBase):
    """A file that is read from its downloaded ranges, and otherwise from the store."""

    def __init__(self, source: Source) -> None:
        self._size, self._read_at, self._position = source.size, source.read_at, 0
        self._ranges: list[tuple[int, memoryview]] = [(0, memoryview(b""))]

    def hold(self, ranges: Iterable[tuple[int, memoryview]]) -> None:
        """Keeps these (offset, content) pairs, and drops those kept before."""
        self._ranges = [(0, memoryview(b"")), *ranges]

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        parts, stop = [], self._size if size < 0 else min(self._position + size, self._size)
        while (at := self._position) < stop:
            start, content = self._ranges[bisect.bisect(self._ranges, at, key=lambda r: r[0]) - 1]
            if not (part := content[at - start : stop - start] or self._read_at(stop - at, at)):
                break
            parts.append(part)
            self._position += len(part)
        return parts[0] if len(parts) == 1 else b"".join(parts)


class _Joined(io.RawIOBase):
    """Presents an iterator of blocks as a file that is read from start to end."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest, self._position = blocks, memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> bytes:
        parts = []
        while size and (rest := self._rest or memoryview(next(self._blocks, b""))):
            parts.append(part := rest[:size] if size > 0 else rest)
            self._rest, size = rest[len(part) :], size - len(part)
            self._position += len(part)
        return b"".join(parts)
