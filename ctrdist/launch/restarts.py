"""Restarts after a transient failure: a lost or hung process, or a storage outage."""

import time
from collections.abc import Callable
from typing import TypeVar

from ctrdist.base.console import Logger
from ctrdist.config.job import Job
from ctrdist.errors import RunError, StoreError

T = TypeVar("T")
_LONGEST_PAUSE_SECONDS = 30


class Lost(RunError):
    """A machine or a link failed, so that new workers may well succeed."""


def restarting(job: Job, log: Logger, attempt: Callable[[], T]) -> T:
    """Calls `attempt` until it returns, as often as `resources.max_restarts` allows."""
    most = job.resources.max_restarts
    restarts = 0
    while True:
        try:
            return attempt()
        except (Lost, StoreError) as cause:
            restarts += 1
            summary, *details = str(cause).split("\n")
            if restarts > most:
                summary += "; resources.max_restarts allows no more restarts"
                raise RunError("\n".join([summary, *details])) from None
            summary = f"Restarting ({restarts} of at most {most}): {summary.rstrip('.')}."
            log("\n".join([summary, *details]))
            # A lost process is replaced at once, but a store needs time to come back.
            pause = 2**restarts if isinstance(cause, StoreError) else 1
            time.sleep(min(pause, _LONGEST_PAUSE_SECONDS))
