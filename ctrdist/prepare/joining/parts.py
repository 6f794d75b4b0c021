"""Rows between two steps: Arrow files, each of which belongs to one part."""

import functools
import itertools
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from ctrdist import storage
from ctrdist.base.threads import ahead
from ctrdist.prepare.engine import THREADS
from ctrdist.side.columns import NO_KEY
from ctrdist.side.table import part_of

PART_BYTES = 2**25
"""About how much a part holds, unless one key has more."""
ROWS_PER_MARK = 1024
PART = "part"
_MOST_BYTES_AT_ONCE = 2**30
Receipt = TypeVar("Receipt", bound=BaseModel)
PartOf = Callable[[pa.Table], np.ndarray]
"""The part of each row."""


class RowFile(BaseModel):
    name: str
    part: int
    rows: int
    size: int
    """In memory."""
    marks: list[int] = []
    """Of a random one in `ROWS_PER_MARK` rows, where it will be in the joined log."""


class Partitioned(BaseModel):
    folder: str
    files: list[RowFile]
    count: int
    key: str | None = None
    """The column whose ranges the parts are, if there is one."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def by_part(self) -> list[list[RowFile]]:
        parts: list[list[RowFile]] = [[] for _ in range(self.count)]
        for file in self.files:
            parts[file.part].append(file)
        return parts


@dataclass(frozen=True)
class Workspace:
    uri: str

    def write(self, name: str, rows: pa.Table, part: int) -> RowFile:
        content = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with pa.ipc.new_file(content, rows.schema, options=options) as writer:
            writer.write_table(rows)
        storage.write(f"{self.uri}/{name}", content.getvalue())
        return RowFile(name=name, part=part, rows=len(rows), size=rows.nbytes)

    def write_log(self, name: str, rows: pa.Table, part: int) -> RowFile:
        is_marked = rows["draw"].to_numpy() % ROWS_PER_MARK == 0
        marks = rows["first"].to_numpy()[is_marked].tolist()
        return self.write(name, rows, part).model_copy(update={"marks": marks})

    def write_parts(self, folder: str, rows: pa.Table) -> list[RowFile]:
        """`rows` are sorted by their column `PART`. A task that is run again writes other files."""
        parts, starts = np.unique(rows[PART].to_numpy(), return_index=True)
        bounds = itertools.pairwise([*starts, len(rows)])
        return [
            self.write(f"{folder}/{uuid.uuid4().hex}", rows[start:stop].drop_columns(PART), part)
            for part, (start, stop) in zip(parts.tolist(), bounds, strict=True)
        ]

    def read(self, file: RowFile) -> pa.Table:
        options = pa.ipc.IpcReadOptions(use_threads=False)
        return pa.ipc.open_file(storage.read(f"{self.uri}/{file.name}"), options=options).read_all()

    def read_with_parts(self, file: RowFile, part_of: PartOf) -> pa.Table:
        rows = self.read(file)
        return rows.append_column(PART, [part_of(rows)])

    def once(self, name: str, kind: type[Receipt], work: Callable[[], Receipt]) -> Receipt:
        """The result of `work`, which is skipped if an earlier attempt finished it."""
        uri = f"{self.uri}/receipts/{name}.json"
        stored = storage.read_json(uri)
        if stored is not None:
            return kind.model_validate(stored)
        receipt = work()
        storage.write(uri, receipt.model_dump_json().encode())
        return receipt


class Shuffle(Protocol):
    """`on_ray` has the one for a cluster."""

    def __call__(
        self, space: Workspace, files: Sequence[RowFile], part_of: PartOf, folder: str
    ) -> list[RowFile]:
        """Writes the rows anew, each to a file of its part, in any order."""


def shuffle_here(
    space: Workspace, files: Sequence[RowFile], part_of: PartOf, folder: str
) -> list[RowFile]:
    def rewritten(some: list[RowFile]) -> list[RowFile]:
        rows = pa.concat_tables(space.read_with_parts(file, part_of) for file in some)
        return space.write_parts(folder, rows.sort_by(PART))

    return list(itertools.chain.from_iterable(ahead(rewritten, _few_at_once(files), THREADS // 2)))


def _few_at_once(files: Sequence[RowFile]) -> Iterator[list[RowFile]]:
    """Each set writes a file for every part, so large inputs are taken in larger sets."""
    most = min(max(sum(file.size for file in files) // 256, PART_BYTES), _MOST_BYTES_AT_ONCE)
    ends = itertools.accumulate(file.size for file in files)
    for _, some in itertools.groupby(zip(files, ends, strict=True), lambda pair: pair[1] // most):
        yield [file for file, _ in some]


def count_for(size: int) -> int:
    """The number of parts for so many bytes: a power of two."""
    return 1 << (max(size - 1, 0) // PART_BYTES).bit_length()


def by_key(column: str, count: int) -> PartOf:
    return functools.partial(_part_by_key, column, count)


def _part_by_key(column: str, count: int, rows: pa.Table) -> np.ndarray:
    """Rows without a key join nothing, so they are spread over all parts."""
    keys = rows[column].to_numpy()
    return np.where(keys == NO_KEY, np.arange(len(keys)) % count, part_of(keys, count))
