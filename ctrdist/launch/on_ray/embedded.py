"""An *embedded* cluster: one node that listens on loopback only, and ends with the command."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from ctrdist.base.hardware import cores
from ctrdist.errors import RunError

_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes Ray listen on loopback only
    "RAY_process_group_cleanup_enabled": "0",  # else workers leave the group that we kill
    "RAY_idle_worker_killing_time_threshold_ms": "10000",  # new workers take seconds to import
    "RAY_enable_metrics_collection": "0",
    # Ray Train would wait 12 s for a dashboard as a run ends. Given no valid URL, it gives up.
    "RAY_API_SERVER_ADDRESS": "no-dashboard://",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_DISABLE_IMPORT_WARNING": "1",
}
_LOOPBACK = "[::ffff:127.0.0.1]"
"""127.0.0.1 in IPv6's spelling. `ray.init` would swap the usual one for the machine's outward
address, where this cluster doesn't listen. It works without IPv6, too."""
_STORE_BYTES_PER_CORE = 2**29


@contextlib.contextmanager
def embedded_cluster(workers: int) -> Iterator[str]:
    """Starts a cluster with room for `workers`, and yields its address.

    It has a process group of its own, so it survives a signal to the command's group, and the run
    can still save.
    """
    folder = _new_folder()
    log = Path(folder, "host.log")
    with _start_host(workers, folder, log) as host, _swept_away(host.pid, folder):
        assert host.stdout
        port = host.stdout.readline().strip()
        if not port:
            raise RunError(f"Ray did not start on this machine:\n{log.read_text().strip()}")
        yield f"{_LOOPBACK}:{port}"


def _new_folder() -> str:
    # A Unix socket's path is limited to 107 bytes, and Ray's own names use most of them.
    parent = tempfile.gettempdir()
    if len(parent) > 24:
        parent = "/tmp"
    return tempfile.mkdtemp(prefix="ray-", dir=parent)


def _start_host(workers: int, folder: str, log: Path) -> subprocess.Popen[str]:
    cpus = max(cores(), workers)
    store_bytes = min(psutil.virtual_memory().total // 4, cores() * _STORE_BYTES_PER_CORE)
    import_path = os.pathsep.join(entry for entry in sys.path if entry)
    with log.open("w") as errors:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "ctrdist.launch.on_ray.host", str(cpus), str(store_bytes)],
            env=os.environ | _SETTINGS | {"RAY_TMPDIR": folder, "PYTHONPATH": import_path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            process_group=0,
        )


@contextlib.contextmanager
def _swept_away(process_group: int, folder: str) -> Iterator[None]:
    """A shell kills the group and removes the folder when the block ends, or this process dies."""
    script = 'read -r _; kill -KILL "-$0"; rm -rf "$1"'
    command = ["sh", "-c", script, str(process_group), folder]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, process_group=0
    ) as sweeper:
        try:
            yield
        finally:
            sweeper.communicate(b"\n")
