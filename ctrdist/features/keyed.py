"""What the kinds that read ids share: a vocabulary, or a hash, turns keys into table rows."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import PositiveInt, model_validator

from ctrdist.config.features import DimKey, Feature, Field, HashSize, MissingKey, TrainOnlyKey
from ctrdist.config.section import Affects
from ctrdist.features import cells
from ctrdist.features.bags import ListSyntax, as_lists, items_of
from ctrdist.features.cells import Cells
from ctrdist.features.field_encoder import FieldEncoder, Settings
from ctrdist.features.hashing import hashed_ids
from ctrdist.features.parsed import Keys, Marks
from ctrdist.features.spelling import usual_spelling
from ctrdist.features.vocabulary import UNSEEN, Vocabulary
from ctrdist.formats.arrays import is_list


class KeyedFeature(Feature):
    """A feature of ids that has a table of its own, or shares one as an equal."""

    missing: MissingKey = None
    min_count: Annotated[PositiveInt, Affects.VOCABULARY] = 1
    """Values seen fewer than N times in the training split get the out-of-vocabulary id."""
    expire_after: Annotated[PositiveInt | None, Affects.VOCABULARY] = None
    """`ctrdist update` forgets a value that has been absent from N updates in a row."""
    hash_size: HashSize | tuple[HashSize, ...] | None = None
    """Hash values into N rows instead of building a vocabulary. One size, or one per column."""
    hash_spelling: Literal["usual"] | None = "usual"
    """`usual` hashes a time, UUID or float alike from any file type; null, as it is written."""
    table: str | None = None
    """The embedding table's name. Fields that name the same table share its ids and embeddings."""
    dim: DimKey = None
    train_only: TrainOnlyKey = False

    @model_validator(mode="after")
    def _has_a_size_for_each_column(self) -> Self:
        column_count = len(self.columns) if self.columns else 1
        if isinstance(self.hash_size, tuple) and len(self.hash_size) != column_count:
            raise ValueError("`hash_size` must list one size for each column")
        return self

    def fields(self, name: str) -> list[Field]:
        fields = []
        for i, (field_name, column) in enumerate(self.field_columns(name)):
            size = self.hash_size[i] if isinstance(self.hash_size, tuple) else self.hash_size
            table = self.table or field_name
            fields.append(Field(field_name, column, self, table, hash_size=size, counted=not size))
        return fields

    def linked(self, field: Field, fields: Sequence[Field]) -> Field:
        """A table's first field decides the spelling, also for one that an update adds to it."""
        first = next(other.feature for other in fields if other.table == field.table)
        hashes_usual = isinstance(first, KeyedFeature) and first.hash_spelling == "usual"
        return dataclasses.replace(field, respelled=field.counted or hashes_usual)

    def unused_keys(self) -> set[str]:
        unused = super().unused_keys()
        return unused if self.hash_size else unused | {"hash_spelling"}

    def sharing_terms(self, field: Field) -> dict[str, object]:
        keys = ("min_count", "expire_after", "dim", "train_only")
        return {"hash_size": field.hash_size} | {key: getattr(self, key) for key in keys}


class KeyEncoder(FieldEncoder[Settings, Keys]):
    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        """Empty for a hashed field."""
        return Vocabulary.of(self.state.fitted, str(self.field.table))

    def read_cells(self, column: Cells) -> Keys:
        return cells.keys(column, self.markers, self.field.respelled)

    def uniform(self, column: Cells) -> pa.Array:
        texts = cells.texts(column)
        if self.field.respelled and column.array.type != pa.string():  # the type may matter to it
            texts = usual_spelling(texts, column.array.type)
        return cells.blanks_as_nulls(texts)

    def uniform_lists(self, column: Cells, syntax: ListSyntax) -> pa.Array:
        """`uniform` for a kind that holds lists. Empty text is null, but an empty list isn't."""
        items = items_of(column, syntax)
        lengths = np.bincount(items.rows, minlength=len(column.array))
        is_null = column.array.is_null().to_numpy(False)
        if not is_list(column.array.type):
            is_null = cells.blanks_as_nulls(cells.texts(column)).is_null().to_numpy(False)
        return as_lists(KeyEncoder.uniform(self, items), lengths, is_null)

    def first_ids(self, column: Cells) -> pa.Array:
        """The text of each cell's id, which a built history takes. Null if it is missing."""
        return pc.if_else(self.read_cells(column).keys != 0, KeyEncoder.uniform(self, column), None)

    def marks(self, parsed: Keys, ids: np.ndarray | None, chosen: np.ndarray) -> Marks:
        marks = parsed.marks(chosen)
        if not self.field.counted:
            return marks
        return marks._replace(unseen=parsed.by_id(chosen) & (ids == UNSEEN))

    def keys(self, parsed: Keys) -> np.ndarray:
        """Under `legacy: [spelling]`, a vocabulary may hold an id as it came."""
        if parsed.as_given is None or not self.state.old_spelling:
            return parsed.keys
        is_known_as_given = self.vocabulary.ids(parsed.as_given) > UNSEEN
        return np.where(is_known_as_given, parsed.as_given, parsed.keys)

    @property
    def sizing_key(self) -> str | None:
        return "hash_size" if self.field.counted and not self.field.target else None

    @property
    def table_rows(self) -> int:
        return self.field.hash_size or self.vocabulary.size

    def ids(self, parsed: Keys) -> np.ndarray:
        if self.field.hash_size:
            return hashed_ids(parsed.keys, self.field.hash_size)
        return self.vocabulary.ids(self.keys(parsed))

    def recipe(self) -> dict[str, Any]:
        return {"respelled": self.field.respelled, "old_spelling": self.state.old_spelling}
