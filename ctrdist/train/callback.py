"""What the loop tells its callbacks. Every rank has the same callbacks, in the same order."""

from dataclasses import dataclass
from typing import Protocol

from ctrdist.checkpoint.progress import Progress
from ctrdist.metrics.reports import Report


@dataclass(frozen=True)
class Stepped:
    """The outcome of one step. It is the same on every rank."""

    progress: Progress
    lr_scale: float
    valid: Report | None
    """The validation metrics, if they were due."""
    is_last: bool
    saves: bool
    """Whether a checkpoint is due."""
    stops: bool
    """Whether the run was asked to stop. It then saves too."""


class Callback(Protocol):
    def after_step(self, stepped: Stepped) -> None: ...
