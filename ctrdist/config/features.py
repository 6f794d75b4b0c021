"""The `features` section: how columns become fields."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import (
    NonNegativeInt,
    PositiveInt,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    model_serializer,
    model_validator,
)

from ctrdist.config.section import Affects, Names, Section, Texts
from ctrdist.errors import suggestion
from ctrdist.stored.seal import STORED

MAX_IDS = 10_000
"""The most ids that one field of one row may hold."""
SEQUENCE_LENGTH = 50
"""A sequence's default `max_length`."""

NO_COLUMN = ""
"""The column of a dropped field."""

HashSize = Annotated[int, pydantic.Field(ge=2, le=2**31 - 1)]

_COMMON = {"kind", "columns", "added", "dropped"}
_IDS = {"min_count", "expire_after", "hash_size", "table", "dim", "train_only"}
_BAG = {"separator", "value_separator", "values", "pooling", "max_length", "id_range"}
_BAG |= {"sort_ids", "printed_lists"}
_KEYS = {
    "categorical": _IDS | {"missing"},
    "multi": _IDS | _BAG | {"missing"},
    "numeric": {"scale", "buckets", "dim", "train_only", "missing", "decimal"},
    "cross": {"hash_size", "train_only"},
    "sequence": {"target", "beside", "max_length", "separator", "printed_lists", "missing"},
    "vector": {"length", "separator", "dim"},
}
EXCLUSIVE = (
    ("hash_size", "min_count"),
    ("hash_size", "expire_after"),
    ("buckets", "scale"),
    ("value_separator", "values"),
    ("beside", "max_length"),
    ("dim", "train_only"),
    ("table", "train_only"),
)


