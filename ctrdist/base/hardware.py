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
            quota, *period = file.read_text().split()
            period = period or [file.with_name("cpu.cfs_period_us").read_text()]
            limits += [max(int(quota) // int(period[0]), 1)] if int(quota) > 0 else []
    return min(limits)


def _cgroup_files(root: Path, controller: str, v2: str, v1: str) -> Iterator[Path]:
    """The limit files of our cgroup and its ancestors. A container may have only the topmost."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        own = PurePath(path.lstrip("/"))
        for group in (own, *own.parents):
            if not controllers:  # cgroup v2
                yield root / "sys/fs/cgroup" / group / v2
            elif controller in controllers.split(","):
                yield root / "sys/fs/cgroup" / controller / group / v1
