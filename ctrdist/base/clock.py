"""Where a worker's time goes."""

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Iterator

import torch

_MAX_EVENTS = 1000


class Clock:
    """A stopwatch for the phases of a step. On CUDA it records events, so the host never waits."""

    def __init__(self, device: torch.device) -> None:
        self.laps = 0
        self._cuda = device.type == "cuda"
        self._seconds: dict[str, float] = defaultdict(float)
        self._events: deque[tuple[str, torch.cuda.Event]] = deque()
        self._last = time.perf_counter()
        self._override: str | None = None
        self.lap("start")

    def lap(self, name: str) -> None:
        """Adds the time since the last lap to `name`."""
        self.laps += 1
        name = self._override or name
        if self._cuda:
            self._events.append((name, event := torch.cuda.Event(enable_timing=True)))
            event.record()
            # On ranks that log nothing, events would pile up. `query` doesn't wait.
            while len(self._events) > _MAX_EVENTS and self._events[1][1].query():
                self._count_oldest_lap()
        else:
            self._last, before = time.perf_counter(), self._last
            self._seconds[name] += self._last - before

    @contextlib.contextmanager
    def counting_as(self, name: str) -> Iterator[None]:
        """Adds every lap inside the block to `name`, whatever the lap's own name."""
        self._override = name
        yield
        self.lap(name)
        self._override = None

    def seconds(self) -> dict[str, float]:
        """The total of each name. On CUDA this waits for the device."""
        while len(self._events) > 1:
            self._events[1][1].synchronize()
            self._count_oldest_lap()
        return dict(self._seconds)

    def _count_oldest_lap(self) -> None:
        (_, start), (name, end) = self._events.popleft(), self._events[0]
        self._seconds[name] += start.elapsed_time(end) / 1000
