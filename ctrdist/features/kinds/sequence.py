"""`kind: sequence`: a history of ids, oldest first. Several may stand side by side."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

import numpy as np
import pyarrow as pa
import pydantic

from ctrdist.config.features import (
    MAX_IDS,
    Built,
    Feature,
    Field,
    JobMarkers,
    Markers,
    MissingKey,
    PrintedListsKey,
    SeparatorKey,
)
from ctrdist.errors import suggestion
from ctrdist.features import cells
from ctrdist.features.bags import ListSyntax, as_lists, items_of, places_in_row
from ctrdist.features.cells import Cells
from ctrdist.features.field_encoder import Array
from ctrdist.features.keyed import KeyEncoder
from ctrdist.features.layout import FieldColumns, Lookup
from ctrdist.features.padding import Padding, padding_of, unpadded
from ctrdist.features.parsed import Keys, Parsed
from ctrdist.formats.parse import Raw

DEFAULT_LENGTH = 50


class IdSequence(Feature):
    holds_lists = True
    may_be_padded = True

    missing: MissingKey = None
    separator: SeparatorKey = "|"
    max_length: int | None = pydantic.Field(default=None, ge=1, le=MAX_IDS)
    """Keep a sequence's newest N ids; by default 50."""
    printed_lists: PrintedListsKey = True
    target: str | None = None
    """The field of the candidate. The sequence uses that field's table."""
    beside: str | None = None
    """Another sequence of equal length, whose ids belong to the same events."""
    built: Built | None = None

    @pydantic.model_validator(mode="after")
    def _has_a_target(self) -> Self:
        if not self.target:
            raise ValueError("a sequence needs a `target`: the field that holds the candidate")
        return self

    def fields(self, name: str) -> list[Field]:
        max_length = self.max_length or DEFAULT_LENGTH
        return [
            Field(field_name, column, self, max_length=max_length, built=self.built)
            for field_name, column in self.field_columns(name)
        ]

    def linked(self, field: Field, fields: Sequence[Field]) -> Field:
        targets = {other.name: other for other in fields if other.feature.can_be_target}
        if self.target not in targets:
            raise ValueError(
                f"the sequence {field.name!r} has the target {self.target!r}, which is no "
                f"categorical or multi field that scoring reads; "
                f"{suggestion(str(self.target), targets)}"
            )
        target = targets[self.target].feature.linked(targets[self.target], fields)
        first = self._first(field, fields)
        built = first.built if first else self.built
        if self.built not in (None, built):
            raise ValueError(f"{field.name!r} is built as {self.beside!r} is; drop its `built`")
        return dataclasses.replace(
            field,
            table=target.table,
            hash_size=target.hash_size,
            counted=target.counted,
            respelled=target.respelled,
            max_length=(first or field).max_length,
            target=target,
            beside=first,
            built=built,
        )

    def _first(self, field: Field, fields: Sequence[Field]) -> Field | None:
        """The sequence that this one stands beside."""
        if not self.beside:
            return None
        leading = {
            other.name: other
            for other in fields
            if isinstance(other.feature, IdSequence) and not other.feature.beside
        }
        if self.beside not in leading:
            raise ValueError(
                f"{field.name!r} is beside {self.beside!r}, which must be a sequence with no "
                f"`beside` of its own; {suggestion(self.beside, leading)}"
            )
        if self.added and not leading[self.beside].feature.added:
            raise ValueError(
                f"{field.name!r} can't be added beside a trained sequence; drop `beside`"
            )
        return leading[self.beside]

    def usual_markers(self, job: JobMarkers) -> Markers:
        """The first sequence marks the padding for those beside it."""
        return job.ids if self.beside or self.built else job.padded_lists

    def lookups(self, field: Field, single: Lookup) -> list[Lookup]:
        group = f"sequence {field.name}"
        return [dataclasses.replace(single, is_bag=True, group=group, is_sequence=True)]

    def encoder_class(self) -> type["SequenceEncoder"]:
        return SequenceEncoder


