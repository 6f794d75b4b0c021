"""Runs Ray Train's `fit` in a task, so that any thread can abort it. This must not import torch.

Ray Train aborts a run only on SIGINT, and only if `fit` runs on a main thread. A task has a main
thread of its own, and cancelling it is a SIGINT there.
"""

import os

import ray
import ray.train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from ctrdist.launch.on_ray.nodes import on_this_node

_ABORT_SECONDS = 60
_SETTING_PREFIXES = ("RAY_TRAIN_", "RAY_CHDIR_")


class Fitting:
    """A call of `trainer.fit()` that is under way."""

    def __init__(self, trainer: DataParallelTrainer) -> None:
        settings = {
            name: value for name, value in os.environ.items() if name.startswith(_SETTING_PREFIXES)
        }
        self._task = _fit.options(scheduling_strategy=on_this_node()).remote(trainer, settings)

    def ends_within(self, seconds: float) -> bool:
        ended, _ = ray.wait([self._task], timeout=seconds)
        return bool(ended)

    def abort(self) -> None:
        """Ends the workers, and frees their resources."""
        ray.cancel(self._task, recursive=False)  # Ray Train's controller must live to clean up
        self.ends_within(_ABORT_SECONDS)

    def error(self) -> BaseException | None:
        """What `fit` raised, or the error with which its process was lost."""
        try:
            return ray.get(self._task)
        except ray.exceptions.RayTaskError as error:
            return error.cause
        except ray.exceptions.RayError as error:
            return error


# With `max_calls=1` the process ends with the task, and takes Ray Train's actors with it.
@ray.remote(num_cpus=0, max_retries=0, max_calls=1)
def _fit(trainer: DataParallelTrainer, settings: dict[str, str]) -> Exception | None:
    os.environ.update(settings)  # Ray Train reads them where `fit` is called
    try:
        trainer.fit()
    except ray.train.TrainingFailedError as error:
        return error
    return None
