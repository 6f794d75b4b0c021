"""Checks every node before the job reserves any resources.

On a node that joins later, the worker itself checks its versions and that it can see `run_dir`.
"""

import contextlib
import uuid
from collections.abc import Sequence
from typing import Any

import ray

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.config.job import Job
from ctrdist.errors import JobError, RunError, StoreError
from ctrdist.launch.on_ray.capacity import Needs
from ctrdist.launch.on_ray.nodes import live_nodes, on_node
from ctrdist.train import runtime

SHARED_STORAGE = "use a disk that all nodes mount, or an object store"
_ANSWER_SECONDS = 180
"""Generous, because a new node imports torch from a cold disk and starts CUDA."""


def wait_for_a_cpu(log: Logger) -> None:
    """Blocks until the cluster has a CPU. The pending task makes the autoscaler add a node."""
    if ray.cluster_resources().get("CPU"):
        return
    pending = [ray.remote(num_cpus=1)(lambda: None).remote()]
    while pending:
        log("Waiting for nodes: preparing the data needs CPUs, and the cluster has none.")
        _, pending = ray.wait(pending, timeout=60)


def check_nodes(job: Job, files: Sequence[str], needs: Needs | None, log: Logger) -> None:
    """Checks that each node can read `files` and write to the run's folders.

    Nodes with room for a worker must also have the right package versions.
    """
    folders = [job.run_dir]
    if job.data.prepared_dir:
        folders.append(job.data.prepared_dir)
    marks = [f"{folder}/.check-{uuid.uuid4().hex}" for folder in folders]
    try:
        for mark in marks:
            storage.write(mark, b"", durable=False)
        probe_node = ray.remote(num_cpus=0, max_retries=0)(_probe_node)
        probes = {
            probe_node.options(scheduling_strategy=on_node(node.id)).remote(marks, files): node
            for node in live_nodes()
        }
        _, late = ray.wait(list(probes), num_returns=len(probes), timeout=_ANSWER_SECONDS)
        for probe, node in probes.items():
            name = f"the node {node.address}"
            if probe in late:
                log(f"Warning: {name} did not answer in {_ANSWER_SECONDS} s, and is not checked.")
                ray.cancel(probe)
            else:
                may_train = needs is not None and needs.room_in([node.resources]) > 0
                _check_answer(name, probe, needs if may_train else None)
    finally:
        for mark in marks:
            with contextlib.suppress(StoreError):
                storage.remove(mark)


def _check_answer(name: str, probe: ray.ObjectRef, needs: Needs | None) -> None:
    try:
        answer = ray.get(probe)
    except ray.exceptions.RayTaskError as error:
        raise RunError(f"{name} can't run ctrdist: {str(error).splitlines()[-1]}") from None
    except ray.exceptions.RayError:  # the node is gone, as happens to spot nodes
        return
    if isinstance(answer, StoreError):
        raise StoreError(f"{name} {answer}")
    if isinstance(answer, JobError):
        raise JobError(f"{name} {answer}; {SHARED_STORAGE}")
    if needs:
        runtime.check_versions(answer, needs.device, name)


def _probe_node(marks: Sequence[str], files: Sequence[str]) -> Any:
    """What is installed on this node, or why it can't use the storage."""
    problem = ""
    try:
        for mark in marks:
            problem = f"can't see what the driver wrote to {mark.rpartition('/')[0]}"
            storage.read(mark)
            problem = f"can't write to {mark.rpartition('/')[0]}"
            reply = f"{mark}-{uuid.uuid4().hex}"
            storage.write(reply, b"", durable=False)
            storage.remove(reply)
        for uri in files:
            problem = f"can't read {uri}"
            with storage.Source(uri) as source:
                source.read_at(1, 0)
    except StoreError as error:
        return error
    except FileNotFoundError:
        return JobError(problem)
    except OSError as error:
        return JobError(f"{problem} ({error})")
    return runtime.installed()
