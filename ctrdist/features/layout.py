"""What encoded rows hold, and how a model's inputs are grouped."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ctrdist.config.features import SEQUENCE_LENGTH, Field, fields_of
from ctrdist.config.job import Job

FIELDS, CROSSES, TRAIN_ONLY = "fields", "crosses", "train_only"
"""Groups of inputs: the embeddings of `model.dim`, and two groups of weights that are added to the
logits. Each other `dim` makes a group too, and so does each sequence."""


@dataclass(frozen=True)
class Lookup:
    """A *lookup* gives the model one embedding per row: for a field, or one slot of a field.

    The lookup of a sequence gives one embedding for each of its ids.
    """

    name: str
    field: str
    table: str
    valued: bool
    """Whether each id has a value that its vector is multiplied by."""
    is_bag: bool
    """True if a row has any number of ids. False if it has just one."""
    group: str = FIELDS
    dim: int | None = None
    """Its embedding dimension, if that is not `model.dim`."""
    is_sequence: bool = False


class History(NamedTuple):
    """A sequence and those beside it."""

    lookups: tuple[int, ...]
    targets: tuple[int, ...]
    """The lookup of each one's target."""
    max_length: int
    planned_length: float
    """The ids per row that memory is planned for."""


@dataclass(frozen=True)
class Layout:
    """Encoded rows have the columns `id{i}` and `value{i}` for lookup i, `x{j}` for number j,
    `vector{k}` for vector k, and their labels."""

    lookups: tuple[Lookup, ...]
    numbers: tuple[str, ...]
    """The numeric fields that have no table."""
    tables: dict[str, int]
    """The number of rows of each table."""
    histories: tuple[History, ...] = ()
    vectors: dict[str, int] = field(default_factory=dict)
    """The length of each vector field."""
    labels: tuple[str, ...] = ("label",)
    """The column of each task's label."""
    added: tuple[str, ...] = ()
    """The fields that joined a trained model. They are the last of their kind."""

    @property
    def valued(self) -> bool:
        return any(lookup.valued for lookup in self.lookups)

    @functools.cached_property
    def added_tables(self) -> dict[str, str]:
        """The tables that came with an added field, and that field. They start at 0."""
        first = {lookup.table: lookup.field for lookup in reversed(self.lookups)}
        return {table: name for table, name in first.items() if name in self.added}

    @property
    def dense_width(self) -> int:
        """A row's dense features are its numbers, and then its vectors."""
        return len(self.numbers) + sum(self.vectors.values())

    @property
    def embeddings_per_row(self) -> list[float]:
        """For each lookup, as planned."""
        lengths = {i: history.planned_length for history in self.histories for i in history.lookups}
        return [lengths.get(i, 1.0) for i in range(len(self.lookups))]

    @functools.cached_property
    def groups(self) -> dict[str, list[int]]:
        """The lookups of each group but the sequences. The model gets a group as one
        [batch, lookups, width] tensor, and `Network.group_widths` has the widths."""
        groups: dict[str, list[int]] = {}
        for number, lookup in enumerate(self.lookups):
            if not lookup.is_sequence:
                groups.setdefault(lookup.group, []).append(number)
        return groups

    @functools.cached_property
    def served(self) -> dict[int, Lookup]:
        """The lookups that scoring needs, by their number."""
        return {i: lookup for i, lookup in enumerate(self.lookups) if lookup.group != TRAIN_ONLY}


def ordered_fields(job: Job) -> list[Field]:
    """Crosses come last, as they are made from other fields' ids."""
    return sorted(fields_of(job.features), key=lambda field: field.feature.kind == "cross")


def side_by_side(fields: list[Field]) -> list[list[Field]]:
    """For each history: its first sequence, and then those beside it."""
    leading = (f for f in fields if f.target and not f.feature.beside)
    return [[first, *(f for f in fields if f.feature.beside == first.name)] for first in leading]


def label_columns(job: Job) -> tuple[str, ...]:
    return tuple(f"label{number or ''}" for number in range(len(job.all_tasks)))


def layout_of(
    job: Job, rows: Mapping[str, int] | None = None, lengths: Mapping[str, int] | None = None
) -> Layout:
    """`rows` gives the size of each table that is not hashed, and `lengths` that of each vector.
    Without them, those tables have no rows, and vectors have one float."""
    fields = ordered_fields(job)
    lookups = tuple(lookup for field in fields for lookup in _lookups(field, job.model.dim))
    number = {lookup.field: i for i, lookup in enumerate(lookups)}
    histories = (
        History(
            tuple(number[f.name] for f in own),
            tuple(number[str(f.feature.target)] for f in own),
            limit := own[0].feature.max_length or SEQUENCE_LENGTH,
            limit,
        )
        for own in side_by_side(fields)
    )
    return Layout(
        lookups,
        tuple(field.name for field in fields if field.is_number),
        {f.table: f.hash_size or (rows[f.table] if rows else 0) for f in fields if f.table},
        tuple(histories),
        {f.name: lengths[f.name] if lengths else 1 for f in fields if f.feature.kind == "vector"},
        label_columns(job),
        tuple(field.name for field in fields if field.feature.added),
    )


def _lookups(field: Field, usual_dim: int) -> list[Lookup]:
    feature, name, table = field.feature, field.name, field.table
    if not table:
        return []
    dim = (field.target or field).feature.dim
    dim = None if dim == usual_dim else dim
    if field.target:
        return [Lookup(name, name, table, False, True, f"sequence {name}", dim, is_sequence=True)]
    group = CROSSES if feature.kind == "cross" else f"dim {dim}" if dim else FIELDS
    group = TRAIN_ONLY if feature.train_only else group
    if feature.pooling == "slots":
        slots = (f"{name}[{i}]" for i in range(feature.max_length or 0))
        return [Lookup(slot, name, table, True, False, group, dim) for slot in slots]
    valued = bool(feature.values or feature.value_separator) or feature.pooling == "mean"
    return [Lookup(name, name, table, valued, feature.kind == "multi", group, dim)]
