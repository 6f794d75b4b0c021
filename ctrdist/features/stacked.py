"""Encodes the single-valued fields of a small request all at once.

The values of all id fields are stacked into one column, and those of all numbers into another. The
encoder's own cell readers parse the two, so a request costs the same few calls however many fields
it has. Fields whose cells are read in another way make a stack of their own.
"""

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from ctrdist.config.features import Field, Markers
from ctrdist.features import cells, kernels
from ctrdist.features.cells import NumberSyntax
from ctrdist.features.encoder import Encoder
from ctrdist.features.numeric import scaled
from ctrdist.features.parsed import Numbers
from ctrdist.features.stacks import StackedBuckets, StackedNumber, Stacks
from ctrdist.features.vocabulary import UNSEEN
from ctrdist.formats.files import Chunk
from ctrdist.formats.frames import IN_MEMORY
from ctrdist.formats.parse import Raw

Records = Sequence[Mapping[str, Any]] | Mapping[str, Sequence[Any]]
"""Rows as dicts, or a dict of columns."""
Syntax = TypeVar("Syntax", bound=Hashable)
_TEXTS = frozenset({str, type(None)})


class Unusual(Exception):
    """The request needs `Encoder.read`, which takes any input and names any fault."""


class Request(NamedTuple):
    rows: Records
    shared: Mapping[str, Any]
    size: int


class Encoded(NamedTuple):
    ids: np.ndarray
    """[lookups, rows]. The lookups of crosses and of the `others` are left at 0."""
    numbers: np.ndarray
    """[rows, stacked numbers], scaled or ranked."""
    missing: np.ndarray
    unseen: np.ndarray
    """[`fields`, rows] both, as masks."""


class StackedEncoder:
    def __init__(self, encoder: Encoder) -> None:
        stacks = Stacks()
        for field in encoder.served_fields:
            encoder.by_field[field.name].join(stacks)
        numeric: list[StackedBuckets | StackedNumber] = [*stacks.buckets, *stacks.numbers]
        self.fields = [entry.field for entry in stacks.ids] + [entry.field for entry in numeric]
        self.others = stacks.others
        self._ranks = _Ranks(stacks.buckets)
        dense = [*(entry.field for entry in stacks.numbers), *self._ranks.fields]
        places = [encoder.layout.numbers.index(field.name) for field in dense]
        self._number_order = np.argsort(places)
        self.number_places = sorted(places)
        """Those of the stacked numbers among the dense features."""
        self._crosses = stacks.crosses
        self._encoder = encoder
        self._lookup = {name: numbers[0] for name, numbers in encoder.layout.field_lookups.items()}
        self._lookups = np.array([self._lookup[f.name] for f in self.fields if f.table], int)

        self._key_reader = _StackReader([(e.field, e.markers) for e in stacks.ids], _keys, ())
        self._hash_sizes = np.array([entry.field.hash_size or 0 for entry in stacks.ids], np.int64)
        self._tries_as_given = np.array([entry.tries_as_given for entry in stacks.ids], bool)
        self._counted = (self._hash_sizes == 0)[:, None]
        vocabularies = [entry.vocabulary for entry in stacks.ids]
        self._vocabulary_keys = kernels.array_list([v.keys for v in vocabularies], np.int64)
        self._vocabulary_rows = kernels.array_list(
            [() if v.rows is None else v.rows for v in vocabularies], np.int32
        )

        self._number_reader = _StackReader(
            [(entry.field, entry.syntax) for entry in numeric], _numbers, NumberSyntax((), False)
        )
        self._bounds = kernels.array_list([entry.bounds for entry in stacks.buckets], np.float64)
        self._bucket_encoders = [encoder.by_field[entry.field.name] for entry in stacks.buckets]
        self._snaps = np.array([entry.snaps for entry in stacks.buckets], bool)
        self._means = np.array([entry.scaling.mean for entry in stacks.numbers])
        self._deviations = np.array([entry.scaling.deviation for entry in stacks.numbers])
        self._logs = np.array([entry.scaling.is_log for entry in stacks.numbers], bool)

    def encode(self, request: Request) -> Encoded:
        keys, as_given = self._key_reader.read(request)
        (x,) = self._number_reader.read(request)
        key_ids = kernels.key_ids(
            keys,
            as_given,
            self._tries_as_given,
            self._hash_sizes,
            self._vocabulary_keys,
            self._vocabulary_rows,
        )
        bucket_ids, unsure = kernels.bucket_ids(x, self._bounds, self._snaps)
        for i in unsure:
            bucket_ids[i] = self._bucket_encoders[i].ids(Numbers(x[i]))
        ids = np.zeros((len(self._encoder.layout.lookups), request.size), np.int32)
        ids[self._lookups] = np.concatenate([key_ids, bucket_ids])
        if len(self._logs):
            unscaled = x[len(bucket_ids) :].T
            numbers = scaled((unscaled - self._means) / self._deviations, self._logs)
        else:
            numbers = np.zeros((request.size, 0), np.float32)
        if self._ranks.fields:
            numbers = np.concatenate([numbers, self._ranks.of(bucket_ids)], 1).take(
                self._number_order, 1
            )
        missing = np.concatenate([keys == 0, np.isnan(x)])
        unseen = np.zeros(missing.shape, bool)
        unseen[: len(keys)] = (key_ids == UNSEEN) & self._counted
        return Encoded(ids, numbers, missing, unseen)

    def add_crosses(self, ids: np.ndarray) -> None:
        """Fills in the crosses of `ids`, [lookups, rows], once that has all other single ids."""
        for cross in self._crosses:
            parts = {field.name: ids[self._lookup[field.name]] for field in cross.crosses}
            ids[self._lookup[cross.name]] = self._encoder.crossed_ids(cross, parts)


