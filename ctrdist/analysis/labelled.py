"""Reads labelled rows for a model: to evaluate it, to compare it, or to calibrate it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrdist.base.threads import ahead
from ctrdist.config.data import Data
from ctrdist.errors import JobError
from ctrdist.features import cells
from ctrdist.features.python_rows import PythonRows
from ctrdist.formats.columns import fold
from ctrdist.formats.files import Chunk
from ctrdist.formats.frames import IN_MEMORY, Rows, column_names, paths_in
from ctrdist.formats.parse import BadRow, Raw, absent_columns, parse
from ctrdist.prepare.examples import read_examples
from ctrdist.score.drift import Drift
from ctrdist.score.reader import BundleReader
from ctrdist.suggest.reading import chunks_in, names_in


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
    predictor: BundleReader, rows: Rows, columns: Sequence[str], drift: Drift
) -> Iterator[Labelled]:
    """Streams the rows. In a file or frame without the weight column, each row counts once.

    At their end, it refuses rows of which there are none, or of which too many are bad.
    """
    encoder = predictor.encoder
    data = predictor.job.data
    labels = [task.label for task in predictor.job.all_tasks]
    wanted = list(dict.fromkeys([*labels, *predictor.columns.wanted, *columns]))
    optional = predictor.columns.optional.difference(set(columns) - predictor.filler.columns)
    weight = None if data.weight in wanted else data.weight

    def read(chunk: Chunk) -> Labelled:
        raw = _parse(chunk, data, wanted, weight)
        predictor.filler.fill(raw)
        examples = read_examples(raw, encoder)
        weights = examples.weights
        if weights is None:
            weights = np.ones(len(raw.lines), np.float32)
        texts = {column: cells.texts(cells.cells(raw, column)) for column in columns}
        if not data.max_bad_share:
            raw.refuse_bad_rows()
        encoded = predictor.encoded(raw, examples.values, drift)
        return Labelled(encoded, examples.labels, weights, texts, raw.good, raw.bad)

    rows = PythonRows(encoder).written(rows)
    good = 0
    bad: list[BadRow] = []
    for part in ahead(read, _chunks(rows, data, wanted, weight, optional)):
        good += int(part.good.sum())
        bad += part.bad
        yield part
    if len(bad) > data.max_bad_share * (len(bad) + good):
        raise JobError(f"more rows are bad than data.max_bad_share allows; the first: {bad[0]}")
    if not good:
        paths = paths_in(rows)
        raise JobError(f"{paths[0] if paths else IN_MEMORY} has no rows")


def group_column(predictor: BundleReader, rows: Rows) -> str | None:
    """The job's `data.group`, if the rows have it."""
    data = predictor.job.data
    if not data.group:
        return None
    names = names_in(rows, data, [data.group, *predictor.columns.wanted])
    return data.group if fold(data.group) in map(fold, names) else None


def _chunks(
    rows: Rows, data: Data, wanted: list[str], weight: str | None, optional: frozenset[str]
) -> Iterator[Chunk]:
    """With the column `weight`, and the `optional` ones among `wanted`, wherever they are."""
    if weight is not None and paths_in(rows):
        return chunks_in(rows, data, [*wanted, weight], optional | {weight})
    if weight is not None and fold(weight) in map(fold, column_names(rows)):
        return chunks_in(rows, data, [*wanted, weight], optional)
    return chunks_in(rows, data, wanted, optional)


def _parse(chunk: Chunk, data: Data, wanted: list[str], weight: str | None) -> Raw:
    if weight is None:
        return parse(chunk, wanted, data.label)
    if not absent_columns(chunk, [weight]):
        return parse(chunk, [*wanted, weight], data.label)
    raw = parse(chunk, wanted, data.label)
    raw.columns[weight] = pa.array(np.ones(len(raw.lines), np.float32))
    return raw
