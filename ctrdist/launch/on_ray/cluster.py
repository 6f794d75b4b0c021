"""Connects to a running Ray cluster, or starts an *embedded* one that ends with the command."""

import contextlib
import logging
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

import psutil
import ray

from ctrdist.base import process
from ctrdist.base.hardware import cores
from ctrdist.config.job import Resources
from ctrdist.errors import JobError, RunError
from ctrdist.launch.on_ray import ray_internals

_TOKEN = secrets.token_hex(32)
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # Tune's new output ignores verbose=0
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
}
_EMBEDDED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes Ray listen on loopback only
    "RAY_AUTH_MODE": "token",
    "RAY_idle_worker_killing_time_threshold_ms": "10000",  # new workers take seconds to import
    "RAY_process_group_cleanup_enabled": "0",  # else workers leave the group that we kill
    "RAY_enable_metrics_collection": "0",
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_DISABLE_IMPORT_WARNING": "1",
}


@dataclass(frozen=True)
class Cluster:
    embedded: bool


@contextlib.contextmanager
def connected(resources: Resources, runs: int = 1) -> Iterator[Cluster]:
    """Connects to Ray. An embedded cluster is sized for `runs` concurrent runs."""
    with process.environment({k: v for k, v in _QUIET.items() if k not in os.environ}):
        if ray.is_initialized():  # by the user's program, or by an outer call
            yield Cluster(embedded=os.environ.get("RAY_AUTH_TOKEN") == _TOKEN)
        elif address := resources.cluster_address:
            with _attached(address):
                yield Cluster(embedded=False)
        else:
            with _embedded(runs * resources.worker_range[1]):
                yield Cluster(embedded=True)


@contextlib.contextmanager
def _attached(address: str) -> Iterator[None]:
    if "://" in address:
        raise JobError(
            f"{address} is no host:port of Ray's head; to send a job to its dashboard, use "
            "`ctrdist submit`"
        )
    try:
        if address != "auto":  # Ray itself would keep trying for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        with _caller_undisturbed():
            ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ray.exceptions.AuthenticationError) as error:
        raise RunError(f"can't join the Ray cluster at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _embedded(workers: int) -> Iterator[None]:
    for_workers = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with (
        _cleaned_up() as (scratch, group),
        process.environment(_EMBEDDED | {"RAY_AUTH_TOKEN": _TOKEN}),
    ):
        with _caller_undisturbed(), process.environment(for_workers):
            ray_internals.start_local_cluster(
                scratch,
                group,
                num_cpus=max(cores(), workers),
                object_store_memory=min(psutil.virtual_memory().total // 4, cores() * 2**28),
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
        try:
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def _caller_undisturbed() -> Iterator[None]:
    """Undoes what `ray.init` does to the SIGTERM handler, `sys.path` and `breakpoint()`."""
    debugger = {"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", "")}
    with process.stop_handler(), process.import_path(), process.environment(debugger):
        yield


@contextlib.contextmanager
def _cleaned_up() -> Iterator[tuple[str, int]]:
    """A folder and a process group for Ray. A shell removes both, however this process ends.

    In its own process group, Ray survives a Ctrl-C, so the run can still save.
    """
    # A Unix socket's path is limited to 107 bytes, and Ray's own names use most of them.
    short = "/tmp" if len(tempfile.gettempdir()) > 24 else None
    scratch = tempfile.mkdtemp(prefix="ray-", dir=short)
    sweep = ["sh", "-c", 'read -r _; rm -rf "$0"; kill -KILL 0', scratch]
    with subprocess.Popen(sweep, stdin=subprocess.PIPE, process_group=0) as sweeper:
        try:
            yield scratch, sweeper.pid
        finally:
            sweeper.communicate(b"\n")
