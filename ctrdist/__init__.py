"""Sharded training of click-through-rate models.

`fit` trains one and `load` opens one. `ctrdist.api` has a function for each command.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ctrdist.api.estimators import Classifier as Classifier
    from ctrdist.api.estimators import Regressor as Regressor
    from ctrdist.api.fit import fit
    from ctrdist.api.model import TrainedModel, load
    from ctrdist.config.job import Job
    from ctrdist.errors import JobError, RunError
    from ctrdist.model.fields import Fields, Shape
    from ctrdist.score.predictor import Predictor

__version__ = "0.1.0"
# The estimators need scikit-learn, so `import *` leaves them out.
__all__ = [
    "Fields", "Job", "JobError", "Predictor", "RunError", "Shape", "TrainedModel", "fit", "load",
]  # fmt: skip

# Each is imported when it is first used, so that `ctrdist --help` need not wait for torch.
_MODULE_OF = {
    "Classifier": "ctrdist.api.estimators",
    "Regressor": "ctrdist.api.estimators",
    "Fields": "ctrdist.model.fields",
    "Job": "ctrdist.config.job",
    "JobError": "ctrdist.errors",
    "Predictor": "ctrdist.score.predictor",
    "RunError": "ctrdist.errors",
    "Shape": "ctrdist.model.fields",
    "TrainedModel": "ctrdist.api.model",
    "fit": "ctrdist.api.fit",
    "load": "ctrdist.api.model",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'ctrdist' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
