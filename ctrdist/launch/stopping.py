"""A signal asks a run to save and stop."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

from ctrdist.base import process

SAVING = "Saving at the next step. Another signal ends the run at once."


@contextlib.contextmanager
def stop_on_signal() -> Iterator[threading.Event]:
    """The first SIGTERM or SIGINT sets the event. A later one raises KeyboardInterrupt."""
    stop, first = threading.Event(), 0.0

    def handle(number: int, frame: Any) -> None:
        nonlocal first
        if not stop.is_set():
            first = time.monotonic()
            stop.set()
        elif time.monotonic() - first > 1:  # `timeout` signals this process, and then its group
            raise KeyboardInterrupt

    with process.stop_handler(handle):
        yield stop
