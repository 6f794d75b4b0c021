"""Encodes the single-valued fields of a small request all at once.

The values of all id fields are stacked into one column, and those of all numbers into another. The
usual cell readers parse the two, so a request costs the same few calls however many fields it has.
Fields with other markers of missing values make a stack of their own.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ctrdist.config.features import Field
from ctrdist.config.markers import Markers
from ctrdist.features import cells, kernels
from ctrdist.features.encoder import Encoder
from ctrdist.features.numeric import scaled
from ctrdist.formats.files import Chunk
from ctrdist.formats.frames import IN_MEMORY
from ctrdist.formats.parse import Raw

Records = Sequence[Mapping[str, Any]] | Mapping[str, Sequence[Any]]
"""Rows as dicts, or a dict of columns."""


class Unusual(Exception):
    """The request needs `Encoder.read`, which takes any input and names any fault."""


class Encoded(NamedTuple):
    ids: np.ndarray
    """[lookups, rows]. The lookups of lists are left at 0."""
    numbers: np.ndarray
    """[rows, numeric fields], scaled."""
    missing: np.ndarray
    unseen: np.ndarray
    """[`fields`, rows] both, as masks."""


class _Stack(NamedTuple):
    """Fields that have the same markers."""

    missing: Markers
    columns: list[str]
    places: list[int]
    """Theirs among all the id fields, or all the numbers."""


class StackedEncoder:
    def __init__(self, encoder: Encoder) -> None:
        served = [field for field in encoder.fields if not field.feature.train_only]
        self._keyed = [field for field in served if field.feature.kind == "categorical"]
        self._bucketed = [f for f in served if f.feature.kind == "numeric" and f.table]
        self._scaled = [field for field in served if field.is_number]
        self._crosses = [field for field in served if field.feature.kind == "cross"]
        self.fields = [*self._keyed, *self._bucketed, *self._scaled]
        self._key_stacks = _stacks(self._keyed, encoder.markers)
        self._number_stacks = _stacks([*self._bucketed, *self._scaled], encoder.markers)
        self.others = [f for f in served if f.feature.kind in ("multi", "sequence", "vector")]
        self._encoder, self._lookup_count = encoder, len(encoder.layout.lookups)
        self._lookup = {lookup.field: i for i, lookup in enumerate(encoder.layout.lookups)}
        self._lookups = np.array([self._lookup[f.name] for f in self.fields if f.table], int)
        vocabularies = [encoder.vocabulary(field) for field in self._keyed]
        self._vocabularies = (
            np.array([field.hash_size or 0 for field in self._keyed], np.int64),
            kernels.array_list([own.keys for own in vocabularies], np.int64),
            kernels.array_list(
                [() if own.rows is None else own.rows for own in vocabularies], np.int32
            ),
        )
        self._counted = np.array([field.counted for field in self._keyed], bool)[:, None]
        self._bounds = (
            kernels.array_list(list(map(encoder.bounds, self._bucketed)), np.float64),
            np.array([field.feature.buckets != "log_squared" for field in self._bucketed], bool),
        )
        moments = [encoder.fitted.get(f"moments/{field.name}", (0, 1)) for field in self._scaled]
        self._moments = np.array(moments, float).reshape(-1, 2).T
        self._logs = np.array([field.feature.scale == "log" for field in self._scaled], bool)

    def encode(self, rows: Records, shared: Mapping[str, Any], count: int) -> Encoded:
        if any(field.feature.decimal for field in self.fields):
            raise Unusual
        keys, as_given = _read_stacks(self._key_stacks, rows, shared, count, self._keys)
        (x,) = _read_stacks(self._number_stacks, rows, shared, count, self._numbers)
        keyed = kernels.key_ids(keys, as_given, *self._vocabularies)
        bucketed, near_a_bound = kernels.bucket_ids(x, *self._bounds)
        if near_a_bound:
            raise Unusual
        ids = np.zeros((self._lookup_count, count), np.int32)
        ids[self._lookups] = np.concatenate([keyed, bucketed])
        for cross in self._crosses:
            parts = {name: ids[self._lookup[name]] for name in cross.feature.columns or ()}
            ids[self._lookup[cross.name]] = self._encoder.crossed_ids(cross, parts)
        numbers = np.zeros((count, 0), np.float32)
        if self._scaled:
            mean, deviation = self._moments
            numbers = scaled((x[len(bucketed) :].T - mean) / deviation, self._logs)
        missing = np.concatenate([keys == 0, np.isnan(x)])
        unseen = np.zeros(missing.shape, bool)
        unseen[: len(keys)] = (keyed == 1) & self._counted
        return Encoded(ids, numbers, missing, unseen)

    def _keys(self, missing: Markers, values: list[Any]) -> list[np.ndarray]:
        try:
            column = _cells(pa.array(values, pa.string()))
        except (pa.ArrowTypeError, pa.ArrowInvalid):
            column = _cells(pa.array(list(map(_as_text, values)), pa.string()))
        found = cells.keys(column, missing, for_vocabulary=True)
        if found.as_given is not None and missing:  # a hashed field would not respell it
            raise Unusual
        return [found.keys, found.keys if found.as_given is None else found.as_given]

    def _numbers(self, missing: Markers, values: list[Any]) -> list[np.ndarray]:
        try:
            column = _cells(pa.array(values, pa.float64()))
        except (pa.ArrowTypeError, pa.ArrowInvalid):
            texts = [repr(value) if type(value) is float else _as_text(value) for value in values]
            column = _cells(pa.array(texts, pa.string()))
        numbers = cells.numbers(column, missing)
        if column.raw.bad:
            raise Unusual
        return [numbers]


def _stacks(fields: Sequence[Field], markers: Mapping[str, Markers]) -> list[_Stack]:
    stacks: dict[Markers, _Stack] = {}
    for place, field in enumerate(fields):
        stack = stacks.setdefault(markers[field.name], _Stack(markers[field.name], [], []))
        stack.columns.append(field.column)
        stack.places.append(place)
    return list(stacks.values()) or [_Stack((), [], [])]


def _read_stacks(
    stacks: Sequence[_Stack],
    rows: Records,
    shared: Mapping[str, Any],
    count: int,
    read: Callable[[Markers, list[Any]], list[np.ndarray]],
) -> list[np.ndarray]:
    """Each of `read`'s results as [fields, rows], in the order of the fields."""
    results = [
        _stacked(stack.columns, rows, shared, count, functools.partial(read, stack.missing))
        for stack in stacks
    ]
    if len(stacks) == 1:
        return results[0]
    order = np.argsort([place for stack in stacks for place in stack.places])
    return [np.concatenate(parts)[order] for parts in zip(*results, strict=True)]


