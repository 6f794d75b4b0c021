"""Detects hangs. One hung rank blocks all, so each writes a record for `who_hung` to compare."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator

from ctrdist import storage
from ctrdist.config.job import Job

_GRACE_SECONDS = 3
"""Time for the other ranks to write their records, before this rank's exit makes them fail."""


@contextlib.contextmanager
def watched(job: Job, rank: int, world: int, laps: Callable[[], int]) -> Iterator[None]:
    """Exits this process if the counter `laps` doesn't advance for `resources.timeout_seconds`."""
    watched_thread, done = threading.get_ident(), threading.Event()

    def watch() -> None:
        seen, since = laps(), time.monotonic()
        while not done.wait(0.5):
            if laps() != seen:
                seen, since = laps(), time.monotonic()
            elif time.monotonic() - since > job.resources.timeout_seconds:
                frame = traceback.extract_stack(sys._current_frames()[watched_thread])[-1]
                where = f"{frame.name} ({frame.filename}, line {frame.lineno})"
                record = {"rank": rank, "world": world, "laps": seen, "in": where}
                with contextlib.suppress(OSError):
                    storage.write_json(f"{job.run_dir}/hung/rank-{rank}.json", record)
                time.sleep(_GRACE_SECONDS)
                os._exit(1)  # a thread inside a collective can't be interrupted

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def who_hung(job: Job) -> str | None:
    """Names the hung rank: one with no record (frozen or cut off), or else the furthest behind."""
    folder = job.folder.hung
    if not (records := [storage.read_json(file.uri) for file in storage.find(folder)]):
        return None
    storage.remove(folder)
    timeout = f"{job.resources.timeout_seconds:g} s (resources.timeout_seconds)"
    if silent := set(range(records[0]["world"])) - {record["rank"] for record in records}:
        return f"rank {', '.join(map(str, sorted(silent)))} gave no sign of life for {timeout}"
    last = min(records, key=lambda record: record["laps"])
    if len(records) > 1 and all(record["laps"] == last["laps"] for record in records):
        places = "; ".join(f"rank {record['rank']} in {record['in']}" for record in records[:8])
        return f"all ranks hung for {timeout}: {places}"
    return f"rank {last['rank']} hung for {timeout} in {last['in']}"
