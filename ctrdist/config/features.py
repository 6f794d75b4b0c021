"""The `features` section: what all kinds of feature share, and the fields that they make.

Each kind has its keys and its checks in its own file, in `features/kinds/`.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, Self

import pydantic
from pydantic import (
    GetCoreSchemaHandler,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    model_serializer,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema

from ctrdist.config.parts import Parts
from ctrdist.config.section import Affects, Names, Section, Texts
from ctrdist.stored.seal import STORED

if TYPE_CHECKING:
    from ctrdist.features.field_encoder import FieldEncoder
    from ctrdist.features.layout import Lookup

KINDS: Parts[type["Feature"]] = Parts(
    "ctrdist.features.kinds",
    {
        "categorical": "categorical:Categorical",
        "numeric": "numeric:Numeric",
        "multi": "multi:Multi",
        "cross": "cross:Cross",
        "sequence": "sequence:IdSequence",
        "vector": "vector:Vector",
        "time": "time:Time",
        "text": "text:Text",
    },
)
DEFAULT_KIND = "categorical"

MAX_IDS = 10_000
"""The most ids that one field of one row may hold."""
NO_COLUMN = ""
"""The column of a field that reads none, such as a dropped one."""
EXCLUSIVE = (
    ("hash_size", "min_count"),
    ("hash_size", "expire_after"),
    ("buckets", "scale"),
    ("value_separator", "values"),
    ("beside", "max_length"),
    ("dim", "train_only"),
    ("table", "train_only"),
)
"""In any kind that has both keys of a pair, the first one leaves the second without a use."""

# Keys that several kinds have.
MissingKey = Annotated[
    Texts | None,
    pydantic.Field(
        description='The values that mean "missing" here, in place of `data.missing` and of '
        "inferred padding."
    ),
]
DimKey = Annotated[
    int | None,
    Affects.MODEL,
    pydantic.Field(
        ge=1, le=1020, description="This feature's embedding dimension, in place of `model.dim`."
    ),
]
TrainOnlyKey = Annotated[
    bool,
    pydantic.Field(
        description="Learn only a bias from it, as for the position on the page. Scoring doesn't "
        "need it."
    ),
]
SeparatorKey = Annotated[
    str,
    pydantic.Field(
        min_length=1, description="The separator between the items of a list in a text cell."
    ),
]
PrintedListsKey = Annotated[
    bool,
    pydantic.Field(
        description="Read a text cell such as `[3, 7]` as a list. If false, brackets are part of "
        "the ids."
    ),
]
HashSize = Annotated[int, pydantic.Field(ge=2, le=2**31 - 1)]

Markers = tuple[str, ...]
"""The texts that mean "missing"."""


class JobMarkers(NamedTuple):
    """The part of `data.missing` that holds for each sort of value. See `config.markers`."""

    ids: Markers
    numbers: Markers
    padded_lists: Markers


_WITHOUT_THE_KEY = {"dim": None, "train_only": False, "missing": None, "separator": "|"}
"""The keys that may be read of any feature, and their values in a kind that lacks them."""


class Built(Section):
    """How a history is built from the log."""

    affects = Affects.ENCODING

    by: str
    """[Build the history](logs.md#built-histories) from earlier rows with this column's value."""
    where: str | None = None
    """Take only the rows in which this label is positive, or this other column true or above 0."""


class Feature(Section):
    """A job's feature is an instance of the subclass that its `kind` names."""

    affects = Affects.ENCODING
    holds_lists: ClassVar[bool] = False
    """Whether a row has any number of values. Such a field can't be crossed."""
    holds_numbers: ClassVar[bool] = False
    """Whether a cell is one number."""
    may_be_padded: ClassVar[bool] = False
    """Whether a cell is a list of ids, which 0 or −1 may fill up."""

    kind: Annotated[str, KINDS] = DEFAULT_KIND
    """What a cell holds. See [Features](features.md)."""
    columns: Names | None = None
    """Columns, one field each; by default the feature's name. For a cross: the fields to cross."""
    added: bool = False
    """It joined a trained model, so it is added to the other fields. `ctrdist update` sets this."""
    dropped: Annotated[bool, Affects.VOCABULARY] = False
    """Its column is no longer read, so its value is always missing. `ctrdist update` sets this."""

    def fields(self, name: str) -> list["Field"]:
        """The fields that the feature of this name makes."""
        raise NotImplementedError

    def linked(self, field: "Field", fields: Sequence["Field"]) -> "Field":
        """One of its fields, with what that takes from the job's other fields. Raises
        ValueError if it doesn't fit them."""
        return field

    def sharing_terms(self, field: "Field") -> dict[str, object] | None:
        """The keys that another field must agree on to share this one's table. None if none may."""
        return None

    @property
    def can_be_target(self) -> bool:
        """Whether a sequence may use its table, and attend to its embedding."""
        return False

    def usual_markers(self, job: JobMarkers) -> Markers:
        """Those that hold unless the feature gives `missing`."""
        return ()

    def lookups(self, field: "Field", single: "Lookup") -> list["Lookup"]:
        """For a field with a table. `single` is the lookup of one id per row."""
        return [single]

    def encoder_class(self) -> type["FieldEncoder[Any, Any]"]:
        raise NotImplementedError

    def field_columns(self, name: str) -> list[tuple[str, str]]:
        """Pairs of a field's name and its column. Fields are named after their columns, or after
        the feature if it has only one."""
        columns = self.columns or (name,)
        names = (name,) if len(columns) == 1 else columns
        if self.dropped:
            return [(field_name, NO_COLUMN) for field_name in names]
        return list(zip(names, columns, strict=True))

    @classmethod
    def variants(cls) -> Mapping[str, type[Section]]:
        return KINDS

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        """A key of the type `Feature` is validated, and dumped, as the subclass of its kind."""
        if cls.__base__ is not Section:
            return handler(source)
        return core_schema.with_info_plain_validator_function(
            lambda given, info: _of_its_kind(given, info.context)
        )

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A default that was stored for an unused key would be refused once the default changes."""
        unused = self.unused_keys()
        return {key: value for key, value in dump(self).items() if key not in unused}

    def unused_keys(self) -> set[str]:
        """Those that the values of its other keys leave without a use."""
        return {second for first, second in EXCLUSIVE if getattr(self, first, None)}

    @model_validator(mode="after")
    def _has_no_exclusive_pair(self, info: ValidationInfo) -> Self:
        if info.context == STORED:
            return self
        keys = type(self).model_fields
        changed = {key for key in self.model_fields_set if getattr(self, key) != keys[key].default}
        for first, second in EXCLUSIVE:
            if first in changed and second in changed:
                raise ValueError(f"give `{first}` or `{second}`, not both")
        return self

    if TYPE_CHECKING:
        dim: int | None
        train_only: bool
        missing: Markers | None
        separator: str
    else:

        def __getattr__(self, name):
            if name in _WITHOUT_THE_KEY:
                return _WITHOUT_THE_KEY[name]
            return super().__getattr__(name)


@dataclass(frozen=True)
class Field:
    """One input of the model. Code outside a kind's file asks the field what it needs to know."""

    name: str
    column: str
    feature: Feature
    table: str | None = None
    """Its embedding table. A field without one is a number or a vector."""
    is_vector: bool = False
    hash_size: int | None = None
    counted: bool = False
    """Whether its ids come from a vocabulary."""
    respelled: bool = False
    """Whether an id counts in its usual spelling. See `features.spelling`."""
    max_length: int | None = None
    """The most ids that are kept of a row."""
    second_column: str | None = None
    """A column that is read item by item with `column`."""
    target: "Field | None" = None
    """For a sequence, the field whose table it uses."""
    beside: "Field | None" = None
    """The field that must be read first, because this one's items are aligned with its items."""
    built: Built | None = None
    """For a sequence that is built from the log, or that stands beside one."""
    has_rank: bool = False
    """Whether the model also gets its bucket's rank, as a number."""
    crosses: tuple["Field", ...] = ()
    """The fields from whose ids this one's are made."""

    @property
    def is_number(self) -> bool:
        """Whether it is a number without buckets, which scales a learned vector."""
        return not (self.table or self.is_vector)

    @property
    def raw_columns(self) -> list[str]:
        """All the columns that it reads."""
        return [column for column in (self.column, self.second_column) if column]


def fields_of(features: Mapping[str, Feature]) -> tuple[Field, ...]:
    fields = [field for name, feature in features.items() for field in feature.fields(name)]
    return tuple(field.feature.linked(field, fields) for field in fields)


def check_fields(fields: tuple[Field, ...]) -> None:
    by_name: dict[str, Field] = {}
    table_owners: dict[str, Field] = {}
    for field in fields:
        if by_name.setdefault(field.name, field) is not field:
            raise ValueError(f"two features make a field named {field.name!r}")
        if field.table and not field.target:
            _check_sharing(table_owners.setdefault(field.table, field), field)
    for earlier, field in itertools.pairwise(fields):
        if earlier.feature.added and not field.feature.added:
            raise ValueError(f"{earlier.name!r} is `added`, so it must come after {field.name!r}")
    if all(owner.feature.train_only or owner.feature.added for owner in table_owners.values()):
        raise ValueError("at least one field must have a table, as ids and bucketed numbers do")


def _check_sharing(owner: Field, field: Field) -> None:
    if owner is field:
        return
    sharing = f"{owner.name!r} and {field.name!r} share the table {field.table!r}"
    owners_terms = owner.feature.sharing_terms(owner)
    terms = field.feature.sharing_terms(field)
    if owners_terms is None or terms is None:
        alone = owner if owners_terms is None else field
        raise ValueError(f"{sharing}, but a {alone.feature.kind} feature needs one of its own")
    for key, value in owners_terms.items():
        if terms[key] != value:
            raise ValueError(f"{sharing}, so they need one `{key}`, not {value} and {terms[key]}")


def _of_its_kind(given: Any, context: Any) -> Feature:
    if isinstance(given, Feature):
        return given
    kind = given.get("kind", DEFAULT_KIND) if isinstance(given, Mapping) else None
    if not isinstance(kind, str) or kind not in KINDS:
        return KINDS[DEFAULT_KIND].model_validate(given, context=context)  # which names the fault
    keys = dict(given)
    for key in sorted(keys.keys() - KINDS[kind].model_fields.keys(), key=str):
        defaults = [k.model_fields[key].default for k in KINDS.values() if key in k.model_fields]
        if not defaults:
            continue  # no kind has this key, so pydantic refuses it
        # Older manifests hold every kind's keys, and `key=null` clears one that was inherited.
        if context != STORED and keys[key] not in defaults:
            raise ValueError(f"`{key}` does not apply to a {kind} feature")
        del keys[key]
    return KINDS[kind].model_validate(keys, context=context)
