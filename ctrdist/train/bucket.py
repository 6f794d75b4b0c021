"""One flat buffer for all that a step adds up over the ranks, so that it takes one all-reduce."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ctrdist.train.gradients import Gradients
from ctrdist.train.totals import BatchSums

_SUMS = 8
"""Room for the step's sums. It also keeps the gradients aligned for vector instructions."""


class Bucket:
    """Holds sums, the head's gradients, and the changes to its buffers, such as batch norm's
    statistics. Each `grad` is a view of it."""

    def __init__(self, parameters: Sequence[Tensor], buffers: Sequence[Tensor], tasks: int) -> None:
        sizes = [_SUMS, _numel(parameters), _numel(buffers), 2 * tasks]
        self._flat = torch.zeros(sum(sizes), device=parameters[0].device)
        self.flat_sums, self.gradients, self._all_changes, offset_sums = self._flat.split(sizes)
        self.sums = BatchSums(*self.flat_sums[: len(BatchSums._fields)].unbind())
        self.offset_sums = offset_sums.view(2, tasks)
        """See `usual_offset.newton_sums`."""
        self._buffers = list(buffers)
        self._changes = _views(self._all_changes, buffers)
        self._before: list[Tensor] = []
        self._origins: list[Tensor] = []
        self._grads = _views(self.gradients, parameters)
        pairs = list(zip(parameters, self._grads, strict=True))
        self._not_fp32 = [(p, view) for p, view in pairs if p.dtype != view.dtype]
        for parameter, view in pairs:
            parameter.grad = view.to(parameter.dtype)

    def cast_gradients(self) -> None:
        """Fills the `grad` of any parameter of a user's head that is not in fp32."""
        for parameter, view in self._not_fp32:
            parameter.grad = view.to(parameter.dtype)

    def remember_buffers(self) -> None:
        """Call this before the forward pass, which may change them."""
        self._before = [buffer.clone() for buffer in self._buffers]

    def start_all_reduce(self, gradients: Gradients, share: float) -> dist.Work | None:
        """Returns the work to wait for, or None on one rank.

        `share` is this rank's fraction of the batch's rows, which weights its buffers' changes.
        """
        dense = (gradient.contiguous() for gradient in gradients.dense)
        torch._foreach_copy_([*self.sums, *self._grads], [*gradients.sums, *dense])
        if gradients.offset_sums is not None:
            self.offset_sums.copy_(gradients.offset_sums)
        if dist.get_world_size() == 1:
            return None
        if self._buffers:
            self._weigh_changes(share)
        return dist.all_reduce(self._flat, async_op=True)

    def settle_buffers(self, is_finite: Tensor) -> None:
        """Gives each buffer its mean over the ranks, or its old value if the batch is skipped."""
        means = self._buffers
        if dist.get_world_size() > 1:
            pairs = zip(self._origins, self._changes, strict=True)
            means = [origin + change for origin, change in pairs]
        for buffer, mean, before in zip(self._buffers, means, self._before, strict=True):
            buffer.copy_(torch.where(is_finite, mean, before))

    @torch.no_grad()
    def _weigh_changes(self, share: float) -> None:
        """The ranks average changes, because averaging the values would round a constant."""
        # An infinite value, as in a mask, is measured from 0: its distance from itself is NaN.
        self._origins = [before.nan_to_num(nan=0, posinf=0, neginf=0) for before in self._before]
        if not share:  # 0 times an infinite value is NaN too
            self._all_changes.zero_()
            return
        for buffer, origin, change in zip(self._buffers, self._origins, self._changes, strict=True):
            torch.sub(buffer, origin, out=change)
        self._all_changes.mul_(share)


def _numel(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _views(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([tensor.numel() for tensor in like]) if like else ()
    return [part.view_as(tensor) for part, tensor in zip(parts, like, strict=True)]
