"""The files of side tables and histories: safetensors, which are mapped as Arrow's buffers.

Equal rows give equal bytes, so that a delta can make a file again. A missing value is empty or NaN.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import safetensors.numpy

from ctrdist import storage
from ctrdist.config.job import Job
from ctrdist.errors import Damaged
from ctrdist.features.sources import built_histories
from ctrdist.formats.arrays import flattened, is_list, text_buffers
from ctrdist.side.table import SideSpec, overlapping, within
from ctrdist.stored.formats import SIDE
from ctrdist.stored.json_file import JsonFile

Buffers = dict[str, np.ndarray]


def file_name(number: int, part: int) -> str:
    return f"side-{number:03}-{part:05}.safetensors"


def file_names(specs: Sequence[SideSpec]) -> list[list[str]]:
    """Those of each table's parts."""
    return [
        [file_name(number, part) for part in range(len(spec.checksums))]
        for number, spec in enumerate(specs)
    ]


def buffers_of(table: pa.Table) -> Buffers:
    buffers: Buffers = {}
    for name in table.column_names:
        buffers |= _column_buffers(name, table[name].combine_chunks())
    return buffers


def table_of(buffers: Mapping[str, np.ndarray]) -> pa.Table:
    """It copies nothing. Each column is one array."""
    names = sorted({name.partition("/")[0] for name in buffers})
    return pa.table({name: _column_of(name, buffers) for name in names})


def _column_buffers(name: str, column: pa.Array) -> Buffers:
    if is_list(column.type):
        lengths, items = flattened(column)
        offsets = np.cumulative_sum(lengths, dtype=np.int32, include_initial=True)
        return {f"{name}/offsets": offsets} | _column_buffers(f"{name}/items", items)
    if column.type == pa.string():
        starts, content, _ = text_buffers(column.fill_null(""))
        text = content[starts[0] : starts[-1]].copy()
        return {f"{name}/offsets": starts - starts[0], f"{name}/bytes": text}
    return {name: column.to_numpy(False) + 0}  # which copies it, and turns −0 into 0


def _column_of(name: str, buffers: Mapping[str, np.ndarray]) -> pa.Array:
    if name in buffers:
        return pa.array(buffers[name])
    offsets = buffers[f"{name}/offsets"]
    if f"{name}/bytes" in buffers:
        text = pa.py_buffer(buffers[f"{name}/bytes"])
        return pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), text)
    items = _column_of(f"{name}/items", buffers)
    parts = [None, pa.py_buffer(offsets)]
    return pa.Array.from_buffers(pa.list_(items.type), len(offsets) - 1, parts, children=[items])


class _SideFile(JsonFile):
    format = SIDE

    tables: list[SideSpec]


@dataclass(frozen=True)
class SideFolder:
    """`side/`, in prepared data or in a run."""

    uri: str

    def write_part(self, number: int, part: int, rows: pa.Table) -> str:
        """Returns its checksum."""
        content = safetensors.numpy.save(buffers_of(rows))
        storage.write(f"{self.uri}/{file_name(number, part)}", content)
        return hashlib.sha256(content).hexdigest()

    def write_specs(self, specs: list[SideSpec]) -> None:
        _SideFile(tables=specs).write(f"{self.uri}/side.json")

    def specs(self, job: Job) -> list[SideSpec]:
        """`job` is that of its run."""
        if not (job.data.join or built_histories(job)):
            return []
        listed = _SideFile.read(f"{self.uri}/side.json")
        if not listed:
            raise Damaged(f"{self.uri}, with the run's side tables and histories, is gone")
        return listed.tables

    def size(self, number: int) -> int:
        """The bytes of one table's files."""
        prefix = file_name(number, 0).rpartition("-")[0]
        return sum(file.size for file in storage.find(self.uri) if f"/{prefix}-" in file.uri)

    def buffers(self, number: int, spec: SideSpec, part: int) -> Buffers:
        uri = f"{self.uri}/{file_name(number, part)}"
        try:
            content = storage.read(uri)
        except FileNotFoundError:
            raise Damaged(f"{uri} is gone") from None
        if hashlib.sha256(content).hexdigest() != spec.checksums[part]:
            raise Damaged(f"{uri} is damaged: it is cut or altered")
        return safetensors.numpy.load(content)

    def rows(self, number: int, spec: SideSpec, part: int, count: int) -> pa.Table:
        """Those of one of `count` parts, however many the table is stored in."""
        stored = overlapping(part, count, len(spec.checksums))
        return within([table_of(self.buffers(number, spec, i)) for i in stored], part, count)


class StoredSide(NamedTuple):
    """One table of a `SideFolder`."""

    folder: SideFolder
    number: int
    spec: SideSpec
