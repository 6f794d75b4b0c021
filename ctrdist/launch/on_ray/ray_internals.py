"""Every private API of Ray that ctrdist relies on.

Written for Ray 2.61. `tests/launch/on_ray/test_ray_internals.py` fails when one of them moves.
"""

import contextlib
import functools
import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml
from ray._private import ray_constants, services
from ray._private.node import Node
from ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator import (
    get_or_create_autoscaling_coordinator,
)
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.execution.callback import ControllerCallback, WorkerGroupCallback
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from ctrdist.base import process

HEAD_RESOURCE = "node:__internal_head__"
GENERATOR_BACKPRESSURE = {"_generator_backpressure_num_objects": 2}
"""Options that pause a generator task once two of its results are waiting."""


def start_local_cluster(folder: str, process_group: int, **options: Any) -> None:
    """`ray.init` on loopback, with Ray's files in `folder` and its processes in this group."""
    in_group = functools.partial(services.ConsolePopen, process_group=process_group)
    with (
        process.attribute(services, "ConsolePopen", in_group),
        process.attribute(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Nothing uses the autoscaler or the forwarding of logs.
        process.attribute(Node, "start_monitor", lambda node: None),
        process.attribute(Node, "start_log_monitor", lambda node: None),
        # Even with `include_dashboard=False`, this one would start, and call cloud metadata hosts.
        process.attribute(services, "start_api_server", lambda *_, **__: ("", None)),
    ):
        ray.init("local", _temp_dir=folder, **options)


def autoscaler_settings(gcs_address: str) -> Any:
    """The autoscaler's configuration, found through its command line. Run this on the head.

    It is {} if the cluster has a fixed size, and None if the autoscaler can't be seen, as KubeRay's
    can't. Ray has no API that reports these limits.
    """
    for running in psutil.process_iter(["cmdline"]):
        words = running.info["cmdline"] or []
        options = dict(word.partition("=")[::2] for word in words)
        is_monitor = any("autoscaler" in word and word.endswith("/monitor.py") for word in words)
        if is_monitor and options.get("--gcs-address") == gcs_address:
            if not (path := options.get("--autoscaling-config")):
                return {}
            return yaml.safe_load(Path(path).expanduser().read_text())
    return None


class SleepWhenAhead(ExecutionCallback):
    """When Ray Data's executor is far enough ahead, it spins and takes the GIL from the step.
    This makes it sleep until the worker takes a block."""

    def on_execution_step(self, executor: Any) -> None:
        queue, until = executor._output_node[1].output_queue, time.monotonic() + 0.5
        waiting = queue.num_blocks
        while waiting and queue.num_blocks == waiting and time.monotonic() < until:
            time.sleep(0.02)


def job_client(address: str, headers: dict[str, str] | None) -> Any:
    """Ray's own client waits for ever."""
    from ray.job_submission import JobSubmissionClient  # slow to import, and no worker needs it

    class Client(JobSubmissionClient):
        def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
            return super()._do_request(method, endpoint, timeout=(10, 300), **options)

    return Client(address, headers=headers)


class RayTrainer(DataParallelTrainer):
    """Ray Train's trainer, but it starts sooner, and any thread can abort it.

    Each of Ray Train's helper actors takes two seconds to start, mostly one after another.
    """

    def __init__(self, *arguments: Any, embedded: bool, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._embedded = embedded
        self._controller: Future[Any] = Future()

    @contextlib.contextmanager
    def aborted_on_error(self) -> Iterator[None]:
        """Ray Train itself only aborts on SIGINT."""
        try:
            yield
        except BaseException:
            with contextlib.suppress(ray.exceptions.RayError, TimeoutError):
                ray.get(self._controller.result(60).abort.remote(), timeout=60)
            raise

    def _create_default_callbacks(self) -> list[Any]:
        own = super()._create_default_callbacks()
        if self._embedded:  # the cleaner works only with the dashboard
            own = [one for one in own if not isinstance(one, PlacementGroupCleanerCallback)]
        return [_NoDatasets() if isinstance(one, DatasetsCallback) else one for one in own]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        """Ray's own also installs a handler of SIGINT, and doesn't keep the controller."""
        options = {"label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}
        if not self._embedded:  # there it inherits them, and so can use a process that is waiting
            variables = {"RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0"} | get_env_vars_to_propagate()
            options["runtime_env"] = {"env_vars": variables}
        controller = ray.remote(num_cpus=0, **options)(TrainController).remote(**arguments)
        self._controller.set_result(controller)
        get_or_create_autoscaling_coordinator()  # the controller would start it, and wait
        ray.get(controller.run.remote())
        return ray.get(controller.get_result.remote())


class _NoDatasets(ControllerCallback, WorkerGroupCallback):
    """Stands in for the callback that starts an actor to split datasets. Workers read their own."""

    def after_controller_start(self, train_run_context: Any) -> None:
        logging.getLogger("ray.train").setLevel(logging.WARNING)  # in the controller's process

    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[None]]:
        return {"dataset_shard_provider": [None] * len(workers)}


def original_error(worker_failure: BaseException) -> BaseException:
    """What a worker raised, or the error with which its health check failed."""
    raised = getattr(worker_failure, "_base_exc", worker_failure)
    return getattr(raised, "health_check_failure", raised)


def experiment_folder() -> str:
    """On a worker: the folder that a reported checkpoint must lie in."""
    return str(ray.train.get_context().get_storage().experiment_fs_path)
