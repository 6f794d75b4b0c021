"""The time and the peak memory of a command, over all the processes that it starts."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil


def proportional(process: psutil.Process) -> int:
    """Counts a page that processes share once over all of them."""
    return process.memory_full_info().pss


def private(process: psutil.Process) -> int:
    """Leaves out mapped files, which the kernel can drop."""
    memory = process.memory_info()
    return memory.rss - memory.shared


class Usage:
    """What commands have used, with all their processes, as far as the samples show."""

    def __init__(self, count: Callable[[psutil.Process], int] = proportional) -> None:
        self.peak_bytes = 0
        self._count = count
        self._cpu_seconds: dict[psutil.Process, float] = {}

    @property
    def cpu_seconds(self) -> float:
        return sum(self._cpu_seconds.values())

    def sample(self, pid: int) -> None:
        total, root = 0, psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += self._count(process)
                times = process.cpu_times()
                self._cpu_seconds[process] = times.user + times.system
        self.peak_bytes = max(self.peak_bytes, total)

    def run(self, *arguments: Any, every: float = 1) -> float:
        """Runs `ctrdist`, and gives its seconds."""
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, "-m", "ctrdist", *map(str, arguments)]) as command:
            while command.poll() is None:
                self.sample(command.pid)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    command.wait(every)
        if command.returncode:
            raise SystemExit(f"ctrdist {arguments[0]} failed")
        return time.perf_counter() - start


def watch(
    *arguments: Any, count: Callable[[psutil.Process], int] = proportional, every: float = 1
) -> tuple[float, int]:
    """Runs `ctrdist`, and gives its seconds and its peak bytes."""
    usage = Usage(count)
    seconds = usage.run(*arguments, every=every)
    return seconds, usage.peak_bytes