class Feature(Section):
    affects = Affects.ENCODING

    kind: Literal["categorical", "numeric", "multi", "cross", "sequence", "vector"] = "categorical"
    """What a cell holds: `multi` is a bag of ids, `sequence` a history, and `vector` floats."""
    columns: Names | None = None
    """Columns, one field each; by default the feature's name. For a cross: the fields to cross."""
    missing: Texts | None = None
    """The values that mean "missing" here, in place of `data.missing` and of inferred padding."""
    min_count: Annotated[PositiveInt, Affects.VOCABULARY] = 1
    """Values seen fewer than N times in the training split get the out-of-vocabulary id."""
    expire_after: Annotated[PositiveInt | None, Affects.VOCABULARY] = None
    """`ctrdist update` forgets a value that has been absent from N updates in a row."""
    hash_size: HashSize | tuple[HashSize, ...] | None = None
    """Hash values into N rows instead of building a vocabulary. One size, or one per column."""
    table: str | None = None
    """The embedding table's name. Fields that name the same table share its ids and embeddings."""
    scale: Literal["log", "standard", "none"] = "log"
    """Scales x to sign(x)·ln(1 + |x|), to mean 0 and variance 1, or not at all. Missing is 0."""
    buckets: (
        Literal["log_squared"] | Annotated[int, pydantic.Field(ge=2, le=500)] | tuple[float, ...]
    ) | None = None
    """Bucketize the number into an id: by ⌊ln²x⌋, by N quantiles, or by a list of boundaries."""
    decimal: Literal[","] | None = None
    """With `","`, text such as `1.348,50` is the number 1348.5. By default the mark is a point."""
    separator: str = pydantic.Field(default="|", min_length=1)
    """The separator between the items of a list in a text cell."""
    value_separator: str | None = pydantic.Field(default=None, min_length=1)
    """The separator between an id and its value, such as the colon in `17:0.5`."""
    values: str | None = None
    """A column that lists each id's value, as an alternative to `value_separator`."""
    pooling: Literal["sum", "mean", "slots"] = "sum"
    """How a row's ids are pooled. `slots` makes `max_length` fields, and rejects longer rows."""
    max_length: int | None = pydantic.Field(default=None, ge=1, le=MAX_IDS)
    """Keep a bag's first N ids, or a sequence's newest N (by default 50)."""
    id_range: tuple[NonNegativeInt, NonNegativeInt] | None = None
    """`[low, high]`: keep only the integer ids with low ≤ id < high."""
    printed_lists: bool = True
    """Read a text cell such as `[3, 7]` as a list. If false, brackets are part of the ids."""
    sort_ids: bool = False
    """Sort each row's ids first, so that their order doesn't matter. True for `pooling: slots`."""
    target: str | None = None
    """For a sequence: the field of the candidate. The sequence uses that field's table."""
    beside: str | None = None
    """For a sequence: another one of equal length, whose ids belong to the same events."""
    length: int | None = pydantic.Field(default=None, ge=1, le=MAX_IDS)
    """For a vector: its number of floats. By default the usual one in the training rows."""
    dim: Annotated[int | None, Affects.MODEL] = pydantic.Field(default=None, ge=1, le=1020)
    """This feature's embedding dimension, in place of `model.dim`."""
    train_only: bool = False
    """Learn only a bias from it, as for the position on the page. Scoring doesn't need it."""
    added: bool = False
    """It joined a trained model, so it is added to the other fields. `ctrdist update` sets this."""
    dropped: Annotated[bool, Affects.VOCABULARY] = False
    """Its column is no longer read, so its value is always missing. `ctrdist update` sets this."""

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A default that was stored for an unused key would be refused once the default changes."""
        used = _KEYS[self.kind] | _COMMON
        used -= {other for one, other in EXCLUSIVE if one in used and getattr(self, one)}
        return {key: value for key, value in dump(self).items() if key in used}

    @model_validator(mode="after")
    def _uses_its_keys(self, info: ValidationInfo) -> Self:
        if info.context == STORED:
            return self
        fields = type(self).model_fields
        given = {key for key in self.model_fields_set if getattr(self, key) != fields[key].default}
        if stray := sorted(given - _KEYS[self.kind] - _COMMON):
            raise ValueError(f"`{stray[0]}` does not apply to a {self.kind} feature")
        for pair in EXCLUSIVE:
            if given.issuperset(pair):
                raise ValueError("give `{}` or `{}`, not both".format(*pair))
        return self

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if self.kind == "numeric" and self.buckets is None and (self.dim or self.train_only):
            raise ValueError("`dim` and `train_only` apply to a number only if it has `buckets`")
        if self.kind == "sequence" and not self.target:
            raise ValueError("a sequence needs a `target`: the field that holds the candidate")
        if self.kind == "cross" and not (
            isinstance(self.hash_size, int) and len(self.columns or ()) > 1
        ):
            raise ValueError("a cross needs two or more `columns` and one `hash_size`")
        if isinstance(self.hash_size, tuple) and len(self.hash_size) != len(self.columns or "1"):
            raise ValueError("`hash_size` must list one size for each column")
        if isinstance(self.buckets, tuple) and list(self.buckets) != sorted(set(self.buckets)):
            raise ValueError("`buckets` must rise")
        if self.kind == "cross" and self.dropped:
            raise ValueError(
                "a cross reads no column, so it can't be dropped; drop what it crosses"
            )
        if self.pooling == "slots" and not self.max_length:
            raise ValueError("`pooling: slots` needs `max_length`")
        return self

    @model_validator(mode="after")
    def _sorts_slots(self) -> Self:
        """Set past pydantic, so that it stays a default, which a stored run's value overrides."""
        if self.pooling == "slots" and "sort_ids" not in self.model_fields_set:
            object.__setattr__(self, "sort_ids", True)
        return self


@dataclass(frozen=True)
class Field:
    name: str
    column: str
    feature: Feature
    hash_size: int | None
    target: "Field | None" = None
    """For a sequence, the field whose table it uses."""

    @property
    def is_number(self) -> bool:
        """Whether it is a number without buckets, which scales a learned vector."""
        return self.feature.kind == "numeric" and self.feature.buckets is None

    @property
    def table(self) -> str | None:
        """Its embedding table. None for a vector, and for a number without buckets."""
        if self.is_number or self.feature.kind == "vector":
            return None
        return self.target.table if self.target else self.feature.table or self.name

    @property
    def counted(self) -> bool:
        """Whether its ids come from a vocabulary."""
        return self.feature.kind in ("categorical", "multi", "sequence") and not self.hash_size


