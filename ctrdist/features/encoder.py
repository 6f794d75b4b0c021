"""The one encoder: raw columns in, ids and numbers out. Training and serving both call it.

It leaves all that is particular to a kind of feature to that kind's `FieldEncoder`.
"""

import copy
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ctrdist.config.features import NO_COLUMN, Field
from ctrdist.config.job import Job
from ctrdist.config.keys import description
from ctrdist.config.markers import field_markers
from ctrdist.config.section import Affects
from ctrdist.features.field_encoder import Array, EncoderState, FieldEncoder, Fitted
from ctrdist.features.layout import Layout, layout_of, ordered_fields
from ctrdist.features.parsed import Parsed
from ctrdist.features.vocabulary import GENERATIONS, Vocabulary
from ctrdist.formats.parse import Raw
from ctrdist.stored import old_fingerprints
from ctrdist.stored.fingerprints import array_digests, fingerprint

Values = dict[str, Parsed]
"""The parsed column of each field. A cross has none."""


class Encoder:
    def __init__(self, job: Job, fitted: Fitted, counting: bool = False) -> None:
        """`fitted` has each `Vocabulary`, and what each field's `Fitter` gave. After an update it
        also has `history/` (see `prepare.growth`).

        While `counting`, the vocabularies are still to be made.
        """
        self.job = job
        self.fitted = dict(fitted)
        self.fields = ordered_fields(job)
        self.columns = _raw_columns(self.served_fields)
        """The columns that scoring needs."""
        self.training_columns = _raw_columns(self.fields)
        markers = field_markers(job, self.fields)
        state = EncoderState(self.fitted, counting, old_spelling="spelling" in job.legacy)
        self.by_field: dict[str, FieldEncoder[Any, Any]] = {
            field.name: field.feature.encoder_class()(field, markers[field.name], state)
            for field in self.fields
        }
        """The encoder of each of the job's fields, also in a part that `only` made."""

    @property
    def served_fields(self) -> list[Field]:
        return [field for field in self.fields if not field.feature.train_only]

    @functools.cached_property
    def layout(self) -> Layout:
        encoders = self.by_field.values()
        rows = {e.field.table: e.table_rows for e in encoders if e.field.table}
        lengths = {e.field.name: e.vector_length for e in encoders if e.field.is_vector}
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
        """Maps each encoded column that is log-scaled to the name of its field."""
        columns = self.layout.number_columns.items()
        return {column: name for name, column in columns if self.by_field[name].takes_logarithm}

    @property
    def generations(self) -> dict[str, np.ndarray]:
        """By field, for those whose table has any. See `GENERATIONS`."""
        names = {field.name: f"{GENERATIONS}{field.table}" for field in self.fields}
        return {field: self.fitted[name] for field, name in names.items() if name in self.fitted}

    def vocabulary(self, field: Field) -> Vocabulary:
        return Vocabulary.of(self.fitted, str(field.table))

    def only(self, fields: list[Field]) -> "Encoder":
        """An encoder for some of the fields. It gives their columns of the same layout."""
        part = copy.copy(self)
        part.layout = self.layout
        part.fields = fields
        part.columns = part.training_columns = _raw_columns(fields)
        return part

    def read(self, raw: Raw) -> Values:
        """Parses the columns, even before it is fitted. Marks unreadable rows of `raw` as bad.

        A `train_only` column that was not read counts as missing, and so does a dropped field.
        """
        if self.training_columns != self.columns:
            for column in self.training_columns:
                raw.columns.setdefault(column, pa.nulls(len(raw.lines)))
        if any(field.feature.dropped for field in self.fields):
            raw.columns[NO_COLUMN] = pa.nulls(len(raw.lines))
        values: Values = {}
        for field in sorted(self.fields, key=lambda field: field.beside is not None):
            if not field.crosses:
                values[field.name] = self.by_field[field.name].read(raw, values)
        return values

    def ids(self, values: Values) -> dict[str, np.ndarray]:
        """For each field with an embedding table: the id (table row) of each of its values."""
        ids: dict[str, np.ndarray] = {}
        for field in self.fields:
            if field.crosses:
                ids[field.name] = self.crossed_ids(field, ids)
            elif field.table:
                ids[field.name] = self.by_field[field.name].ids(values[field.name])
        return ids

    def crossed_ids(self, cross: Field, ids: Mapping[str, np.ndarray]) -> np.ndarray:
        """From the ids of the fields that it crosses."""
        return self.by_field[cross.name].crossed_ids(ids)

    def scaled(self, field: Field, parsed: Parsed) -> Array:
        """A number or a vector, as the model takes it."""
        return self.by_field[field.name].dense(parsed)

    def table(self, values: Values, ids: Mapping[str, np.ndarray], count: int) -> pa.Table:
        """`count` encoded rows, with the columns of the layout in its order."""
        columns: dict[str, Array] = {}
        for field in self.fields:
            names = self.layout.field_columns[field.name]
            if names.dense:
                columns[names.dense] = self.scaled(field, values[field.name])
            if names.lookups:
                parsed = values.get(field.name)
                columns |= self.by_field[field.name].id_columns(
                    parsed, ids[field.name], names, count
                )
        return pa.table({name: columns[name] for name in self.layout.columns if name in columns})

    def encode(self, raw: Raw) -> pa.Table:
        values = self.read(raw)
        return self.table(values, self.ids(values), len(raw.lines))


def _raw_columns(fields: Iterable[Field]) -> list[str]:
    return list(dict.fromkeys(column for field in fields for column in field.raw_columns))
