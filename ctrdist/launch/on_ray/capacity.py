"""What a job needs of a cluster, what the cluster has, and how far it can autoscale."""

from dataclasses import dataclass

import ray

from ctrdist.base.console import Logger, discard
from ctrdist.base.hardware import cores
from ctrdist.config.job import Job
from ctrdist.errors import JobError
from ctrdist.launch.on_ray.cluster import Cluster
from ctrdist.launch.on_ray.nodes import live_nodes
from ctrdist.launch.on_ray.ray_internals import HEAD_RESOURCE, autoscaler_settings
from ctrdist.train import runtime

Amounts = dict[str, float]
"""Ray's resources, by name."""


@dataclass(frozen=True)
class Needs:
    workers: int
    """The fewest workers that the job can run on."""
    device: str
    threads: int
    each: dict[str, int]
    """Ray's resources for one worker."""
    embedded: bool = False

    def __str__(self) -> str:
        each = " and ".join(f"{count} {name}" for name, count in self.each.items())
        return f"{self.workers} worker{'s' * (self.workers > 1)} with {each} each"

    def room_in(self, *nodes: Amounts) -> int:
        return sum(
            min(int(node.get(name, 0) // count) for name, count in self.each.items())
            for node in nodes
        )

    def has_nodes(self) -> bool:
        return self.room_in(*(node["Resources"] for node in live_nodes())) >= self.workers

    def is_free(self) -> bool:
        return self.has_nodes() and self.room_in(ray.available_resources()) >= self.workers

    def waiting(self) -> str:
        total, free = ray.cluster_resources(), ray.available_resources()
        has = ", ".join(f"{free.get(n, 0):g} of {total.get(n, 0):g} {n}" for n in self.each)
        cause = "other jobs to end" if self.has_nodes() else "nodes"
        return f"Waiting for {cause}: the job needs {self}, and the cluster has {has} free."


def needs_of(job: Job, cluster: Cluster, runs: int = 1, log: Logger = discard) -> Needs:
    """Works out the job's needs. Fails only if the cluster is known never to meet them."""
    resources, (least, most) = job.resources, job.resources.worker_range
    now = [node["Resources"] for node in live_nodes()]
    largest = now if cluster.embedded else _largest_cluster(now)
    has_gpu = any(node.get("GPU") for node in [*now, *(largest or ())])
    device = ("cuda" if has_gpu else "cpu") if resources.device == "auto" else resources.device
    if resources.device == "auto" and not has_gpu and largest is None:
        log("The cluster has no GPU now, so this trains on CPU. See resources.device.")
    runtime.check_device(job, device)
    share = max(1, cores() // (most * runs)) if cluster.embedded else 1
    threads = resources.cpus_per_worker or share
    each = {"CPU": 1 if cluster.embedded else threads} | ({"GPU": 1} if device == "cuda" else {})
    needs = Needs(least, device, threads, each, cluster.embedded)
    if largest is not None and (room := max(needs.room_in(*largest), needs.room_in(*now))) < least:
        where = "this machine" if cluster.embedded else "the cluster"
        raise JobError(f"resources: the job needs {needs}, and {where} can hold at most {room}")
    return needs


def _largest_cluster(now: list[Amounts]) -> list[Amounts] | None:
    """The resources of each node when the cluster is fully scaled up, or None if unknown."""
    ask = ray.remote(num_cpus=0, resources={HEAD_RESOURCE: 0.001})(autoscaler_settings)
    try:
        settings = ray.get(ask.remote(ray.get_runtime_context().gcs_address), timeout=120)
    except ray.exceptions.RayError:
        return None
    if settings == {}:
        return now
    kinds = (settings or {}).get("available_node_types", {})
    nodes = [node for node in now if HEAD_RESOURCE in node]
    for name, kind in kinds.items():
        count = kind.get("max_workers", None if name != settings.get("head_node_type") else 0)
        if count is None or (count and "CPU" not in (kind.get("resources") or {})):
            return None
        nodes += [kind.get("resources")] * min(count, 2**16)
    return nodes if kinds else None
