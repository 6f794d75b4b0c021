"""A signal asks a run to save and stop."""

import contextlib
import threading
import time
from collections.abc import Iterator
from types import FrameType

from ctrdist.base import process

SAVING = "Saving at the next step. Another signal ends the run at once."
_ECHO_SECONDS = 1
"""Signals this close together count as one, as `timeout` signals a process and then its group."""


@contextlib.contextmanager
def stop_on_signal() -> Iterator[threading.Event]:
    """The first SIGTERM or SIGINT sets the event. A later one raises KeyboardInterrupt."""
    stop = threading.Event()
    first_at = 0.0

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal first_at
        if not stop.is_set():
            first_at = time.monotonic()
            stop.set()
        elif time.monotonic() - first_at > _ECHO_SECONDS:
            raise KeyboardInterrupt

    with process.stop_handler(handle):
        yield stop