def _stacked(
    columns: Sequence[str],
    rows: Records,
    shared: Mapping[str, Any],
    count: int,
    read: Callable[[list[Any]], list[np.ndarray]],
) -> list[np.ndarray]:
    """Each of `read`'s results as [fields, rows]. A shared value is read once."""
    own = [column for column in columns if column not in shared] if shared else columns
    common = [shared[column] for column in columns if column in shared] if shared else []
    try:
        if isinstance(rows, Mapping):
            values = list(itertools.chain.from_iterable(map(rows.__getitem__, own)))
        elif len(own) > 1:
            values = list(itertools.chain.from_iterable(map(operator.itemgetter(*own), rows)))
        else:
            values = [row[column] for row in rows for column in own]
        size = len(values)
        parsed = read(values + common)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise Unusual from None
    if count == 1 and not common:
        return [flat.reshape(-1, 1).copy() for flat in parsed]
    found, is_shared = [], np.array([column in shared for column in columns], bool)
    for flat in parsed:
        found.append(matrix := np.empty((len(columns), count), flat.dtype))
        order: Any = "C" if isinstance(rows, Mapping) else "F"
        matrix[~is_shared] = flat[:size].reshape((len(own), count), order=order)
        matrix[is_shared] = flat[size:, None]
    return found


def _as_text(value: Any) -> str | None:
    if value is None or type(value) is str:
        return value
    if type(value) in (int, bool) or (
        type(value) is float and value % 1 == 0 and abs(value) < 2**53
    ):
        return str(int(value) if type(value) is float else value)
    if type(value) is float and value != value:
        return None
    raise Unusual


def _cells(array: pa.Array) -> cells.Cells:
    return cells.Cells(Raw(Chunk(IN_MEMORY, b""), {"": array}, np.arange(len(array))), "", array)
