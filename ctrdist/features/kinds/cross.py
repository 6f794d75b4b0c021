"""`kind: cross`: one hashed id for each combination of other fields' ids."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from ctrdist.config.features import NO_COLUMN, Feature, Field, HashSize, TrainOnlyKey
from ctrdist.errors import suggestion
from ctrdist.features.field_encoder import FieldEncoder
from ctrdist.features.hashing import crossed_keys, hashed_ids
from ctrdist.features.layout import CROSSES, Lookup
from ctrdist.features.parsed import Parsed
from ctrdist.features.stacks import Stacks
from ctrdist.features.vocabulary import GENERATIONS


class Cross(Feature):
    hash_size: HashSize | None = None
    """The number of rows that the combinations are hashed into."""
    train_only: TrainOnlyKey = False

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not self.hash_size or len(self.columns or ()) < 2:
            raise ValueError("a cross needs two or more `columns` and one `hash_size`")
        if self.dropped:
            raise ValueError(
                "a cross reads no column, so it can't be dropped; drop what it crosses"
            )
        return self

    def fields(self, name: str) -> list[Field]:
        return [Field(name, NO_COLUMN, self, table=name, hash_size=self.hash_size)]

    def linked(self, field: Field, fields: Sequence[Field]) -> Field:
        single_ids = {
            other.name: other
            for other in fields
            if other.table and not other.feature.holds_lists and other.feature.kind != self.kind
        }
        names = self.columns or ()
        for name in names:
            if name not in single_ids:
                raise ValueError(
                    f"{field.name!r} crosses {name!r}, which is no categorical or bucketed "
                    f"field; {suggestion(name, single_ids)}"
                )
            if single_ids[name].feature.train_only and not self.train_only:
                raise ValueError(f"{field.name!r} crosses {name!r}, so it must be `train_only` too")
        return dataclasses.replace(field, crosses=tuple(single_ids[name] for name in names))

    def lookups(self, field: Field, single: Lookup) -> list[Lookup]:
        return [single if self.train_only else dataclasses.replace(single, group=CROSSES)]

    def encoder_class(self) -> type["CrossEncoder"]:
        return CrossEncoder


class CrossEncoder(FieldEncoder[Cross, Parsed]):
    @property
    def table_rows(self) -> int:
        assert self.field.hash_size
        return self.field.hash_size

    def crossed_ids(self, ids: Mapping[str, np.ndarray]) -> np.ndarray:
        keys = np.zeros(len(ids[self.field.crosses[0].name]), np.int64)
        for name, generations in self._parts:
            part = ids[name]
            if generations is not None:
                part = part + (generations[part].astype(np.int64) << 32)
            keys = crossed_keys(keys, part)
        return hashed_ids(keys, self.field.hash_size)

    def join(self, stacks: Stacks) -> None:
        stacks.crosses.append(self.field)

    def recipe(self) -> dict[str, Any]:
        return {"crosses": self.feature.columns}

    @functools.cached_property
    def _parts(self) -> list[tuple[str, np.ndarray | None]]:
        """The name of each crossed field, and its table's `GENERATIONS` if it has any."""
        fitted = self.state.fitted
        return [(f.name, fitted.get(f"{GENERATIONS}{f.table}")) for f in self.field.crosses]
