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

from ctrdist.config.section import Affects, Section


class Range(Section):
    affects = Affects.EXECUTION

    choice: tuple[JsonValue, ...] | None = Field(default=None, min_length=1)
    """One of these values."""
    uniform: tuple[float, float] | None = None
    """A number between these two."""
    log_uniform: tuple[PositiveFloat, PositiveFloat] | None = None
    """A number between these two, uniform on a log scale."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(kind is not None for kind in (self.choice, self.uniform, self.log_uniform)) != 1:
            raise ValueError("give one of `choice`, `uniform` and `log_uniform`")
        if (ends := self.uniform or self.log_uniform) and ends[0] >= ends[1]:
            raise ValueError("the lower end must come first")
        return self


class Tune(Section):
    affects = Affects.EXECUTION

    space: dict[str, Range] = Field(min_length=1)
    """By job key: `{choice: [a, b]}`, `{uniform: [low, high]}` or `{log_uniform: [low, high]}`."""
    trials: PositiveInt = 8
    """The number of trials. The first uses the job's own values."""
    concurrent: PositiveInt = 1
    """The number of trials that run at once, each with the job's `resources`."""
    grace: PositiveInt = 1
    """ASHA's grace period: the worse half of the trials stops after N, 2N, 4N, … validations."""
    seed: NonNegativeInt = 0
    """Seeds the sampling of the trials' values."""

    @field_validator("space")
    @classmethod
    def _shares_the_data(cls, space: dict[str, Range]) -> dict[str, Range]:
        for key in space:
            if key.partition(".")[0] not in ("model", "train", "tables"):
                raise ValueError(f"{key!r} can't be tuned; keys of model, train and tables can")
        return space
