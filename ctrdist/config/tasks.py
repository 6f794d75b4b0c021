"""The `tasks` section: several labels to predict at once."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, PositiveFloat, model_validator

from ctrdist.config.parts import Parts
from ctrdist.config.section import Affects, Section, Texts
from ctrdist.errors import suggestion

if TYPE_CHECKING:
    from ctrdist.objectives.objective import Objective

OBJECTIVES: Parts[type["Objective"]] = Parts(
    "ctrdist.objectives",
    {
        "binary": "binary:Binary",
        "regression": "regression:Regression",
        "poisson": "poisson:Poisson",
        "retrieval": "retrieval:Retrieval",
    },
)
TaskName = Annotated[str, Field(pattern=r"^[\w-]+$")]


class TaskSettings(Section):
    affects = Affects.ROWS

    label: str | None = None
    """The column to predict; by default the task's name. A row may leave it empty."""
    kind: Annotated[str, OBJECTIVES, Affects.ROWS | Affects.MODEL] = "binary"
    """The task's objective, as `task`, but not `retrieval`."""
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
        if self.kind == "retrieval":
            raise ValueError("retrieval is a job of its own; write `task: retrieval`")
        if (self.after or self.positive) and not OBJECTIVES[self.kind].is_binary:
            raise ValueError(f"`after` and `positive` don't apply to {self.kind}")
        if self.negative and not self.positive:
            raise ValueError("`negative` needs `positive`")
        return self


@dataclass(frozen=True)
class Task:
    """One output of the model: an entry of `tasks`, or the one label of a job that has none."""

    name: str
    label: str
    kind: str
    """The name of its objective."""
    positive: tuple[str, ...] | None
    negative: tuple[str, ...] | None
    key: str
    """The section of the job that holds its settings, for messages."""
    needs_every_label: bool = False
    """Whether a row without its label is a bad row."""
    weight: float = 1
    after: int | None = None
    """The number of the task that it is conditional on."""
    top: int | None = None
    """For retrieval, the k of its metrics."""

    @property
    def objective(self) -> "Objective":
        return _objective(self.kind, self.top)

    @property
    def binary(self) -> bool:
        return self.objective.is_binary


@functools.cache
def _objective(kind: str, top: int | None) -> "Objective":
    return OBJECTIVES[kind]().at_top(top) if top else OBJECTIVES[kind]()


def tasks_of(settings: Mapping[str, TaskSettings]) -> tuple[Task, ...]:
    tasks: list[Task] = []
    for name, task in settings.items():
        earlier = {other.name: number for number, other in enumerate(tasks) if other.binary}
        if task.after and task.after not in earlier:
            raise ValueError(
                f"{name!r} comes after {task.after!r}, which is no binary task listed before it; "
                f"{suggestion(task.after, earlier)}"
            )
        tasks.append(
            Task(
                name=name,
                label=task.label or name,
                kind=task.kind,
                positive=task.positive,
                negative=task.negative,
                key=f"tasks.{name}",
                weight=task.weight,
                after=earlier[task.after] if task.after else None,
            )
        )
    return tuple(tasks)
