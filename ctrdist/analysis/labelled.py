"""Reads labelled rows for a model: to evaluate it, to compare it, or to calibrate it."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrdist.base.threads import ahead
from ctrdist.config.data import Data
from ctrdist.errors import JobError
from ctrdist.features import cells
from ctrdist.formats.columns import fold
from ctrdist.formats.dialect import HEAD_BYTES, head_rows, usual_width
from ctrdist.formats.files import Chunk, Span, find_files
from ctrdist.formats.frames import IN_MEMORY, Rows, paths_in
from ctrdist.formats.parse import BadRow, Raw, absent_columns, parse
from ctrdist.prepare.examples import read_examples
from ctrdist.score.drift import Drift
from ctrdist.score.encoding import optional_columns
from ctrdist.score.predictor import Predictor
from ctrdist.suggest.reading import check_columns, chunks_in, chunks_of


class Labelled(NamedTuple):
    """The rows of one chunk. Those with a bad cell keep their place, but are not `good`."""

    encoded: pa.Table
    labels: np.ndarray
    """[tasks, rows]"""
    weights: np.ndarray
    texts: dict[str, pa.Array]
    """The columns that were asked for besides."""
    good: np.ndarray
    bad: list[BadRow]


def read_labelled(
    predictor: Predictor, rows: Rows, columns: Sequence[str], drift: Drift
) -> Iterator[Labelled]:
    """Streams the rows. In a file or frame without the weight column, each row counts once.

    At their end, it refuses rows of which there are none, or of which too many are bad.
    """
    encoder, data = predictor.encoder, predictor.job.data
    labels = [objective.label for objective in predictor.job.all_tasks]
    wanted = list(dict.fromkeys([*labels, *encoder.columns, *columns]))
    optional = optional_columns(encoder).difference(columns)
    weight = None if data.weight in wanted else data.weight

    def read(chunk: Chunk) -> Labelled:
        raw = _parse(chunk, data, wanted, weight)
        examples = read_examples(raw, encoder)
        weights = examples.weights
        if weights is None:
            weights = np.ones(len(raw.lines), np.float32)
        texts = {column: cells.texts(cells.cells(raw, column)) for column in columns}
        if not data.max_bad_share:
            raw.refuse_bad_rows()
        encoded = predictor.encoded(raw, examples.values, drift)
        return Labelled(encoded, examples.labels, weights, texts, raw.good, raw.bad)

    good, bad = 0, list[BadRow]()
    for part in ahead(read, _chunks(rows, data, wanted, weight, optional)):
        good += int(part.good.sum())
        bad += part.bad
        yield part
    if len(bad) > data.max_bad_share * (len(bad) + good):
        raise JobError(f"more rows are bad than data.max_bad_share allows; the first: {bad[0]}")
    if not good:
        raise JobError(f"{(paths_in(rows) or [IN_MEMORY])[0]} has no rows")


def _chunks(
    rows: Rows, data: Data, wanted: list[str], weight: str | None, optional: frozenset[str]
) -> Iterator[Chunk]:
    """With the column `weight`, and the `optional` ones among `wanted`, wherever they are."""
    if weight is None:
        return chunks_in(rows, data, wanted, optional)
    if paths := paths_in(rows):
        files, data = find_files(paths), data.for_scoring()
        check_columns(files, data, [name for name in wanted if name not in optional])
        spans = (Span(number, file) for number, file in enumerate(files))
        return chunks_of(spans, data, [*wanted, weight])
    has_weights = fold(weight) in (fold(str(name)) for name in _keys(rows))
    return chunks_in(rows, data, [*wanted, weight] if has_weights else wanted, optional)


def _keys(rows: Rows) -> list[object]:
    """The columns of rows in memory. Arrow tables and Ray Datasets are read with all of theirs."""
    if isinstance(rows, Sequence):
        return list({key for row in rows if isinstance(row, Mapping) for key in row})
    if hasattr(rows, "collect_schema"):  # Polars
        return list(rows.collect_schema().names())
    return list(rows.keys()) if hasattr(rows, "keys") else []


def _parse(chunk: Chunk, data: Data, wanted: list[str], weight: str | None) -> Raw:
    if weight is None:
        return parse(chunk, wanted, data.label)
    chunk = _with_true_columns(chunk, weight)
    if not absent_columns(chunk, [weight]):
        return parse(chunk, [*wanted, weight], data.label)
    raw = parse(chunk, wanted, data.label)
    raw.columns[weight] = pa.array(np.ones(len(raw.lines), np.float32))
    return raw


def _with_true_columns(chunk: Chunk, weight: str) -> Chunk:
    """Text without a header lacks the weights if it has one column less than `data.columns`."""
    dialect = chunk.dialect
    if not isinstance(chunk.content, bytes) or dialect.format != "csv" or dialect.skip:
        return chunk
    others = tuple(name for name in dialect.columns if fold(name) != fold(weight))
    _, rows = head_rows(chunk.uri, chunk.content[:HEAD_BYTES], dialect.delimiter)
    if usual_width(rows) != len(others):
        return chunk
    return dataclasses.replace(chunk, dialect=dataclasses.replace(dialect, columns=others))
