"""What a job needs of a cluster, what the cluster has, and how far it can autoscale."""

from collections.abc import Iterable
from dataclasses import dataclass

import ray

from ctrdist.base.console import Logger, discard
from ctrdist.base.hardware import cores
from ctrdist.config.job import Job
from ctrdist.errors import JobError
from ctrdist.launch.on_ray import private
from ctrdist.launch.on_ray.cluster import Cluster
from ctrdist.launch.on_ray.nodes import Amounts, Node, live_nodes, on_node
from ctrdist.train import runtime

_MOST_NODES_COUNTED = 2**16
"""An autoscaler's limit may be huge, to mean that there is none."""


@dataclass(frozen=True)
class Needs:
    workers: int
    """The fewest workers that the job can run on."""
    device: str
    threads: int
    per_worker: dict[str, int]
    """Ray's resources for one worker."""

    def __str__(self) -> str:
        workers = "1 worker" if self.workers == 1 else f"{self.workers} workers"
        amounts = " and ".join(f"{count} {name}" for name, count in self.per_worker.items())
        return f"{workers} with {amounts} each"

    def room_in(self, nodes: Iterable[Amounts]) -> int:
        """How many workers fit on these nodes."""
        return sum(
            min(int(node.get(name, 0) // count) for name, count in self.per_worker.items())
            for node in nodes
        )

    def has_nodes(self) -> bool:
        return self.room_in(node.resources for node in live_nodes()) >= self.workers

    def is_free(self) -> bool:
        return self.has_nodes() and self.room_in([ray.available_resources()]) >= self.workers

    def waiting(self) -> str:
        total = ray.cluster_resources()
        free = ray.available_resources()
        amounts = ", ".join(
            f"{free.get(name, 0):g} of {total.get(name, 0):g} {name}" for name in self.per_worker
        )
        cause = "other jobs to end" if self.has_nodes() else "nodes"
        return f"Waiting for {cause}: the job needs {self}, and the cluster has {amounts} free."


def needs_of(job: Job, cluster: Cluster, runs: int = 1, log: Logger = discard) -> Needs:
    """Works out the job's needs. Fails only if the cluster is known never to meet them."""
    nodes = live_nodes()
    present = [node.resources for node in nodes]
    largest = present if cluster.embedded else _largest_cluster(nodes)

    device: str = job.resources.device
    if device == "auto":
        has_gpu = any(node.get("GPU") for node in present + (largest or []))
        device = "cuda" if has_gpu else "cpu"
        if not has_gpu and largest is None:
            log("The cluster has no GPU now, so this trains on CPU. See resources.device.")
    runtime.check_device(job, device)

    least, most = job.resources.worker_range
    if cluster.embedded:  # it counts one CPU for each worker, and they share the cores
        threads = job.resources.cpus_per_worker or max(1, cores() // (most * runs))
        per_worker = {"CPU": 1}
    else:
        threads = job.resources.cpus_per_worker or 1
        per_worker = {"CPU": threads}
    if device == "cuda":
        per_worker["GPU"] = 1
    needs = Needs(least, device, threads, per_worker)

    if largest is not None:
        room = max(needs.room_in(largest), needs.room_in(present))
        if room < least:
            where = "this machine" if cluster.embedded else "the cluster"
            raise JobError(f"resources: the job needs {needs}, and {where} can hold at most {room}")
    return needs


def _largest_cluster(nodes: list[Node]) -> list[Amounts] | None:
    """The resources of each node when the cluster is fully scaled up, or None if unknown."""
    head = next((node for node in nodes if private.HEAD_RESOURCE in node.resources), None)
    if head is None:
        return None
    ask = ray.remote(num_cpus=0, scheduling_strategy=on_node(head.id))(private.autoscaler_settings)
    try:
        settings = ray.get(ask.remote(ray.get_runtime_context().gcs_address), timeout=120)
    except ray.exceptions.RayError:
        return None
    if settings == {}:
        return [node.resources for node in nodes]
    if settings is None or not settings.get("available_node_types"):
        return None
    largest = [head.resources]
    for name, node_type in settings["available_node_types"].items():
        is_head = name == settings.get("head_node_type")
        count = node_type.get("max_workers", 0 if is_head else None)
        resources = node_type.get("resources") or {}
        if count is None or (count > 0 and "CPU" not in resources):
            return None
        largest += [resources] * min(count, _MOST_NODES_COUNTED)
    return largest
