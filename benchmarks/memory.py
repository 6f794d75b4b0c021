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


def watch(
    *arguments: Any, count: Callable[[psutil.Process], int] = proportional, every: float = 1
) -> tuple[float, int]:
    """Runs `ctrdist`, and gives its seconds and its peak bytes."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, "-m", "ctrdist", *map(str, arguments)]) as command:
        while command.poll() is None:
            total, root = 0, psutil.Process(command.pid)
            for process in (root, *root.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    total += count(process)
            peak = max(peak, total)
            with contextlib.suppress(subprocess.TimeoutExpired):
                command.wait(every)
    if command.returncode:
        raise SystemExit(f"ctrdist {arguments[0]} failed")
    return time.perf_counter() - start, peak
