"""What encoded rows hold, and how a model's inputs are grouped."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ctrdist.config.features import Field, fields_of
from ctrdist.config.job import Job

FIELDS, CROSSES, TRAIN_ONLY = "fields", "crosses", "train_only"
"""Groups of inputs: the embeddings of `model.dim`, and two groups of weights that are added to the
logits. Each other `dim` makes a group too, and so does each sequence."""
SUMMED = "summed"
"""In retrieval, this begins the group of a sequence whose embeddings are added up."""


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


class LookupColumns(NamedTuple):
    """The names of a lookup's encoded columns."""

    ids: str
    values: str | None


class FieldColumns(NamedTuple):
    """The names of a field's encoded columns: those of its lookups, and its number or vector."""

    lookups: tuple[LookupColumns, ...] = ()
    dense: str | None = None

    @property
    def all(self) -> list[str]:
        names = [name for lookup in self.lookups for name in lookup]
        return [name for name in (*names, self.dense) if name]


@dataclass(frozen=True)
class Layout:
    """Encoded rows have the columns `id{i}` and `value{i}` for lookup i, `x{j}` for number j,
    `vector{k}` for vector k, and their labels."""

    lookups: tuple[Lookup, ...]
    numbers: tuple[str, ...]
    """The numeric fields that have no table, and those that have a rank beside it."""
    tables: dict[str, int]
    """The number of rows of each table."""
    histories: tuple[History, ...] = ()
    vectors: dict[str, int] = dataclasses.field(default_factory=dict)
    """The length of each vector field."""
    labels: tuple[str, ...] = ("label",)
    """The column of each task's label."""
    added: tuple[str, ...] = ()
    """The fields that joined a trained model. They are the last of their kind."""
    is_grouped: bool = False
    """Whether a shard's record is a group of rows. See `prepare.grouped`."""
    item_fields: tuple[str, ...] = ()
    """For retrieval, those of the item's tower. A batch has them for its candidates."""

    @functools.cached_property
    def lookup_columns(self) -> tuple[LookupColumns, ...]:
        return tuple(
            LookupColumns(f"id{i}", f"value{i}" if lookup.valued else None)
            for i, lookup in enumerate(self.lookups)
        )

    @functools.cached_property
    def number_columns(self) -> dict[str, str]:
        """By field."""
        return {name: f"x{j}" for j, name in enumerate(self.numbers)}

    @functools.cached_property
    def vector_columns(self) -> dict[str, str]:
        """By field."""
        return {name: f"vector{k}" for k, name in enumerate(self.vectors)}

    @functools.cached_property
    def dense_columns(self) -> list[str]:
        return [*self.number_columns.values(), *self.vector_columns.values()]

    @functools.cached_property
    def columns(self) -> list[str]:
        """All the encoded columns but the labels, in the order that a shard has them."""
        ids = [lookup.ids for lookup in self.lookup_columns]
        values = [lookup.values for lookup in self.lookup_columns if lookup.values]
        return [*ids, *values, *self.dense_columns]

    @functools.cached_property
    def field_lookups(self) -> dict[str, list[int]]:
        """The numbers of the lookups of each field that has a table."""
        numbers: dict[str, list[int]] = {}
        for number, lookup in enumerate(self.lookups):
            numbers.setdefault(lookup.field, []).append(number)
        return numbers

    @functools.cached_property
    def field_columns(self) -> dict[str, FieldColumns]:
        lookups = {
            name: tuple(self.lookup_columns[i] for i in numbers)
            for name, numbers in self.field_lookups.items()
        }
        dense = self.number_columns | self.vector_columns
        return {
            name: FieldColumns(lookups.get(name, ()), dense.get(name))
            for name in (*lookups, *dense)
        }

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
    return sorted(fields_of(job.features), key=lambda field: bool(field.crosses))


def side_by_side(fields: list[Field]) -> list[list[Field]]:
    """For each history: its first sequence, and then those beside it."""
    histories = {field.name: [field] for field in fields if field.target and not field.beside}
    for field in fields:
        if field.beside:
            histories[field.beside.name].append(field)
    return list(histories.values())


def label_columns(job: Job) -> tuple[str, ...]:
    return tuple(f"label{number or ''}" for number in range(len(job.all_tasks)))


def layout_of(
    job: Job, rows: Mapping[str, int] | None = None, lengths: Mapping[str, int] | None = None
) -> Layout:
    """`rows` gives the size of each table that is not hashed, and `lengths` that of each vector.
    Without them, those tables have no rows, and vectors have one float."""
    fields = ordered_fields(job)
    lookups = tuple(lookup for field in fields for lookup in _lookups(field, job.model.dim))
    histories = side_by_side(fields)
    item_fields: tuple[str, ...] = ()
    if job.retrieval:
        item_fields = tuple(field.name for field in job.retrieval.item_tower(fields))
        events = job.retrieval.events_field(fields).name if job.predicts_next_items else None
        histories = [sequences for sequences in histories if sequences[0].name == events]
        in_order = [field.name for sequences in histories for field in sequences]
        lookups = tuple(_in_its_tower(lookup, item_fields, in_order) for lookup in lookups)
    numbers = {lookup.field: i for i, lookup in enumerate(lookups)}
    return Layout(
        lookups,
        numbers=tuple(field.name for field in fields if field.is_number or field.has_rank),
        tables={f.table: f.hash_size or (rows[f.table] if rows else 0) for f in fields if f.table},
        histories=tuple(_history(sequences, numbers) for sequences in histories),
        vectors={f.name: lengths[f.name] if lengths else 1 for f in fields if f.is_vector},
        labels=label_columns(job),
        added=tuple(field.name for field in fields if field.feature.added),
        is_grouped=bool(job.data.group) or job.predicts_next_items,
        item_fields=item_fields,
    )


def _in_its_tower(
    lookup: Lookup, item_fields: Collection[str], in_order: Collection[str]
) -> Lookup:
    """A cross is an embedding like any other, and a sequence that is not read `in_order` a bag."""
    if lookup.field in in_order:
        return lookup
    if lookup.is_sequence:
        return dataclasses.replace(lookup, is_sequence=False, group=f"{SUMMED} {lookup.field}")
    tower = "item" if lookup.field in item_fields else "user"
    return dataclasses.replace(lookup, group=f"{tower} {lookup.dim or FIELDS}")


def _history(sequences: list[Field], lookup_numbers: Mapping[str, int]) -> History:
    max_length = sequences[0].max_length
    assert max_length
    return History(
        lookups=tuple(lookup_numbers[field.name] for field in sequences),
        targets=tuple(lookup_numbers[field.target.name] for field in sequences if field.target),
        max_length=max_length,
        planned_length=max_length,
    )


def _lookups(field: Field, usual_dim: int) -> list[Lookup]:
    if not field.table:
        return []
    dim = (field.target or field).feature.dim
    if dim == usual_dim:
        dim = None
    group = f"dim {dim}" if dim else FIELDS
    if field.feature.train_only:
        group = TRAIN_ONLY
    single = Lookup(
        field.name, field.name, field.table, valued=False, is_bag=False, group=group, dim=dim
    )
    return field.feature.lookups(field, single)
