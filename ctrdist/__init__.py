"""Sharded training of click-through-rate models.

`fit` trains one and `load` opens one. `ctrdist.api` has a function for each command.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ctrdist.api.model import TrainedModel, fit, load
    from ctrdist.config.job import Job
    from ctrdist.errors import JobError, RunError
    from ctrdist.model.fields import Fields, Shape
    from ctrdist.score.predictor import Predictor

__version__ = "0.1.0"
__all__ = [
    "Fields", "Job", "JobError", "Predictor", "RunError", "Shape", "TrainedModel", "fit", "load",
]  # fmt: skip

# Each is imported when it is first used, so that `ctrdist --help` need not wait for torch.
_MODULES = {
    "config.job": ("Job",),
    "errors": ("JobError", "RunError"),
    "api.model": ("TrainedModel", "fit", "load"),
    "model.fields": ("Fields", "Shape"),
    "score.predictor": ("Predictor",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"ctrdist.{module}"), name)
    raise AttributeError(f"module 'ctrdist' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
