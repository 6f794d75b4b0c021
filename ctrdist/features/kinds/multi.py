"""`kind: multi`: a bag of ids in each cell, perhaps with a value for each id."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pydantic
from pydantic import NonNegativeInt, model_validator

from ctrdist.config.features import (
    MAX_IDS,
    Field,
    JobMarkers,
    Markers,
    PrintedListsKey,
    SeparatorKey,
)
from ctrdist.features import cells
from ctrdist.features.bags import Items, ListSyntax, as_lists, items_of, places_in_row
from ctrdist.features.cells import Cells
from ctrdist.features.field_encoder import Array
from ctrdist.features.keyed import KeyedFeature, KeyEncoder
from ctrdist.features.layout import FieldColumns, Lookup
from ctrdist.features.padding import RUN_OF_A_REAL_ID, Padding, padding_of, unpadded
from ctrdist.features.parsed import Keys, Parsed
from ctrdist.formats.parse import Raw


class Multi(KeyedFeature):
    holds_lists = True
    may_be_padded = True

    separator: SeparatorKey = "|"
    value_separator: str | None = pydantic.Field(default=None, min_length=1)
    """The separator between an id and its value, such as the colon in `17:0.5`."""
    values: str | None = None
    """A column that lists each id's value, as an alternative to `value_separator`."""
    pooling: Literal["sum", "mean", "slots"] = "sum"
    """How a row's ids are pooled. `slots` makes `max_length` fields, and rejects longer rows."""
    max_length: int | None = pydantic.Field(default=None, ge=1, le=MAX_IDS)
    """Keep a bag's first N ids."""
    id_range: tuple[NonNegativeInt, NonNegativeInt] | None = None
    """`[low, high]`: keep only the integer ids with low ≤ id < high."""
    printed_lists: PrintedListsKey = True
    sort_ids: bool = False
    """Sort each row's ids first, so that their order doesn't matter. True for `pooling: slots`."""

    @model_validator(mode="after")
    def _fits_slots(self) -> Self:
        if self.pooling == "slots" and not self.max_length:
            raise ValueError("`pooling: slots` needs `max_length`")
        if self.pooling == "slots" and "sort_ids" not in self.model_fields_set:
            # Set past pydantic, so that it stays a default, which a stored run's value overrides.
            object.__setattr__(self, "sort_ids", True)
        return self

    def fields(self, name: str) -> list[Field]:
        values = None if self.dropped else self.values
        return [
            dataclasses.replace(field, max_length=self.max_length, second_column=values)
            for field in super().fields(name)
        ]

    @property
    def can_be_target(self) -> bool:
        return not self.train_only and self.pooling != "slots"

    def usual_markers(self, job: JobMarkers) -> Markers:
        return job.padded_lists

    def lookups(self, field: Field, single: Lookup) -> list[Lookup]:
        if self.pooling == "slots":
            names = (f"{field.name}[{slot}]" for slot in range(self.max_length or 0))
            return [dataclasses.replace(single, name=name, valued=True) for name in names]
        valued = bool(self.values or self.value_separator) or self.pooling == "mean"
        return [dataclasses.replace(single, valued=valued, is_bag=True)]

    def encoder_class(self) -> type["MultiEncoder"]:
        return MultiEncoder


class _Entries(NamedTuple):
    ids: Items
    values: np.ndarray | None


