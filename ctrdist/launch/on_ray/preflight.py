"""Checks every node before the job reserves any resources.

On a node that joins later, the worker itself checks its versions and that it can see `run_dir`.
"""

import contextlib
import uuid
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.config.job import Job
from ctrdist.errors import JobError, RunError, StoreError
from ctrdist.launch.on_ray.capacity import Needs
from ctrdist.launch.on_ray.nodes import live_nodes
from ctrdist.train import runtime

SHARED_STORAGE = "use a disk that all nodes mount, or an object store"
_ANSWER_SECONDS = 180
"""Generous, because a new node imports torch from a cold disk and starts CUDA."""


def wait_for_a_cpu(log: Logger) -> None:
    """Blocks until the cluster has a CPU. The pending task makes the autoscaler add a node."""
    if not ray.cluster_resources().get("CPU"):
        task = ray.remote(num_cpus=1)(lambda: None).remote()
        while True:
            log("Waiting for nodes: preparing the data needs CPUs, and the cluster has none.")
            if ray.wait([task], timeout=60)[0]:
                return


def check_nodes(job: Job, files: Sequence[str], needs: Needs | None, log: Logger) -> None:
    """Checks that each node can read `files` and write to the run's folders.

    Nodes with room for a worker must also have the right package versions.
    """
    folders = [job.run_dir, *filter(None, [job.data.prepared_dir])]
    marks = [f"{folder}/.check-{uuid.uuid4().hex}" for folder in folders]
    try:
        for mark in marks:
            storage.write(mark, b"", durable=False)
        visit = ray.remote(num_cpus=0, max_retries=0)(_probe_node)
        visits = {
            visit.options(scheduling_strategy=NodeAffinitySchedulingStrategy(n["NodeID"], False))
            .remote(marks, files): n
            for n in live_nodes()
        }  # fmt: skip
        _, late = ray.wait(list(visits), num_returns=len(visits), timeout=_ANSWER_SECONDS)
        for reference, node in visits.items():
            name = f"the node {node['NodeManagerAddress']}"
            if reference in late:
                log(f"Warning: {name} did not answer in {_ANSWER_SECONDS} s, and is not checked.")
                ray.cancel(reference)
            else:
                _check_answer(
                    name, reference, needs if needs and needs.room_in(node["Resources"]) else None
                )
    finally:
        for mark in marks:
            with contextlib.suppress(StoreError):
                storage.remove(mark)


def _check_answer(name: str, reference: Any, needs: Needs | None) -> None:
    try:
        found = ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise RunError(f"{name} can't run ctrdist: {str(error).splitlines()[-1]}") from None
    except ray.exceptions.RayError:  # the node is gone, as happens to spot nodes
        return
    if isinstance(found, StoreError):
        raise StoreError(f"{name} {found}")
    if isinstance(found, JobError):
        raise JobError(f"{name} {found}; {SHARED_STORAGE}")
    if needs:
        runtime.check_versions(found, needs.device, name)


def _probe_node(marks: Sequence[str], files: Sequence[str]) -> Any:
    """What is installed on this node, or why it can't use the storage."""
    doing = ""
    try:
        for mark in marks:
            doing = f"can't see what the driver wrote to {mark.rpartition('/')[0]}"
            storage.read(mark)
            doing = f"can't write to {mark.rpartition('/')[0]}"
            storage.write(own := f"{mark}-{uuid.uuid4().hex}", b"", durable=False)
            storage.remove(own)
        for uri in files:
            doing = f"can't read {uri}"
            with storage.Source(uri) as source:
                source.read_at(1, 0)
    except StoreError as error:
        return error
    except OSError as error:
        return JobError(doing if isinstance(error, FileNotFoundError) else f"{doing} ({error})")
    return runtime.installed()
