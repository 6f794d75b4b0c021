"""Connects to a running Ray cluster, or to an embedded one that it starts."""

import contextlib
import logging
import os
import secrets
import socket
from collections.abc import Iterator
from dataclasses import dataclass

import ray

from ctrdist.base import process
from ctrdist.config.job import Resources
from ctrdist.errors import JobError, RunError
from ctrdist.launch.on_ray import private
from ctrdist.launch.on_ray.embedded import embedded_cluster

_EMBEDDED_TOKEN = secrets.token_hex(32)
"""One for all embedded clusters of this process, because Ray reads a token only once."""
_DEFAULT_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # Tune's new output ignores verbose=0
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
}


@dataclass(frozen=True)
class Cluster:
    embedded: bool


@contextlib.contextmanager
def connected(resources: Resources, runs: int = 1) -> Iterator[Cluster]:
    """Connects to Ray. An embedded cluster is sized for `runs` concurrent runs."""
    unset = {name: value for name, value in _DEFAULT_SETTINGS.items() if name not in os.environ}
    with process.environment(unset):
        if ray.is_initialized():  # by the user's program, or by an outer call
            yield Cluster(embedded=os.environ.get("RAY_AUTH_TOKEN") == _EMBEDDED_TOKEN)
        elif resources.cluster_address:
            _check_reachable(resources.cluster_address)
            with _joined(resources.cluster_address):
                yield Cluster(embedded=False)
        else:
            _, most_workers = resources.worker_range
            with (
                _with_embedded_token(),
                embedded_cluster(runs * most_workers) as address,
                _joined(address, log_to_driver=False),
            ):
                yield Cluster(embedded=True)


@contextlib.contextmanager
def _with_embedded_token() -> Iterator[None]:
    try:
        with process.environment({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _EMBEDDED_TOKEN}):
            private.reread_environment()
            yield
    finally:
        private.reread_environment()


def _check_reachable(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    if "://" in address:
        raise JobError(
            f"{address} is no host:port of Ray's head; to send a job to its dashboard, use "
            "`ctrdist submit`"
        )
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError) as error:
        raise RunError(f"can't join the Ray cluster at {address}: {error}") from None


@contextlib.contextmanager
def _joined(address: str, log_to_driver: bool | None = None) -> Iterator[None]:
    try:
        with _caller_undisturbed():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=log_to_driver)
    except (OSError, ValueError, RuntimeError, ray.exceptions.AuthenticationError) as error:
        raise RunError(f"can't join the Ray cluster at {address}: {error}") from None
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
