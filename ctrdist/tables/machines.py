"""The hardware that a plan is made for: how workers share nodes, and how much memory each has."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ctrdist.base.hardware import node_memory


@dataclass(frozen=True)
class Machines:
    device: str
    world: int
    per_node: int
    device_bytes: int
    """The memory of one GPU."""
    host_bytes: int
    """One worker's share of its node's memory."""


@dataclass(frozen=True)
class Worker:
    node: str
    gpu_bytes: int
    """The GPU's memory, or 0 if the planner is to treat this worker as a CPU."""
    node_bytes: int


def this_worker(node: str, device: torch.device, gpu_bytes: int | None = None) -> Worker:
    """`gpu_bytes` overrides the GPU's real memory, and makes a CPU count as a GPU."""
    if gpu_bytes is None:
        cuda = device.type == "cuda"
        gpu_bytes = torch.cuda.get_device_properties(device).total_memory if cuda else 0
    return Worker(node, gpu_bytes, node_memory())


def machines_of(workers: Sequence[Worker]) -> Machines:
    """Summarises the workers, given in rank order. Assumes that all have the smallest's memory."""
    workers_on = Counter(worker.node for worker in workers)
    runs = [len(list(run)) for _, run in itertools.groupby(worker.node for worker in workers)]
    # TorchRec assumes that every node holds the same number of consecutive ranks.
    per_node = runs[0] if len(set(runs)) == 1 else 1
    gpu_bytes = min(worker.gpu_bytes for worker in workers)
    host_bytes = min(worker.node_bytes // workers_on[worker.node] for worker in workers)
    return Machines("cuda" if gpu_bytes else "cpu", len(workers), per_node, gpu_bytes, host_bytes)
