"""The `retrieval` section, and which of a job's fields go to which tower."""

from collections.abc import Sequence
from typing import Annotated, Self

import pydantic
from pydantic import BeforeValidator, model_validator

from ctrdist.config.features import Field
from ctrdist.config.section import Affects, Section, listed
from ctrdist.errors import suggestion

_MOST_NEGATIVES = 2**16


class RetrievalSettings(Section):
    affects = Affects.TRAINING

    user: Annotated[str, Affects.ENCODING]
    """The column of the user, for [`task: retrieval`](retrieval.md)."""
    item: Annotated[str, Affects.ENCODING]
    """The column of the item that the user chose."""
    item_features: Annotated[
        Annotated[tuple[str, ...], BeforeValidator(listed)] | None, Affects.VOCABULARY
    ] = None
    """The log's fields that [describe the item](retrieval.md#features). By default, guessed."""
    in_batch: int = pydantic.Field(default=1024, ge=0, le=_MOST_NEGATIVES)
    """The items of up to N of a batch's events are negatives for all its events."""
    sampled: int = pydantic.Field(default=256, ge=0, le=_MOST_NEGATIVES)
    """So are N items that are drawn uniformly, or all items if there are no more."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.user == self.item:
            raise ValueError("`user` and `item` must be two columns")
        if not (self.in_batch or self.sampled):
            raise ValueError("`in_batch` and `sampled` leave no negatives")
        return self

    def item_field(self, fields: Sequence[Field]) -> Field:
        for field in fields:
            if field.column == self.item and field.table and field.feature.kind == "categorical":
                return field
        raise ValueError(f"features: retrieval needs the item's id; add `{self.item}: {{}}`")

    def item_tower(self, fields: Sequence[Field]) -> list[Field]:
        """The other fields are the user's."""

        def is_of_item(field: Field) -> bool:
            if field.crosses:
                return all(map(is_of_item, field.crosses))
            if field.beside:
                return is_of_item(field.beside)
            return field.column == self.item or field.name in (self.item_features or ())

        return list(filter(is_of_item, fields))

    def events_field(self, fields: Sequence[Field]) -> Field:
        """The history that a next-item model reads."""
        item = self.item_field(fields)
        for field in fields:
            has_every_event = field.built and field.built.by == self.user and not field.built.where
            is_of_items = field.target and field.target.name == item.name and not field.beside
            if has_every_event and is_of_items and field.column:
                return field
        raise ValueError(
            "features: a next-item model needs the user's events; add "
            f"`history: {{kind: sequence, target: {item.name}, built: {{by: {self.user}}}}}`"
        )

    def check_fields(self, fields: Sequence[Field]) -> None:
        self.item_field(fields)
        names = [field.name for field in fields if not field.built]
        for name in self.item_features or ():
            if name not in names:
                raise ValueError(
                    f"retrieval.item_features: {name!r} is no field, or is built; "
                    f"{suggestion(name, names)}"
                )
        for field in fields:
            if field.feature.train_only:
                raise ValueError(f"features: {field.name!r} is `train_only`, which is for rankers")
        if self.item_features is None:  # they are guessed when the run starts
            return
        of_item = {field.name for field in self.item_tower(fields)}
        if len(of_item) == len(fields):
            raise ValueError(f"features: none describes the user; add `{self.user}: {{}}`")
        for field in fields:
            if len({part.name in of_item for part in field.crosses}) > 1:
                raise ValueError(
                    f"features: {field.name!r} crosses a field of the user with one of the item, "
                    "but each tower sees only its own; cross them in the ranker"
                )