class MultiEncoder(KeyEncoder[Multi]):
    @functools.cached_property
    def padding(self) -> Padding:
        feature = self.feature
        has_fixed_places = feature.pooling == "slots" and not feature.sort_ids
        if feature.missing is not None or feature.value_separator or has_fixed_places:
            return {}
        # A sorted bag's real 0 always comes first, so while counting only a run is padding.
        return padding_of(self.field, self.state, while_counting=RUN_OF_A_REAL_ID)

    def read(self, raw: Raw, earlier: Mapping[str, Parsed]) -> Keys:
        feature, column = self.feature, self.field.column
        items, values = self._entries(raw)
        rows, keys = items.rows, self.read_cells(items)
        chosen = unpadded(np.flatnonzero(keys.keys), keys.keys, rows, self.padding)
        if values is not None:
            raw.reject(rows[chosen[np.isnan(values[chosen])]], column, "has an id without a value")
        if feature.id_range:
            low, high = feature.id_range
            ids = cells.numbers(items, self.markers)[chosen]
            chosen = chosen[(low <= ids) & (ids < high)]
        if feature.sort_ids:
            chosen = self._sorted(chosen, items, keys, values)
        limit = feature.max_length or MAX_IDS
        too_long = np.bincount(rows[chosen], minlength=len(raw.lines)) > limit
        if feature.pooling == "slots" or not feature.max_length:
            raw.reject(too_long, column, f"has more than the limit of {limit:,} ids")
        if too_long.any():
            chosen = chosen[places_in_row(rows[chosen]) < limit]
        return Keys(
            keys.keys[chosen],
            rows[chosen],
            values=None if values is None else values[chosen],
            cut=too_long,
            as_given=None if keys.as_given is None else keys.as_given[chosen],
        )

    def uniform(self, column: Cells) -> pa.Array:
        return self.uniform_lists(column, self._syntax)

    def first_ids(self, column: Cells) -> pa.Array:
        """Of a bag, its first id."""
        items = items_of(column, self._syntax)
        if self.feature.value_separator:
            items = _split_pairs(items, self.feature.value_separator).ids
        ids = super().first_ids(items)
        present = np.flatnonzero(ids.is_valid())
        rows, firsts = np.unique(items.rows[present], return_index=True)
        places = np.full(len(column.array), -1)
        places[rows] = present[firsts]
        return ids.take(pa.array(places, mask=places < 0))

    def id_columns(
        self, parsed: Keys, ids: np.ndarray, names: FieldColumns, count: int
    ) -> dict[str, Array]:
        assert parsed.rows is not None
        values = np.ones(1) if parsed.values is None else parsed.values
        if self.feature.pooling == "slots":
            return _slots(ids, values, parsed.rows, names, count)
        lengths = np.bincount(parsed.rows, minlength=count)
        if self.feature.pooling == "mean":  # TorchRec's mean pooling is wrong for weighted bags
            values = values / lengths[parsed.rows]
        (lookup,) = names.lookups
        columns = {lookup.ids: as_lists(ids, lengths)}
        if lookup.values:
            columns[lookup.values] = as_lists(values.astype(np.float32), lengths)
        return columns

    def recipe(self) -> dict[str, Any]:
        keys = ["separator", "value_separator", "printed_lists", "pooling", "max_length"]
        keys += ["id_range", "sort_ids"]
        recipe = super().recipe() | {key: getattr(self.feature, key) for key in keys}
        return recipe | {"values": self.field.second_column, "padding": self.padding}

    @property
    def _syntax(self) -> ListSyntax:
        feature = self.feature
        return ListSyntax(feature.separator, feature.printed_lists, feature.value_separator)

    def _entries(self, raw: Raw) -> _Entries:
        feature, syntax = self.feature, self._syntax
        known_ids = self.vocabulary.keys if self.state.old_spelling else None
        items = items_of(cells.cells(raw, self.field.column), syntax, known_ids)
        if feature.value_separator:
            return _split_pairs(items, feature.value_separator)
        if self.field.second_column:
            values = items_of(cells.cells(raw, self.field.second_column), syntax)
            return _Entries(items, _aligned_values(items, values))
        if feature.values:  # the feature is dropped, so it has no ids
            return _Entries(items, np.zeros(0))
        return _Entries(items, None)

    def _sorted(
        self, chosen: np.ndarray, items: Items, keys: Keys, values: np.ndarray | None
    ) -> np.ndarray:
        """Numbers come first. Text follows by its key, which also tells `07` from `7`."""
        if self.state.old_spelling:
            criteria = [items.rows, cells.numbers(items, self.markers)]
        else:
            criteria = [items.rows, cells.numbers_among(items), keys.keys]
        if values is not None:
            criteria.append(values)
        return chosen[np.lexsort([criterion[chosen] for criterion in reversed(criteria)])]


def _split_pairs(items: Items, separator: str) -> _Entries:
    """An id without the separator has the value 1."""
    texts = cells.texts(items).fill_null("")
    pairs = pc.split_pattern(texts, separator, max_splits=1, reverse=True)
    starts = pairs.offsets.to_numpy()[:-1]
    has_value = np.diff(pairs.offsets) > 1
    values = pc.if_else(has_value, pairs.values.take(starts + has_value), "1")
    return _Entries(items.holding(pairs.values.take(starts)), cells.numbers(items.holding(values)))


def _aligned_values(ids: Items, values: Items) -> np.ndarray:
    count = len(ids.raw.lines)
    uneven = np.bincount(ids.rows, minlength=count) != np.bincount(values.rows, minlength=count)
    ids.raw.reject(uneven, values.column, f"does not have one value for each id in {ids.column!r}")
    aligned = np.ones(len(ids.rows))
    aligned[~uneven[ids.rows]] = cells.numbers(values)[~uneven[values.rows]]
    return aligned


def _slots(
    ids: np.ndarray, values: np.ndarray, rows: np.ndarray, names: FieldColumns, count: int
) -> dict[str, Array]:
    """An empty slot is the missing id with the value 0."""
    slots = places_in_row(rows)
    slot_ids = np.zeros((len(names.lookups), count), np.int32)
    slot_values = np.zeros(slot_ids.shape, np.float32)
    slot_ids[slots, rows] = ids
    slot_values[slots, rows] = values
    columns = {}
    for slot, lookup in enumerate(names.lookups):
        assert lookup.values
        columns[lookup.ids] = slot_ids[slot]
        columns[lookup.values] = slot_values[slot]
    return columns
