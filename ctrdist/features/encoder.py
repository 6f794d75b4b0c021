"""The one encoder: raw columns in, ids and numbers out. Training and serving both call it."""

import copy
import functools
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa

from ctrdist.config.features import NO_COLUMN, Field
from ctrdist.config.job import Job
from ctrdist.config.keys import description
from ctrdist.config.markers import field_markers
from ctrdist.config.section import Affects
from ctrdist.features import bags, buckets, cells, sequences
from ctrdist.features.cells import Keys
from ctrdist.features.hashing import crossed_keys, hashed_ids
from ctrdist.features.layout import Layout, layout_of, ordered_fields, side_by_side
from ctrdist.features.numeric import scaled
from ctrdist.features.padding import Padding, padding_of
from ctrdist.features.vectors import Vectors, vectors
from ctrdist.features.vocabulary import GENERATIONS, MISSING, UNSEEN, Vocabulary
from ctrdist.formats.parse import Raw
from ctrdist.stored import old_fingerprints
from ctrdist.stored.fingerprints import array_digests, fingerprint

Values = dict[str, Keys | Vectors | np.ndarray]
"""The parsed column of each field: keys (64-bit hashes of the values), vectors or numbers."""


class Encoder:
    def __init__(self, job: Job, fitted: Mapping[str, np.ndarray], counting: bool = False) -> None:
        """`fitted` has each `Vocabulary`, and `bounds/`, `moments/` or `length/` with a field's
        name. After an update it also has `history/` (see `dataset.growth`).

        While `counting`, the vocabularies are still to be made.
        """
        self.job, self.fitted, self.fields = job, dict(fitted), ordered_fields(job)
        self.columns = _columns(f for f in self.fields if not f.feature.train_only)
        """The columns that scoring needs."""
        self.training_columns = _columns(self.fields)
        self.markers = field_markers(job, self.fields)
        """By field: the values that mean "missing"."""
        self.padding: dict[str, Padding] = {
            field.name: padding_of(field, None if counting else self.vocabulary(field))
            for field in self.fields
            if field.feature.kind in ("multi", "sequence")
        }
        names = {field.name: f"{GENERATIONS}{field.table}" for field in self.fields}
        self.generations = {field: fitted[name] for field, name in names.items() if name in fitted}
        """By field. See `GENERATIONS`."""

    @functools.cached_property
    def layout(self) -> Layout:
        fields = ordered_fields(self.job)  # all of them, also for a part that `only` made
        rows = {
            field.table: self.vocabulary(field).size
            if field.counted
            else 2 + len(self.bounds(field))
            for field in fields
            if field.table and not field.hash_size
        }
        lengths = {f.name: self._length(f) or 1 for f in fields if f.feature.kind == "vector"}
        return layout_of(self.job, rows, lengths)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the settings and fitted state. Encoders that share it give the same ids."""
        if "fingerprints" in self.job.legacy:
            return old_fingerprints.of_encoder(self.job.model_dump(), self.fitted)
        keys = description(self.job, Affects.ENCODING | Affects.VOCABULARY)
        return fingerprint("encoder", 1, {"keys": keys, "fitted": array_digests(self.fitted)})

    @property
    def logarithms(self) -> dict[str, str]:
        """Maps each log-scaled column, `x{j}`, to the name of its field."""
        numeric = (field for field in self.fields if field.is_number)
        return {f"x{j}": f.name for j, f in enumerate(numeric) if f.feature.scale == "log"}

    def only(self, fields: list[Field]) -> "Encoder":
        """An encoder for some of the fields. Its tables number their columns from 0."""
        part = copy.copy(self)
        part.fields = fields
        part.columns = part.training_columns = _columns(fields)
        return part

    def read(self, raw: Raw) -> Values:
        """Parses the columns, even before it is fitted. Marks unreadable rows of `raw` as bad.

        A `train_only` column that was not read counts as missing, and so does a dropped field.
        """
        for column in self.training_columns if self.training_columns != self.columns else ():
            raw.columns.setdefault(column, pa.nulls(len(raw.lines)))
        if any(field.feature.dropped for field in self.fields):
            raw.columns[NO_COLUMN] = pa.nulls(len(raw.lines))
        values: Values = {}
        for fields in side_by_side(self.fields):
            values |= sequences.history(raw, fields, self.markers, self.padding[fields[0].name])
        for field in self.fields:
            missing = self.markers[field.name]
            if field.feature.kind == "numeric":
                read = cells.comma_numbers if field.feature.decimal else cells.numbers
                values[field.name] = read(cells.cells(raw, field.column), missing)
            elif field.feature.kind == "categorical":
                values[field.name] = cells.keys(
                    cells.cells(raw, field.column), missing, field.counted
                )
            elif field.feature.kind == "multi":
                old, padding = "spelling" in self.job.legacy, self.padding[field.name]
                vocabulary = self.vocabulary(field).keys if old else None
                values[field.name] = bags.bag(raw, field, missing, padding, vocabulary)
            elif field.feature.kind == "vector":
                values[field.name] = vectors(raw, field, self._length(field))
        return values

    def ids(self, values: Values) -> dict[str, np.ndarray]:
        """For each field with an embedding table: the id (table row) of each key or number."""
        ids: dict[str, np.ndarray] = {}
        for field in self.fields:
            if (parsed := values.get(field.name)) is None:
                ids[field.name] = self.crossed_ids(field, ids)
            elif field.table and not isinstance(parsed, Vectors):
                ids[field.name] = self.field_ids(field, parsed)
        return ids

    def field_ids(self, field: Field, held: Keys | np.ndarray) -> np.ndarray:
        """The ids of one field. `held` is its parsed column: keys, or numbers to bucketize."""
        if not isinstance(held, Keys):
            bounds = self.bounds(field)
            x = held if field.feature.buckets == "log_squared" else buckets.snapped(held, bounds)
            ids = 1 + np.searchsorted(bounds, x, "right")
            return np.where(np.isnan(x), MISSING, ids).astype(np.int32)
        if field.hash_size:
            return hashed_ids(held.keys, field.hash_size)
        return self.vocabulary(field).ids(self.vocabulary_keys(field, held))

    def crossed_ids(self, cross: Field, ids: Mapping[str, np.ndarray]) -> np.ndarray:
        """From the ids of the fields that it crosses."""
        names = cross.feature.columns or ()
        keys = np.zeros(len(ids[names[0]]), np.int64)
        for name in names:
            part = ids[name]
            if (generations := self.generations.get(name)) is not None:
                part = part + (generations[part].astype(np.int64) << 32)
            keys = crossed_keys(keys, part)
        return hashed_ids(keys, cross.hash_size)

    def vocabulary(self, field: Field) -> Vocabulary:
        return Vocabulary.of(self.fitted, str(field.table))

    def vocabulary_keys(self, field: Field, held: Keys) -> np.ndarray:
        """Under `legacy: [spelling]`, it may hold an id as it came, not in its usual spelling."""
        if held.as_given is None or "spelling" not in self.job.legacy:
            return held.keys
        return np.where(
            self.vocabulary(field).ids(held.as_given) > UNSEEN, held.as_given, held.keys
        )

    def table(self, values: Values, ids: Mapping[str, np.ndarray], count: int) -> pa.Table:
        """`count` encoded rows, with the columns of the layout."""
        lookups: list[tuple[object, object]] = []
        numbers, lists = [], []
        for field in self.fields:
            parsed = values.get(field.name)
            if isinstance(parsed, Keys) and parsed.rows is not None:
                lookups += _multi_lookups(field, ids[field.name], parsed.rows, parsed.values, count)
            elif field.table:
                lookups.append((ids[field.name], None))
            elif isinstance(parsed, np.ndarray):
                numbers.append(self.scaled(field, parsed))
            elif isinstance(parsed, Vectors):
                lists.append(parsed.padded(self.layout.vectors[field.name]))
        columns = {f"id{i}": ids for i, (ids, _) in enumerate(lookups)}
        columns |= {f"value{i}": value for i, (_, value) in enumerate(lookups) if value is not None}
        columns |= {f"x{j}": x for j, x in enumerate(numbers)}
        return pa.table(columns | {f"vector{k}": floats for k, floats in enumerate(lists)})

    def encode(self, raw: Raw) -> pa.Table:
        values = self.read(raw)
        return self.table(values, self.ids(values), len(raw.lines))

    def _length(self, vector: Field) -> int | None:
        fitted = self.fitted.get(f"length/{vector.name}")
        return vector.feature.length if fitted is None else int(fitted[0])

    def bounds(self, field: Field) -> np.ndarray:
        given = field.feature.buckets
        if isinstance(given, int):
            return self.fitted[f"bounds/{field.name}"]
        return buckets.log_squared_bounds() if given == "log_squared" else np.array(given)

    def scaled(self, field: Field, x: np.ndarray) -> np.ndarray:
        if field.feature.scale == "standard":
            mean, deviation = self.fitted[f"moments/{field.name}"]
            x = (x - mean) / deviation
        return scaled(x, field.feature.scale == "log")


def _columns(fields: Iterable[Field]) -> list[str]:
    read = (f for f in fields if f.feature.kind != "cross" and not f.feature.dropped)
    named = (column for f in read for column in (f.column, f.feature.values))
    return [column for column in dict.fromkeys(named) if column]


def _multi_lookups(
    field: Field, ids: np.ndarray, rows: np.ndarray, values: np.ndarray | None, count: int
) -> list[tuple[object, object]]:
    """The ids and values of a multi-valued field's lookups."""
    lengths = np.bincount(rows, minlength=count)
    if field.feature.pooling == "slots":  # an empty slot is the missing id with the value 0
        shape, places = (field.feature.max_length or 0, count), (bags.places_in_row(rows), rows)
        slot_ids, slot_values = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        slot_ids[places], slot_values[places] = ids, 1 if values is None else values
        return list(zip(slot_ids, slot_values, strict=True))
    if field.feature.pooling == "mean":  # TorchRec's mean pooling is wrong for weighted bags
        values = (1 if values is None else values) / lengths[rows]
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    listed = functools.partial(pa.ListArray.from_arrays, offsets)
    return [(listed(ids), None if values is None else listed(values.astype(np.float32)))]
