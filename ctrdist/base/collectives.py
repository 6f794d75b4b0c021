"""Python values that travel between ranks."""

from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def all_gathered(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """Each rank's `value`, in rank order. Every rank must call this."""
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values
