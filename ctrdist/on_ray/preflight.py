"""Checks of every node, made before the job takes any of the cluster."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ctrdist import storage
from ctrdist.config.job import Job
from ctrdist.errors import JobError, RunError
from ctrdist.on_ray.cluster import Cluster, cores
from ctrdist.train import runtime

_ANSWER_SECONDS = 25


@dataclass(frozen=True)
class Needs:
    workers: int
    """The least that the job can run on."""
    device: str
    threads: int
    each: dict[str, int]
    """Ray's resources for one worker."""

    def __str__(self) -> str:
        each = " and ".join(f"{count} {name}" for name, count in self.each.items())
        return f"{self.workers} worker{'s' * (self.workers > 1)} with {each} each"

    def room_in(self, resources: dict[str, float]) -> int:
        return min(int(resources.get(name, 0) // count) for name, count in self.each.items())

    def waiting(self) -> str:
        total, free = ray.cluster_resources(), ray.available_resources()
        has = ", ".join(f"{free.get(n, 0):g} of {total.get(n, 0):g} {n}" for n in self.each)
        return f"Waiting for {self} to start; the cluster has {has} free."


def needs_of(job: Job, cluster: Cluster, runs: int = 1) -> Needs:
    """Refuses what neither the cluster nor its autoscaler can give."""
    resources, (least, most) = job.resources, job.resources.worker_range
    limit = ray._private.state.state.get_max_resources_from_cluster_config()  # None if it is fixed
    has_gpu = (limit or ray.cluster_resources()).get("GPU", 0) > 0
    device = ("cuda" if has_gpu else "cpu") if resources.device == "auto" else resources.device
    runtime.check_device(job, device)
    share = max(1, cores() // (most * runs)) if cluster.embedded else 1
    threads = resources.cpus_per_worker or share
    each = {"CPU": 1 if cluster.embedded else threads} | ({"GPU": 1} if device == "cuda" else {})
    needs = Needs(least, device, threads, each)
    room = needs.room_in(limit) if limit else sum(needs.room_in(n["Resources"]) for n in _nodes())
    if room < least:
        where = "this machine" if cluster.embedded else "the cluster"
        raise JobError(f"resources: the job needs {needs}, and {where} can hold at most {room}")
    return needs


def check_nodes(job: Job, files: Sequence[str], needs: Needs | None) -> None:
    """Whether each node can read these files and write to the run, and can train if it may."""
    folders = [job.run_dir, *filter(None, [job.data.prepared_dir])]
    marks = [f"{folder}/.check-{uuid.uuid4().hex}" for folder in folders]
    try:
        for mark in marks:
            storage.write(mark, b"", durable=False)
        visit = ray.remote(num_cpus=0, max_retries=0)(_visit)
        visits = {
            visit.options(scheduling_strategy=NodeAffinitySchedulingStrategy(n["NodeID"], False))
            .remote(marks, files): n
            for n in _nodes()
        }  # fmt: skip
        _, late = ray.wait(list(visits), num_returns=len(visits), timeout=_ANSWER_SECONDS)
        for reference, node in visits.items():
            _judge(node, None if reference in late else reference, needs)
    finally:
        for mark in marks:
            storage.remove(mark)


def _judge(node: dict[str, Any], reference: Any, needs: Needs | None) -> None:
    name = f"the node {node['NodeManagerAddress']}"
    if reference is None:
        raise RunError(f"{name} did not answer in {_ANSWER_SECONDS} s; can it reach the storage?")
    try:
        versions, problem = ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise RunError(f"{name} can't run ctrdist: {str(error).splitlines()[-1]}") from None
    except ray.exceptions.RayError:  # it has gone since, as spot nodes do
        return
    if problem:
        raise JobError(f"{name} {problem}; use a disk that all nodes mount, or S3")
    if needs and needs.room_in(node["Resources"]):
        runtime.check_versions(versions, needs.device, name)


def _visit(marks: Sequence[str], files: Sequence[str]) -> tuple[dict[str, str | None], str | None]:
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
            with storage.open_file(uri) as file:
                file.read(1)
    except OSError as error:
        return {}, doing if isinstance(error, FileNotFoundError) else f"{doing} ({error})"
    return runtime.installed(), None


def _nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]
