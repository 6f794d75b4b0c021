"""Where a worker's time goes."""

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

import torch

_MAX_EVENTS = 1000


class _Lap(NamedTuple):
    name: str
    end: torch.cuda.Event


class Clock:
    """A stopwatch for the phases of a step. On CUDA it records events, so the host never waits."""

    def __init__(self, device: torch.device) -> None:
        self.laps = 0
        self._cuda = device.type == "cuda"
        self._seconds: dict[str, float] = defaultdict(float)
        self._cuda_laps: deque[_Lap] = deque()
        """The first lap is already counted, and its end is where the second starts."""
        self._last = time.perf_counter()
        self._override: str | None = None
        self.lap("start")

    def lap(self, name: str) -> None:
        """Adds the time since the last lap to `name`."""
        self.laps += 1
        name = self._override or name
        if self._cuda:
            end = torch.cuda.Event(enable_timing=True)
            end.record()
            self._cuda_laps.append(_Lap(name, end))
            # On ranks that log nothing, events would pile up. `query` doesn't wait.
            while len(self._cuda_laps) > _MAX_EVENTS and self._cuda_laps[1].end.query():
                self._count_oldest_lap()
        else:
            now = time.perf_counter()
            self._seconds[name] += now - self._last
            self._last = now

    @contextlib.contextmanager
    def counting_as(self, name: str) -> Iterator[None]:
        """Adds every lap inside the block to `name`, whatever the lap's own name."""
        self._override = name
        yield
        self.lap(name)
        self._override = None

    def seconds(self) -> dict[str, float]:
        """The total of each name. On CUDA this waits for the device."""
        while len(self._cuda_laps) > 1:
            self._cuda_laps[1].end.synchronize()
            self._count_oldest_lap()
        return dict(self._seconds)

    def _count_oldest_lap(self) -> None:
        start = self._cuda_laps.popleft().end
        lap = self._cuda_laps[0]
        self._seconds[lap.name] += start.elapsed_time(lap.end) / 1000