def fields_of(features: Mapping[str, Feature]) -> tuple[Field, ...]:
    """One field per column, named after the column, or after the feature if it has only one."""
    fields = []
    for name, feature in features.items():
        columns = (name,) if feature.kind == "cross" else feature.columns or (name,)
        for i, column in enumerate(columns):
            size = feature.hash_size
            size = size[i] if isinstance(size, tuple) else size
            source = NO_COLUMN if feature.dropped else column
            fields.append(Field(name if len(columns) == 1 else column, source, feature, size))
    return tuple(_with_target(f, fields) if f.feature.target else f for f in fields)


def _with_target(sequence: Field, fields: list[Field]) -> Field:
    candidates = {
        f.name: f
        for f in fields
        if f.feature.kind in ("categorical", "multi")
        and not (f.feature.train_only or f.feature.pooling == "slots")
    }
    if (name := str(sequence.feature.target)) not in candidates:
        raise ValueError(
            f"the sequence {sequence.name!r} has the target {name!r}, which is no categorical or "
            f"multi field that scoring reads; {suggestion(name, candidates)}"
        )
    return replace(sequence, hash_size=candidates[name].hash_size, target=candidates[name])


def check_fields(fields: tuple[Field, ...]) -> None:
    by_name: dict[str, Field] = {}
    owners: dict[str, Field] = {}
    for field in fields:
        if by_name.setdefault(field.name, field) is not field:
            raise ValueError(f"two features make a field named {field.name!r}")
        if field.table and not field.target:
            _check_sharing(owners.setdefault(field.table, field), field)
    for field in fields:
        if field.feature.kind == "cross":
            _check_cross(field, by_name)
        if field.feature.beside:
            _check_beside(field, fields)
    for earlier, field in itertools.pairwise(fields):
        if earlier.feature.added and not field.feature.added:
            raise ValueError(f"{earlier.name!r} is `added`, so it must come after {field.name!r}")
    if all(owner.feature.train_only or owner.feature.added for owner in owners.values()):
        raise ValueError("at least one field must be categorical, multi or bucketed")


def _check_sharing(owner: Field, field: Field) -> None:
    def settings(f: Field) -> tuple[object, ...]:
        own = f.feature
        return f.hash_size, own.min_count, own.expire_after, own.dim, own.train_only

    kinds = {owner.feature.kind, field.feature.kind}
    if owner is not field and (
        kinds - {"categorical", "multi"} or settings(owner) != settings(field)
    ):
        raise ValueError(
            f"{owner.name!r} and {field.name!r} share the table {field.table!r}, so both must be "
            "categorical or multi, with the same `min_count`, `expire_after`, `hash_size`, `dim` "
            "and `train_only`"
        )


def _check_cross(cross: Field, fields: Mapping[str, Field]) -> None:
    kinds = ("categorical", "numeric")
    single = [name for name, f in fields.items() if f.table and f.feature.kind in kinds]
    for crossed in cross.feature.columns or ():
        if crossed not in single:
            raise ValueError(
                f"{cross.name!r} crosses {crossed!r}, which is no categorical or bucketed "
                f"field; {suggestion(crossed, single)}"
            )
        if fields[crossed].feature.train_only and not cross.feature.train_only:
            raise ValueError(f"{cross.name!r} crosses {crossed!r}, so it must be `train_only` too")


def _check_beside(sequence: Field, fields: tuple[Field, ...]) -> None:
    leading = [f.name for f in fields if f.target and not f.feature.beside]
    if any(
        f.name == sequence.feature.beside and f.feature.added < sequence.feature.added
        for f in fields
    ):
        raise ValueError(
            f"{sequence.name!r} can't be added beside a trained sequence; drop `beside`"
        )
    if (name := str(sequence.feature.beside)) not in leading:
        raise ValueError(
            f"{sequence.name!r} is beside {name!r}, which must be a sequence with no `beside` of "
            f"its own; {suggestion(name, leading)}"
        )
