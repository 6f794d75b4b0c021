"""`ctrdist tune`."""

from typing import Any

from ctrdist.api.arguments import loaded_job
from ctrdist.base.console import log
from ctrdist.config.load import JobSource


def tune(job: JobSource, *overrides: str) -> list[dict[str, Any]]:
    """Searches the job's `tune.space`, and writes `best.yaml`. Returns the trials, best first."""
    with loaded_job(job, overrides) as loaded:
        from ctrdist.launch import driver

        return driver.tune(loaded, log)
