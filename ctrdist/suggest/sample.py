"""Samples the rows of files that have no job yet."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ctrdist import storage
from ctrdist.base.threads import REQUESTS, ahead
from ctrdist.config.data import Data
from ctrdist.errors import JobError
from ctrdist.features import cells
from ctrdist.formats import files
from ctrdist.formats.arrays import is_list, printable, with_uuids_as_text
from ctrdist.formats.columns import fold
from ctrdist.formats.dialect import partition_values
from ctrdist.formats.parse import Raw, parse
from ctrdist.suggest.schemas import FileSchema, schema_of
from ctrdist.suggest.sizing import SAMPLED_FILES, estimated_rows

_MOST_FILES = 24
Schemas = dict[storage.File, FileSchema]


@dataclass(frozen=True)
class Sample:
    format: str
    names: list[str]
    """The column names of all files in order, followed by any partition columns."""
    has_header: bool
    columns: dict[str, pa.Array]
    """Single values as text, and others as they are. No unnamed or duplicate columns."""
    size: int
    """The number of sampled rows."""
    rows: int
    """The estimated number of rows in all the files."""
    whole: bool
    """Whether the sample has them all."""


def take_sample(patterns: Sequence[str]) -> Sample:
    """Reads every file's column names, and the first chunk of a few files."""
    schemas = _schemas(found := files.find_files(patterns))
    first, names = next(iter(schemas.values())), _all_names(schemas, patterns[0])
    data = Data(train=tuple(patterns), columns=None if first.has_header else tuple(first.names))
    counts = Counter(map(fold, names))
    wanted = [name for name in names if name and counts[fold(name)] == 1]
    parts, whole, chosen = list[Raw](), True, _chosen(schemas)
    for file in chosen:
        read = files.chunks(files.Span(0, file), data, wanted)
        if chunk := next(read, None):
            label = next((name for name in schemas[file].names if fold(name) == "label"), "")
            parts.append(parse(chunk, wanted, label))
            parts[-1].refuse_bad_rows()
            whole &= next(read, None) is None
    if not (sampled := sum(len(raw.lines) for raw in parts)):
        raise JobError(f"{next(iter(schemas)).uri} has no rows")
    columns = {name: _joined([cells.cells(raw, name) for raw in parts]) for name in wanted}
    whole &= len(chosen) == len(schemas)
    rows = estimated_rows(found, data, wanted)
    return Sample(first.format, names, first.has_header, columns, sampled, rows, whole)


def _schemas(found: Sequence[storage.File]) -> Schemas:
    """The schema of each file that may have rows."""
    if not (first := next(filter(None, (schema_of(file.uri) for file in found)), None)):
        raise JobError(f"{found[0].uri} has no rows")
    schemas = ahead(lambda file: schema_of(file.uri, first), found, REQUESTS)
    return {file: schema for file, schema in zip(found, schemas, strict=True) if schema}


def _all_names(schemas: Schemas, pattern: str) -> list[str]:
    lists = [schema.names for schema in schemas.values()]
    names, seen = list(lists[0]), set(map(fold, lists[0]))
    above = partition_values(f"{pattern}/")
    lists += ([key for key in partition_values(file.uri) if key not in above] for file in schemas)
    for more in dict.fromkeys(map(tuple, lists)):
        names += [name for name in more if fold(name) not in seen]
        seen |= set(map(fold, more))
    return names


def _chosen(schemas: Schemas) -> list[storage.File]:
    """Evenly spaced files, and for each column and type that those lack, the last file with it."""
    found = list(schemas)
    chosen = set(found[:: -(-len(found) // SAMPLED_FILES)])
    seen = {column for file in chosen for column in schemas[file].filled}
    for file in reversed(found):
        if not schemas[file].filled <= seen and len(chosen) < _MOST_FILES:
            chosen.add(file)
            seen |= schemas[file].filled
    return [file for file in found if file in chosen]


def _joined(parts: Sequence[cells.Cells]) -> pa.Array:
    """One array for a column. If any file has lists in it, that file's type is the column's."""
    others = [part.array for part in parts if not cells.is_single(part.array.type)]
    if not others:
        return pa.concat_arrays([_as_text(part) for part in parts])
    kind = max(others, key=_filled_lists).type
    arrays = (part.array for part in parts)
    return pa.concat_arrays([a if a.type == kind else pa.nulls(len(a), kind) for a in arrays])


def _filled_lists(array: pa.Array) -> tuple[bool, int]:
    kind = array.type
    of_nulls = is_list(kind) and kind.field(0).type == pa.null()
    return not of_nulls, len(array) - array.null_count


def _as_text(part: cells.Cells) -> pa.Array:
    if pa.types.is_floating(
        part.array.type
    ):  # `cells.texts` takes floats for ids, and so refuses large ones
        values = part.array.to_numpy(False)
        return pa.array(values, mask=np.isnan(values)).cast(pa.string())
    if part.array.type == pa.binary():
        return printable(with_uuids_as_text(part.array))
    return printable(cells.texts(part))
