"""Reading parts of a file. From an object store, the requests are large and run side by side."""

import bisect
import contextlib
import errno
import functools
import io
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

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


class _Range(NamedTuple):
    start: int
    stop: int


class _Download(NamedTuple):
    start: int
    content: memoryview


class _OpenFile(NamedTuple):
    system: fs.FileSystem
    """Held, so that no other gets its `id`."""
    file: pa.NativeFile


_NO_DOWNLOAD = _Download(0, memoryview(b""))


class Source:
    """An open file.

    Arrow's decoders raise a bare OSError both for bad content and for a failed request. So the
    requests are made here, where they raise `StoreError`, and the decoders get bytes in memory.
    """

    def __init__(self, uri: str, unchanging: bool = False) -> None:
        """An `unchanging` file in a store stays open, to save a request the next time."""
        self.uri = uri
        self._far = not is_local(uri)
        self._open = contextlib.ExitStack()
        with store_errors("read", uri):
            system, path = resolve(uri)
            if unchanging and self._far:
                kept = _kept_open(id(system), path)
                if not kept:
                    kept.append(_OpenFile(system, system.open_input_file(path)))
                self._file = kept[0].file
            else:
                self._file = self._open.enter_context(system.open_input_file(path))
            self._system = system
            self._stored = self._file
            self.size: int = self._file.size()
            self._version = (self.size, self._file.metadata())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if failure:  # the file may be mended before the next try
            _kept_open.cache_clear()
        self._open.close()

    def read_at(self, size: int, offset: int) -> bytes:
        """Fewer bytes if the file ends before."""
        with store_errors("read", self.uri):
            return bytes(self._current().read_at(size, offset)) if offset < self.size else b""

    def _current(self) -> pa.NativeFile:
        """The file, opened again if the credentials that it was opened with have been renewed."""
        if not self._far:
            return self._file
        system, path = resolve(self.uri)
        if system is not self._system:
            file = system.open_input_file(path)
            if (file.size(), file.metadata()) != self._version:
                raise OSError("it has changed since it was opened")
            self._file = file
            self._system = system
        return self._file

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

    def start(self, size: int, codec: str | None = None) -> pa.NativeFile:
        """Like `stream`, for reading about `size` bytes. It doesn't download ahead."""
        blocks = (self.read_at(size, offset) for offset in range(0, self.size, size))
        return pa.input_stream(pa.PythonFile(_Joined(blocks), "r"), codec)

    def streamed(self) -> int:
        """How many stored bytes the stream has taken."""
        return int(self._stored.tell())

    def seekable(self) -> pa.NativeFile:
        """For a decoder that jumps about. From a store, each of its reads is one request."""
        return pa.PythonFile(_Fetched(self), "r") if self._far else self._file

    def parquet(self, **options: object) -> pq.ParquetFile:
        """Reads the footer. Call `fetch` for the row groups that will be read."""
        if not self._far:
            return pq.ParquetFile(self._file, pre_buffer=False, **options)
        self._fetched = _Fetched(self)
        self._open.callback(self._fetched.hold, ())  # without waiting for the garbage collector
        kept = _known_footer(self.uri, repr(self._version))
        if not kept:
            self._download([_Range(max(self.size - _FOOTER_BYTES, 0), self.size)])
            kept.append(pq.read_metadata(self._fetched))
        return pq.ParquetFile(self._fetched, metadata=kept[0], pre_buffer=False, **options)

    def fetch(
        self, parquet: pq.ParquetFile, groups: Iterable[int], columns: Sequence[str] | None = None
    ) -> None:
        """Downloads these columns of these row groups."""
        if not self._far:
            return
        row_groups = [parquet.metadata.row_group(number) for number in groups]
        if columns is None:
            self._download(self._group_range(group) for group in row_groups)
            return
        wanted = set(columns)
        leaves = [i for i, path in enumerate(parquet.reader.column_paths) if path[0] in wanted]
        self._download(self._column_range(group.column(i)) for group in row_groups for i in leaves)

    def _column_range(self, column: pq.ColumnChunkMetaData) -> _Range:
        starts = filter(None, (column.data_page_offset, column.dictionary_page_offset))
        start = min(starts, default=0)
        return _Range(start, min(start + column.total_compressed_size, self.size))

    def _group_range(self, group: pq.RowGroupMetaData) -> _Range:
        """A row group's columns lie one after another."""
        first = self._column_range(group.column(0))
        last = self._column_range(group.column(group.num_columns - 1))
        return _Range(first.start, last.stop)

    def _download(self, ranges: Iterable[_Range]) -> None:
        def request(block: _Range) -> _Download:
            size = block.stop - block.start
            with store_errors("read", self.uri):
                content = self._current().get_stream(block.start, size).read_buffer(size)
            return _Download(block.start, memoryview(content))

        blocks = list(_requests(ranges))
        if len(blocks) > 1:
            self._fetched.hold(ahead(request, blocks, REQUESTS))
        else:
            self._fetched.hold(map(request, blocks))


@functools.lru_cache(maxsize=_KNOWN_FOOTERS)
def _kept_open(system: int, path: str) -> list[_OpenFile]:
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
        number = getattr(error, "errno", None)
        if number and number not in (*PERMANENT, errno.ENOENT):
            raise StoreError(f"can't read {uri}: {error}") from error
        raise bad_content(error) from None


def _requests(ranges: Iterable[_Range]) -> Iterator[_Range]:
    """Joins ranges that lie close together, and cuts long ones into blocks."""
    joined: list[_Range] = []
    for start, stop in sorted(ranges):
        if joined and start - joined[-1].stop <= _GAP_BYTES:
            joined[-1] = _Range(joined[-1].start, max(joined[-1].stop, stop))
        else:
            joined.append(_Range(start, stop))
    for start, stop in joined:
        for block_start in range(start, stop, BLOCK_BYTES):
            yield _Range(block_start, min(block_start + BLOCK_BYTES, stop))


class _Fetched(io.RawIOBase):
    """A file that is read from its downloaded ranges, and otherwise from the store."""

    def __init__(self, source: Source) -> None:
        self._size = source.size
        self._read_at = source.read_at
        self._position = 0
        self._downloads = [_NO_DOWNLOAD]

    def hold(self, downloads: Iterable[_Download]) -> None:
        """Keeps these, and drops those kept before."""
        self._downloads = [_NO_DOWNLOAD, *downloads]

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes | memoryview:
        """Arrow takes a view as well as bytes, which saves a copy."""
        stop = self._size if size < 0 else min(self._position + size, self._size)
        parts = []
        while self._position < stop:
            part = self._part(self._position, stop)
            if not part:
                break
            parts.append(part)
            self._position += len(part)
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def _part(self, start: int, stop: int) -> bytes | memoryview:
        """The bytes from `start` on: as many as one download has, or else from the store."""
        after = bisect.bisect(self._downloads, start, key=lambda download: download.start)
        download = self._downloads[after - 1]
        downloaded = download.content[start - download.start : stop - download.start]
        return downloaded or self._read_at(stop - start, start)


class _Joined(io.RawIOBase):
    """Presents an iterator of blocks as a file that is read from start to end."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._unread = memoryview(b"")
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> bytes:
        parts = []
        remaining = size if size >= 0 else sys.maxsize
        while remaining:
            if not self._unread:
                self._unread = memoryview(next(self._blocks, b""))
            if not self._unread:
                break
            part = self._unread[:remaining]
            parts.append(part)
            self._unread = self._unread[len(part) :]
            self._position += len(part)
            remaining -= len(part)
        return b"".join(parts)
