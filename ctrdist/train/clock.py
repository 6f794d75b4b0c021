"""How a worker's time divides."""

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator

import torch


class Clock:
    """On CUDA, laps are marks in the device's queue, so that taking them waits for nothing."""

    def __init__(self, device: torch.device) -> None:
        self.laps = 0
        self._cuda = device.type == "cuda"
        self._seconds: dict[str, float] = defaultdict(float)
        self._marks: list[tuple[str, torch.cuda.Event]] = []
        self._last = time.perf_counter()
        self._all_to: str | None = None
        self.lap("start")

    def lap(self, name: str) -> None:
        """The time since the last lap went to `name`."""
        self.laps += 1
        name = self._all_to or name
        if self._cuda:
            self._marks.append((name, torch.cuda.Event(enable_timing=True)))
            self._marks[-1][1].record()
            if len(self._marks) > 10_000:  # on ranks that log nothing, they would pile up
                self.seconds()
        else:
            self._last, before = time.perf_counter(), self._last
            self._seconds[name] += self._last - before

    @contextlib.contextmanager
    def all_to(self, name: str) -> Iterator[None]:
        self._all_to = name
        yield
        self.lap(name)
        self._all_to = None

    def seconds(self) -> dict[str, float]:
        for (_, before), (name, mark) in itertools.pairwise(self._marks):
            mark.synchronize()
            self._seconds[name] += before.elapsed_time(mark) / 1000
        self._marks = self._marks[-1:]
        return dict(self._seconds)
