"""The `tune` section: the search space of `ctrdist tune`."""

from typing import Self

from pydantic import (
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from ctrdist.config.section import Section


class Range(Section):
    choice: tuple[JsonValue, ...] | None = Field(default=None, min_length=1)
    """One of these values."""
    uniform: tuple[float, float] | None = None
    """A number between these two."""
    log_uniform: tuple[PositiveFloat, PositiveFloat] | None = None
    """The same, with each order of magnitude as likely as another."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(kind is not None for kind in (self.choice, self.uniform, self.log_uniform)) != 1:
            raise ValueError("give one of `choice`, `uniform` and `log_uniform`")
        if (ends := self.uniform or self.log_uniform) and ends[0] >= ends[1]:
            raise ValueError("the lower end must come first")
        return self


class Tune(Section):
    space: dict[str, Range] = Field(min_length=1)
    """By job key: `{choice: [a, b]}`, `{uniform: [low, high]}` or `{log_uniform: [low, high]}`."""
    trials: PositiveInt = 8
    """How many runs to make. The first is the job as it stands."""
    concurrent: PositiveInt = 1
    """How many run at a time, each with the job's `resources`."""
    grace: PositiveInt = 1
    """After 1, 2, 4, … times so many validations, a trial in the worse half is stopped."""
    seed: NonNegativeInt = 0
    """Seeds the values that are drawn."""

    @field_validator("space")
    @classmethod
    def _shares_the_data(cls, space: dict[str, Range]) -> dict[str, Range]:
        for key in space:
            if key.partition(".")[0] not in ("model", "train", "tables"):
                raise ValueError(f"{key!r} can't be tuned; keys of model, train and tables can")
        return space
