"""Long work that every rank does for itself, such as loading its shards."""

import itertools
from collections.abc import Callable
from concurrent.futures import wait
from typing import NamedTuple

from ctrdist.base.collectives import all_gathered
from ctrdist.base.threads import in_background

Report = Callable[[], None]
_POLL_SECONDS = 0.5


class _RankState(NamedTuple):
    reports: int
    has_ended: bool
    error: BaseException | None


def together(work: Callable[[Report], object], on_progress: Report) -> None:
    """Returns once `work` has ended on all ranks, and raises on all if it failed on one.

    `work` calls its argument to report progress. Any rank's progress counts as everyone's, so a
    rank that finishes early does not look hung. Ranks poll, so no collective waits long.
    """
    counter = itertools.count(1)  # `+= 1` could lose a report from another thread
    reports = 0
    reports_seen = 0

    def report() -> None:
        nonlocal reports
        reports = next(counter)

    running = in_background(lambda: work(report))
    while True:
        has_ended = bool(wait([running], _POLL_SECONDS).done)
        error = running.exception() if has_ended else None
        states = all_gathered(_RankState(reports, has_ended, error))
        all_reports = sum(state.reports for state in states)
        if all_reports != reports_seen:
            reports_seen = all_reports
            on_progress()
        # Even after an error all must end, or a failed load could overwrite the next one.
        if all(state.has_ended for state in states):
            break
    for state in states:
        if state.error:
            raise state.error
