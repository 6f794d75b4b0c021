"""Detects hangs. One hung rank blocks all, so each writes a record for `who_hung` to compare."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator

from pydantic import ConfigDict, Field

from ctrdist import storage
from ctrdist.config.job import Job
from ctrdist.stored.json_file import JsonFile

_GRACE_SECONDS = 3
"""Time for the other ranks to write their records, before this rank's exit makes them fail."""
_SHOWN_RANKS = 8


class _HangRecord(JsonFile):
    model_config = ConfigDict(populate_by_name=True)

    rank: int
    world: int
    laps: int
    seconds: float
    place: str = Field(validation_alias="in", serialization_alias="in")
    """The line of code at which the rank stands."""


@contextlib.contextmanager
def watched(
    job: Job, rank: int, world: int, laps: Callable[[], int], seconds: float
) -> Iterator[None]:
    """Exits this process if the counter `laps` doesn't advance for `seconds`."""
    watched_thread = threading.get_ident()
    done = threading.Event()

    def watch() -> None:
        last_laps = laps()
        advanced_at = time.monotonic()
        while not done.wait(0.5):
            if laps() != last_laps:
                last_laps = laps()
                advanced_at = time.monotonic()
            elif time.monotonic() - advanced_at > seconds:
                place = _place_of(watched_thread)
                record = _HangRecord(
                    rank=rank, world=world, laps=last_laps, seconds=seconds, place=place
                )
                with contextlib.suppress(OSError):
                    record.write(job.folder.hang_record(rank))
                time.sleep(_GRACE_SECONDS)
                os._exit(1)  # a thread inside a collective can't be interrupted

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def who_hung(job: Job) -> str | None:
    """Names the hung rank: one with no record (frozen or cut off), or else the furthest behind."""
    stored = [_HangRecord.read(file.uri) for file in storage.find(job.folder.hung)]
    records = [record for record in stored if record]
    if not records:
        return None
    storage.remove(job.folder.hung)
    timeout = f"{records[0].seconds:g} s (resources.timeout_seconds)"
    silent = set(range(records[0].world)) - {record.rank for record in records}
    if silent:
        return f"rank {', '.join(map(str, sorted(silent)))} gave no sign of life for {timeout}"
    last = min(records, key=lambda record: record.laps)
    if len(records) > 1 and all(record.laps == last.laps for record in records):
        places = [f"rank {record.rank} in {record.place}" for record in records[:_SHOWN_RANKS]]
        return f"all ranks hung for {timeout}: {'; '.join(places)}"
    return f"rank {last.rank} hung for {timeout} in {last.place}"


def _place_of(thread: int) -> str:
    frame = traceback.extract_stack(sys._current_frames()[thread])[-1]
    return f"{frame.name} ({frame.filename}, line {frame.lineno})"
