"""A connection to Ray: to a named cluster, or to one that lasts as long as the command."""

import contextlib
import functools
import logging
import os
import secrets
import shutil
import socket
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
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
_EMBEDDED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which makes Ray listen on loopback alone
    "RAY_AUTH_MODE": "token",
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
    # A socket's path may have 107 bytes, of which Ray's own names take most.
    scratch = tempfile.mkdtemp(
        prefix="ray-", dir="/tmp" if len(tempfile.gettempdir()) > 24 else None
    )
    # Ray 2.61 calls cloud metadata addresses as it starts, unless it finds this file in HOME.
    Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
    for_workers = {"HOME": str(Path.home()), "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    # In process groups of their own, Ray's processes outlast a signal sent to ours, so that the
    # run can save. The kernel still ends them when this process ends.
    apart = functools.partial(services.ConsolePopen, process_group=0)
    before = set(psutil.Process().children(recursive=True))
    with mock.patch.dict(os.environ, _EMBEDDED | {"RAY_AUTH_TOKEN": _TOKEN}):
        try:
            with (
                mock.patch.dict(os.environ, HOME=scratch),
                mock.patch.object(services, "ConsolePopen", apart),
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
            yield
        finally:
            started = set(psutil.Process().children(recursive=True)) - before
            ray.shutdown()
            for process in started:  # Ray leaves its workers to notice by themselves
                with contextlib.suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(started, timeout=1)
            shutil.rmtree(scratch, ignore_errors=True)
