"""Long work that every rank does for itself, such as loading its shards."""

import itertools
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

import torch.distributed as dist

from ctrdist.base.threads import in_background

Report = Callable[[], None]
_POLL_SECONDS = 0.5


def together(work: Callable[[Report], object], on_progress: Report) -> None:
    """Returns once `work` has ended on all ranks, and raises on all if it failed on one.

    `work` calls its argument to report progress. Any rank's progress counts as everyone's, so a
    rank that finishes early does not look hung. Ranks poll, so no collective waits long.
    """
    reports, count, seen = itertools.count(1), 0, 0

    def report() -> None:
        nonlocal count
        count = next(reports)

    running = in_background(lambda: work(report))
    while True:
        done = bool(wait([running], _POLL_SECONDS).done)
        states: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(states, (count, done, running.exception() if done else None))
        counts, ended, errors = zip(*states, strict=True)
        if sum(counts) != seen:
            seen = sum(counts)
            on_progress()
        if all(ended):  # even after an error, so that a failed load can't overwrite the next one
            break
    for error in filter(None, errors):
        raise error