class _Events(NamedTuple):
    """The positions of a history, as its first sequence has them."""

    rows: np.ndarray
    """The row of each position, whether it is kept or not."""
    kept: np.ndarray
    cut: np.ndarray
    """The rows that lost positions to `max_length`."""


@dataclass(frozen=True, kw_only=True)
class _SequenceKeys(Keys):
    events: _Events


class SequenceEncoder(KeyEncoder[IdSequence]):
    @functools.cached_property
    def padding(self) -> Padding:
        if self.feature.missing is not None or self.field.beside or self.field.built:
            return {}
        # A history's real 0 also comes amid it, or as its target, and is counted there.
        return padding_of(self.field, self.state, while_counting=1)

    def read(self, raw: Raw, earlier: Mapping[str, Parsed]) -> Keys:
        column = cells.cells(raw, self.field.column)
        if pa.types.is_map(column.array.type):
            raise column.refusal("a sequence is a list of ids, oldest first")
        items = items_of(column, ListSyntax(self.feature.separator, self.feature.printed_lists))
        keys = self.read_cells(items)
        if self.field.beside:
            events = cast(_SequenceKeys, earlier[self.field.beside.name]).events
            keys = self._aligned(raw, keys, items.rows, events)
        else:
            events = self._events(keys, items.rows, len(raw.lines))
        return _SequenceKeys(
            keys.keys[events.kept],
            events.rows[events.kept],
            cut=events.cut,
            as_given=None if keys.as_given is None else keys.as_given[events.kept],
            events=events,
        )

    def uniform(self, column: Cells) -> pa.Array:
        syntax = ListSyntax(self.feature.separator, self.feature.printed_lists)
        return self.uniform_lists(column, syntax)

    def id_columns(
        self, parsed: Keys, ids: np.ndarray, names: FieldColumns, count: int
    ) -> dict[str, Array]:
        assert parsed.rows is not None
        return {names.lookups[0].ids: as_lists(ids, np.bincount(parsed.rows, minlength=count))}

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | {
            "separator": self.feature.separator,
            "printed_lists": self.feature.printed_lists,
            "max_length": self.field.max_length,
            "beside": self.feature.beside,
            "padding": self.padding,
        }

    def _events(self, keys: Keys, rows: np.ndarray, count: int) -> _Events:
        """A position is dropped if its id is missing, is padding, or is too old."""
        kept = unpadded(np.flatnonzero(keys.keys), keys.keys, rows, self.padding)
        surplus = np.bincount(rows[kept], minlength=count) - (self.field.max_length or 0)
        kept = kept[places_in_row(rows[kept]) >= surplus[rows[kept]]]
        return _Events(rows, kept, cut=surplus > 0)

    def _aligned(self, raw: Raw, keys: Keys, rows: np.ndarray, events: _Events) -> Keys:
        """A key for each of the first sequence's positions. A row of another length has none."""
        first = self.field.beside
        assert first
        first_lengths = np.bincount(events.rows, minlength=len(raw.lines))
        lengths = np.bincount(rows, minlength=len(raw.lines))
        uneven = lengths != first_lengths
        # As text, a list of one missing id is an empty cell. An old client lacks an added column.
        may_be_empty = (first_lengths <= 1) | self.feature.added | self.feature.dropped
        if not first.feature.dropped:
            problem = f"does not have one id for each id in {first.column!r}"
            raw.reject(uneven & ~(may_be_empty & (lengths == 0)), self.field.column, problem)

        def spread(by_item: np.ndarray) -> np.ndarray:
            by_position = np.zeros(len(events.rows), by_item.dtype)
            by_position[~uneven[events.rows]] = by_item[~uneven[rows]]
            return by_position

        as_given = None if keys.as_given is None else spread(keys.as_given)
        return Keys(spread(keys.keys), as_given=as_given)
