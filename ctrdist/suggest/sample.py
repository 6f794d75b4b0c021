"""Samples the rows of files that have no job yet."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import pyarrow as pa

from ctrdist import storage
from ctrdist.base.threads import REQUESTS, ahead
from ctrdist.config.data import TABLE_FORMATS, Data
from ctrdist.errors import JobError
from ctrdist.features import cells
from ctrdist.formats.arrays import is_list, plain, printable, with_uuids_as_text
from ctrdist.formats.columns import fold
from ctrdist.formats.dialect import FileFormat, Quoting
from ctrdist.formats.files import Span, find_files
from ctrdist.formats.parse import parse
from ctrdist.formats.partitions import folder_values, partition_of
from ctrdist.formats.raw import Raw
from ctrdist.formats.spark_vectors import is_spark_vector
from ctrdist.suggest.reading import chunks
from ctrdist.suggest.schemas import FileSchema, schema_of
from ctrdist.suggest.sizing import SAMPLED_FILES, estimated_rows

_MOST_FILES = 24
Schemas = dict[storage.File, FileSchema]


class TextKeys(TypedDict, total=False):
    """The keys of `data` that say how text is read. Those that the files disagree on are absent."""

    format: str
    encoding: str
    delimiter: str
    header: bool
    quoting: bool
    columns: Sequence[str]


@dataclass(frozen=True)
class Sample:
    format: FileFormat
    """That of the first file."""
    text_keys: TextKeys
    names: list[str]
    """The column names of all files in order, followed by any partition columns."""
    columns: dict[str, pa.Array]
    """Single values as text, and others as they are. No unnamed or duplicate columns."""
    parts: list[Raw]
    """The sampled rows of each file."""
    rows: int
    """The estimated number of rows in all the files."""
    whole: bool
    """Whether the sample has them all."""

    @property
    def size(self) -> int:
        return sum(len(part.lines) for part in self.parts)

    def place(self, row: int) -> str:
        """The file and the line of a sampled row."""
        for part in self.parts:
            if row < len(part.lines):
                break
            row -= len(part.lines)
        return part.place(row)

    def is_stored_as_text(self, name: str) -> bool:
        return all(plain(part.columns[name]).type == pa.string() for part in self.parts)

    def is_stored_as_vector(self, name: str) -> bool:
        return any(is_spark_vector(part.columns[name].type) for part in self.parts)


def take_sample(patterns: Sequence[str], given: Data) -> Sample:
    """Reads every file's column names, and the first chunk of a few files.

    `given` holds what the user has said of how text is read.
    """
    files = find_files(patterns)
    schemas = _schemas(files, given)
    text_keys = _text_keys(list(schemas.values()), given)
    data = Data.model_validate(text_keys)
    names = _all_names(schemas, patterns[0])
    counts = Counter(map(fold, names))
    wanted = [name for name in names if name and counts[fold(name)] == 1]
    if not wanted:
        raise JobError(f"{files[0].uri} has no column with a name of its own")
    chosen = _chosen(schemas)
    whole = len(chosen) == len(schemas)
    parts = []
    for file in chosen:
        unread = chunks(Span(0, file), data, wanted)
        chunk = next(unread, None)
        if chunk:
            label = next((name for name in schemas[file].names if fold(name) == "label"), "")
            parts.append(parse(chunk, wanted, label))
            parts[-1].refuse_bad_rows()
            whole &= next(unread, None) is None
    if not any(len(part.lines) for part in parts):
        raise JobError(f"{next(iter(schemas)).uri} has no rows")
    return Sample(
        format=next(iter(schemas.values())).format,
        text_keys=text_keys,
        names=names,
        columns={name: sampled_column(parts, name) for name in wanted},
        parts=parts,
        rows=estimated_rows(files, data, wanted),
        whole=whole,
    )


def sampled_column(parts: Sequence[Raw], name: str) -> pa.Array:
    """Single values as text. If any part has lists, that part's type is the column's."""
    columns = [cells.cells(part, name) for part in parts]
    arrays = [column.array for column in columns]
    nested = [array for array in arrays if not cells.is_single(array.type)]
    if not nested:
        return pa.concat_arrays([_as_text(column) for column in columns])
    kind = max(
        nested, key=lambda array: (_has_item_type(array), len(array) - array.null_count)
    ).type
    return pa.concat_arrays(
        [array if array.type == kind else pa.nulls(len(array), kind) for array in arrays]
    )


def _schemas(files: Sequence[storage.File], given: Data) -> Schemas:
    """The schema of each file that may have rows."""
    first = next(filter(None, (schema_of(file.uri, given) for file in files)), None)
    if not first:
        raise JobError(f"{files[0].uri} has no rows")
    schemas = ahead(lambda file: schema_of(file.uri, given, first), files, REQUESTS)
    return {file: schema for file, schema in zip(files, schemas, strict=True) if schema}


def _text_keys(schemas: Sequence[FileSchema], given: Data) -> TextKeys:
    keys = TextKeys()
    formats = {schema.format for schema in schemas if schema.format not in TABLE_FORMATS}
    if len(formats) == 1:
        keys["format"] = formats.pop().value
    if given.encoding:
        keys["encoding"] = given.encoding
    delimited = [schema for schema in schemas if schema.format is FileFormat.CSV]
    delimiters = {schema.delimiter for schema in delimited if schema.delimiter}
    if len(delimiters) == 1:
        keys["delimiter"] = delimiters.pop()
    if len({schema.has_header for schema in delimited}) == 1:
        keys["header"] = delimited[0].has_header
    # Unasked, a draft never says `true`, which would let a later file's stray quote swallow rows.
    if given.quoting is not None:
        keys["quoting"] = given.quoting
    elif "delimiter" in keys and any(schema.quoting is Quoting.OFF for schema in delimited):
        keys["quoting"] = False
    if not schemas[0].has_header:
        keys["columns"] = schemas[0].names
    return keys


def _all_names(schemas: Schemas, pattern: str) -> list[str]:
    above = folder_values(f"{pattern}/")
    stored = [tuple(schema.names) for schema in schemas.values()]
    partitions = [tuple(key for key in partition_of(file) if key not in above) for file in schemas]
    names: list[str] = []
    for more in dict.fromkeys([*stored, *partitions]):
        seen = set(map(fold, names))
        names += [name for name in more if fold(name) not in seen]
    return names


def _chosen(schemas: Schemas) -> list[storage.File]:
    """Evenly spaced files, and for each column and type that those lack, the last file with it."""
    files = list(schemas)
    chosen = set(files[:: math.ceil(len(files) / SAMPLED_FILES)])
    seen = {column for file in chosen for column in schemas[file].filled}
    for file in reversed(files):
        if not schemas[file].filled <= seen and len(chosen) < _MOST_FILES:
            chosen.add(file)
            seen |= schemas[file].filled
    return [file for file in files if file in chosen]


def _has_item_type(array: pa.Array) -> bool:
    return not (is_list(array.type) and array.type.field(0).type == pa.null())


def _as_text(column: cells.Cells) -> pa.Array:
    if column.array.type == pa.binary():
        return printable(with_uuids_as_text(column.array))
    return printable(cells.any_texts(column))
