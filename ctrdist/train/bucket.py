"""Flat buffers for all that a step adds up over the ranks."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ctrdist.tables.coding import Coding
from ctrdist.train.all_reduce import all_reduce_of
from ctrdist.train.gradients import Gradients
from ctrdist.train.totals import BatchSums


class Bucket:
    """Holds the head's gradients, of which each `grad` is a view. The step's sums and the changes
    to the head's buffers, such as batch norm's statistics, travel apart from them and in fp32."""

    def __init__(
        self, parameters: Sequence[Tensor], buffers: Sequence[Tensor], tasks: int, coding: Coding
    ) -> None:
        device = parameters[0].device
        self._all_reduce = all_reduce_of(_numel(parameters), coding, device)
        self.gradients = self._all_reduce.flat
        sizes = [len(BatchSums._fields), 1, _numel(buffers), 2 * tasks]
        self._exact = torch.zeros(sum(sizes), device=device)
        self.flat_sums, dense_square, self._all_changes, offset_sums = self._exact.split(sizes)
        self.sums = BatchSums(*self.flat_sums.unbind())
        self._dense_square = dense_square[0]
        """The sum of each rank's squared norm, which is known before the gradients' sum is."""
        self._summing: dist.Work | None = None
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

    def remember_buffers(self) -> None:
        """Call this before the forward pass, which may change them."""
        self._before = [buffer.clone() for buffer in self._buffers]

    def start_summing(self, gradients: Gradients, share: float) -> None:
        """`share` is this rank's fraction of the batch's rows. It weights its buffers' changes."""
        dense = (gradient.contiguous() for gradient in gradients.dense)
        torch._foreach_copy_([*self.sums, *self._grads], [*gradients.sums, *dense])
        if gradients.offset_sums is not None:
            self.offset_sums.copy_(gradients.offset_sums)
        self._dense_square.copy_(torch.dot(self.gradients, self.gradients))
        if dist.get_world_size() > 1:
            if self._buffers:
                self._weigh_changes(share)
            self._summing = dist.all_reduce(self._exact, async_op=True)
        self._all_reduce.start()

    def wait_for_sums(self) -> Tensor:
        """Whether the loss and all gradients are finite on every rank. The head's may be late."""
        self._all_reduce.go_on()
        if self._summing:
            self._summing.wait()
        return self._dense_square + self.sums.sparse_square + self.sums.loss.abs() < math.inf

    def wait_for_gradients(self) -> None:
        self._all_reduce.finish()

    def cast_gradients(self) -> None:
        """Fills the `grad` of any parameter of a user's head that is not in fp32."""
        for parameter, view in self._not_fp32:
            parameter.grad = view.to(parameter.dtype)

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
