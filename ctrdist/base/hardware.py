"""The cores and the memory that this process may use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePath

import psutil


def node_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or the limit of a container or Slurm job if that is lower."""
    limits = [psutil.virtual_memory().total]
    for file in _cgroup_files(root, "memory", "memory.max", "memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(file.read_text()))
    return min(limits)


def cores(root: Path = Path("/")) -> int:
    """The cores that this process may use, within any container's quota."""
    limits = [len(os.sched_getaffinity(0))]
    for file in _cgroup_files(root, "cpu", "cpu.max", "cpu.cfs_quota_us"):
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            quota, period = _cpu_quota(file)
            if quota > 0:
                limits.append(max(quota // period, 1))
    return min(limits)


def _cpu_quota(file: Path) -> tuple[int, int]:
    """The microseconds of CPU time for each period, and the period's own."""
    if file.name == "cpu.max":
        quota, period = file.read_text().split()
    else:
        quota = file.read_text()
        period = file.with_name("cpu.cfs_period_us").read_text()
    return int(quota), int(period)


def _cgroup_files(root: Path, controller: str, v2: str, v1: str) -> Iterator[Path]:
    """The limit files of our cgroup and its ancestors. A container may have only the topmost."""
    membership = root / "proc/self/cgroup"
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        cgroup = PurePath(path.lstrip("/"))
        for group in (cgroup, *cgroup.parents):
            if not controllers:  # cgroup v2
                yield root / "sys/fs/cgroup" / group / v2
            elif controller in controllers.split(","):
                yield root / "sys/fs/cgroup" / controller / group / v1
