"""The cluster's nodes. Readers import this, so it must not import torch, which takes seconds."""

from typing import Any

import ray


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]
