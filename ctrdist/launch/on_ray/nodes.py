"""The cluster's nodes. Readers import this, so it must not import torch, which takes seconds."""

from dataclasses import dataclass

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

Amounts = dict[str, float]
"""Ray's resources, by name."""


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    resources: Amounts

    @property
    def cpus(self) -> float:
        return self.resources.get("CPU", 0)


def live_nodes() -> list[Node]:
    return [
        Node(node["NodeID"], node["NodeManagerAddress"], node["Resources"])
        for node in ray.nodes()
        if node["Alive"]
    ]


def on_node(node_id: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node_id, soft=False)


def on_this_node() -> NodeAffinitySchedulingStrategy:
    return on_node(ray.get_runtime_context().get_node_id())


def preferably_on(node_id: str) -> NodeAffinitySchedulingStrategy:
    """If that node is gone, Ray takes another."""
    return NodeAffinitySchedulingStrategy(node_id, soft=True)