class _Ranks:
    """Looks up the ranks of all the bucketed fields that have one, in one joined array."""

    def __init__(self, buckets: Sequence[StackedBuckets]) -> None:
        ranks = {i: entry.ranks for i, entry in enumerate(buckets) if entry.ranks is not None}
        self.fields = [buckets[i].field for i in ranks]
        self._places = np.array(list(ranks), int)
        self._joined = np.concatenate([np.zeros(0, np.float32), *ranks.values()])
        self._starts = np.cumsum([0, *map(len, ranks.values())])[:-1]

    def of(self, bucket_ids: np.ndarray) -> np.ndarray:
        """[bucketed fields, rows] → [rows, `fields`]"""
        return self._joined[bucket_ids[self._places].T + self._starts]


class _StackReader(Generic[Syntax]):
    """Parses some fields' cells, with one call for all the fields that have the same syntax."""

    def __init__(
        self,
        fields: Sequence[tuple[Field, Syntax]],
        parse: Callable[[Syntax, list[Any]], list[np.ndarray]],
        any_syntax: Syntax,
    ) -> None:
        """`any_syntax` gives results of the right shape if there are no fields."""
        self._parse = parse
        places: dict[Syntax, list[int]] = {} if fields else {any_syntax: []}
        for place, (_, syntax) in enumerate(fields):
            places.setdefault(syntax, []).append(place)
        columns = [field.column for field, _ in fields]
        self._stacks = {syntax: [columns[i] for i in stack] for syntax, stack in places.items()}
        self._order = np.argsort(list(itertools.chain.from_iterable(places.values())))

    def read(self, request: Request) -> list[np.ndarray]:
        """Each of `parse`'s results as [fields, rows], in the order of the fields."""
        results = [self._stack(*stack, request) for stack in self._stacks.items()]
        if len(results) == 1:
            return results[0]
        return [np.concatenate(parts)[self._order] for parts in zip(*results, strict=True)]

    def _stack(self, syntax: Syntax, columns: list[str], request: Request) -> list[np.ndarray]:
        """A shared value is read once."""
        rows, shared, size = request
        row_columns, shared_values = columns, []
        if shared:
            row_columns = [column for column in columns if column not in shared]
            shared_values = [shared[column] for column in columns if column in shared]
        try:
            row_values = _values(rows, row_columns)
            results = self._parse(syntax, row_values + shared_values)
        except (KeyError, TypeError, ValueError, OverflowError):
            raise Unusual from None
        if size == 1 and not shared_values:
            return [flat.reshape(-1, 1).copy() for flat in results]
        is_shared = np.array([column in shared for column in columns], bool)
        matrices = []
        for flat in results:
            of_rows, of_shared = flat[: len(row_values)], flat[len(row_values) :]
            matrix = np.empty((len(columns), size), flat.dtype)
            if isinstance(rows, Mapping):
                matrix[~is_shared] = of_rows.reshape(len(row_columns), size)
            else:
                matrix[~is_shared] = of_rows.reshape(size, len(row_columns)).T
            matrix[is_shared] = of_shared[:, None]
            matrices.append(matrix)
        return matrices


def _values(rows: Records, columns: list[str]) -> list[Any]:
    """Column by column from a dict of columns, and otherwise row by row."""
    if isinstance(rows, Mapping):
        return list(itertools.chain.from_iterable(map(rows.__getitem__, columns)))
    if len(columns) > 1:
        return list(itertools.chain.from_iterable(map(operator.itemgetter(*columns), rows)))
    return [row[column] for row in rows for column in columns]


def _keys(markers: Markers, values: list[Any]) -> list[np.ndarray]:
    """The keys of the ids' usual spelling, and of the ids as they came."""
    if not _TEXTS.issuperset(map(type, values)):  # Arrow would take a UUID's bytes for text
        values = list(map(_as_text, values))
    keys = cells.keys(_cells(pa.array(values, pa.string())), markers, respelled=True)
    if keys.as_given is None:
        return [keys.keys, keys.keys]
    if markers:  # a field that takes ids as they come would not find a marker in another spelling
        raise Unusual
    return [keys.keys, keys.as_given]


def _numbers(syntax: NumberSyntax, values: list[Any]) -> list[np.ndarray]:
    try:
        column = _cells(pa.array(values, pa.float64()))
    except (pa.ArrowTypeError, pa.ArrowInvalid):
        texts = [
            syntax.text(value) if type(value) is float else _as_text(value) for value in values
        ]
        column = _cells(pa.array(texts, pa.string()))
    numbers = syntax.read(column)
    if column.raw.bad:
        raise Unusual
    return [numbers]


def _as_text(value: Any) -> str | None:
    """For the values whose text is beyond doubt."""
    if value is None or type(value) is str:
        return value
    if type(value) in (int, bool):
        return str(value)
    if type(value) is float:
        if value.is_integer() and abs(value) < 2**53:
            return str(int(value))
        if math.isnan(value):
            return None
    if type(value) is bytes:
        text = value.decode()
        if text.isprintable():  # other bytes may be a UUID
            return text
    if type(value) is np.float32 and value.is_integer() and abs(value) < 2**24:
        return str(int(value))
    raise Unusual


def _cells(array: pa.Array) -> cells.Cells:
    return cells.Cells(Raw(Chunk(IN_MEMORY, b""), {"": array}, np.arange(len(array))), "", array)
