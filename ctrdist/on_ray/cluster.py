"""A connection to Ray: to a named cluster, or to one that lasts as long as the command."""

import contextlib
import functools
import logging
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
import ray
from ray._private import ray_constants, services

from ctrdist.config.job import Resources
from ctrdist.errors import JobError, RunError

_TOKEN = secrets.token_hex(32)
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # Tune's new output ignores verbose=0
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
_EMBEDDED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which makes Ray listen on loopback alone
    "RAY_AUTH_MODE": "token",
    "RAY_idle_worker_killing_time_threshold_ms": "10000",  # a new one takes seconds to import
    "RAY_process_group_cleanup_enabled": "0",  # or workers leave the group that is swept up
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_DISABLE_IMPORT_WARNING": "1",
}


@dataclass(frozen=True)
class Cluster:
    embedded: bool


def named_address(resources: Resources) -> str | None:
    address = resources.address or os.environ.get("RAY_ADDRESS")
    return None if address == "local" else address


def cores() -> int:
    """Those that this process may use, within any container's limit."""
    return min(len(os.sched_getaffinity(0)), int(ray._private.utils.get_num_cpus()))


@contextlib.contextmanager
def connected(resources: Resources, runs: int = 1) -> Iterator[Cluster]:
    """An embedded cluster has room for so many runs at a time."""
    with mock.patch.dict(os.environ, _QUIET | dict(os.environ)):
        if ray.is_initialized():  # by the program that calls, or further up in this one
            yield Cluster(embedded=os.environ.get("RAY_AUTH_TOKEN") == _TOKEN)
        elif address := named_address(resources):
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
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ray.exceptions.AuthenticationError) as error:
        raise RunError(f"can't join the Ray cluster at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _embedded(workers: int) -> Iterator[None]:
    for_workers = {"HOME": str(Path.home()), "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with (
        _swept_up() as (scratch, group),
        mock.patch.dict(os.environ, _EMBEDDED | {"RAY_AUTH_TOKEN": _TOKEN}),
    ):
        # Ray 2.61 calls cloud metadata addresses as it starts, unless it finds this file in HOME.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        in_group = functools.partial(services.ConsolePopen, process_group=group)
        with (
            mock.patch.dict(os.environ, HOME=scratch),
            mock.patch.object(services, "ConsolePopen", in_group),
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        ):
            ray.init(
                "local",
                num_cpus=max(cores(), workers),
                object_store_memory=min(psutil.virtual_memory().total // 4, cores() * 2**28),
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                runtime_env={"env_vars": for_workers},
                _temp_dir=scratch,
            )
        try:
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def _swept_up() -> Iterator[tuple[str, int]]:
    """A folder and a process group for Ray, which a shell removes however this process ends.

    Outside our group, Ray outlasts a Ctrl-C, so that the run can save.
    """
    # A socket's path may have 107 bytes, of which Ray's own names take most.
    short = "/tmp" if len(tempfile.gettempdir()) > 24 else None
    scratch = tempfile.mkdtemp(prefix="ray-", dir=short)
    sweep = ["sh", "-c", 'read -r _; rm -rf "$0"; kill -KILL 0', scratch]
    with subprocess.Popen(sweep, stdin=subprocess.PIPE, process_group=0) as sweeper:
        try:
            yield scratch, sweeper.pid
        finally:
            sweeper.communicate(b"\n")
