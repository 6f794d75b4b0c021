"""`ctrdist train`."""

from collections.abc import Sequence
from typing import Any

from ctrdist.api.arguments import loaded_job
from ctrdist.base.console import Logger, log
from ctrdist.base.process import collector_paused
from ctrdist.config.job import Job
from ctrdist.config.load import JobSource


def train(job: JobSource, *overrides: str) -> dict[str, Any]:
    """Prepares the data if needed, trains or resumes, and evaluates. Returns `result.json`."""
    with loaded_job(job, overrides) as loaded:
        return run_training(loaded, log, on_signals=True)


def run_training(
    job: Job, log: Logger, on_signals: bool, callbacks: Sequence[object] = ()
) -> dict[str, Any]:
    """All training starts here: that of `train`, `update`, `fit` and a model's `update`.

    With `on_signals`, SIGINT and SIGTERM save and stop. `callbacks` are Ray Train's.
    """
    with collector_paused():
        from ctrdist.launch import driver

    return driver.train(job, log, on_signals, callbacks)
