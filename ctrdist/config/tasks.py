"""The `tasks` section: several labels to predict at once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from ctrdist.config.section import Affects, Section, Texts
from ctrdist.errors import suggestion

ObjectiveName = Literal["binary", "regression"]
TaskName = Annotated[str, Field(pattern=r"^[\w-]+$")]


class TaskSettings(Section):
    affects = Affects.ROWS

    label: str | None = None
    """The column to predict; by default the task's name. A row may leave it empty."""
    kind: Annotated[ObjectiveName, Affects.ROWS | Affects.MODEL] = "binary"
    """Predict a probability, or a number."""
    weight: Annotated[PositiveFloat, Affects.TRAINING] = 1
    """The factor on this task's loss."""
    after: Annotated[str | None, Affects.ROWS | Affects.MODEL] = None
    """An earlier binary task that must happen first. The score is the probability of both."""
    positive: Texts | None = None
    """As `data.positive`, for this task's label."""
    negative: Texts | None = None
    """As `data.negative`, for this task's label."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kind == "regression" and (self.after or self.positive):
            raise ValueError("`after` and `positive` don't apply to regression")
        if self.negative and not self.positive:
            raise ValueError("`negative` needs `positive`")
        return self


@dataclass(frozen=True)
class Task:
    """One output of the model: a task, or the one label of a job that has no `tasks`."""

    name: str
    label: str
    kind: ObjectiveName
    positive: tuple[str, ...] | None
    negative: tuple[str, ...] | None
    key: str
    """The section of the job that holds its settings, for messages."""
    weight: float = 1
    after: int | None = None
    """The number of the objective that it is conditional on."""

    @property
    def binary(self) -> bool:
        return self.kind == "binary"


def tasks_of(tasks: Mapping[str, TaskSettings]) -> tuple[Task, ...]:
    found: list[Task] = []
    for name, task in tasks.items():
        earlier = {other.name: number for number, other in enumerate(found) if other.binary}
        if task.after and task.after not in earlier:
            raise ValueError(
                f"{name!r} comes after {task.after!r}, which is no binary task listed before it; "
                f"{suggestion(task.after, earlier)}"
            )
        reading = task.label or name, task.kind, task.positive, task.negative
        after = earlier[task.after] if task.after else None
        found.append(Task(name, *reading, f"tasks.{name}", task.weight, after))
    return tuple(found)
