"""One flat buffer for all that a step adds up over the ranks, so that it takes one all-reduce."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_SUMS = 8
"""Room for the step's sums. It also keeps the gradients aligned for vector instructions."""


class Bucket:
    """Holds sums, the head's gradients and batch norm's statistics. Each `grad` is a view of it."""

    def __init__(self, parameters: Sequence[Tensor], statistics: Sequence[Tensor]) -> None:
        sizes = [sum(tensor.numel() for tensor in own) for own in (parameters, statistics)]
        self._flat = torch.zeros(_SUMS + sum(sizes), device=parameters[0].device)
        self.sums, self.gradients, self._statistics = self._flat.split([_SUMS, *sizes])
        self.each_sum = self.sums.unbind()
        self.statistics = _views(self._statistics, statistics)
        self._grads, self._live = _views(self.gradients, parameters), list(statistics)
        pairs = list(zip(parameters, self._grads, strict=True))
        self._not_fp32 = [(p, view) for p, view in pairs if p.dtype != view.dtype]
        for parameter, view in pairs:
            parameter.grad = view.to(parameter.dtype)

    def cast_gradients(self) -> None:
        """Fills the `grad` of any parameter of a user's head that is not in fp32."""
        for parameter, view in self._not_fp32:
            parameter.grad = view.to(parameter.dtype)

    def start_all_reduce(
        self, sums: Sequence[Tensor], gradients: Sequence[Tensor], share: float
    ) -> Any:
        """Returns the work to wait for, or None on one rank.

        `share` is this rank's fraction of the batch's rows, which weights its statistics.
        """
        targets = [*self.each_sum[: len(sums)], *self._grads, *self.statistics]
        torch._foreach_copy_(targets, [*sums, *(g.contiguous() for g in gradients), *self._live])
        if dist.get_world_size() == 1:
            return None
        if self._live:
            self._statistics.mul_(share)
        return dist.all_reduce(self._flat, async_op=True)


def _views(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([tensor.numel() for tensor in like]) if like else ()
    return [part.view_as(tensor) for part, tensor in zip(parts, like, strict=True)]
