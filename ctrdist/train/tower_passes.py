"""The forward and backward pass of a retrieval model over one rank's rows."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ctrdist.config.job import Job
from ctrdist.config.model import RetrievalModel
from ctrdist.loading.packing import Packing
from ctrdist.model.towers import Towers
from ctrdist.objectives.retrieval import Candidates, sampled_softmax_losses
from ctrdist.tables.exchange import Groups
from ctrdist.train import runtime
from ctrdist.train.feed import DeviceBatch
from ctrdist.train.gradients import Passed, Passes


class _TowerInputs(NamedTuple):
    dense_features: Tensor
    looked_up: Groups
    packing: Packing | None
    candidates: Candidates
    weights: Tensor | None


class TowerPasses(Passes):
    def __init__(
        self, job: Job, towers: Towers, bf16: bool, compiled: bool, epoch_steps: int
    ) -> None:
        super().__init__(job, towers, bf16, compiled, epoch_steps)
        assert isinstance(job.model, RetrievalModel)
        self._towers = towers
        self._temperature = job.model.temperature
        self._fast_passes: Callable[..., Passed] = self._passes
        if compiled:  # the numbers of events and of distinct candidates change with every batch
            self._fast_passes = runtime.compiled(self._passes, self._device, any_rows=True)

    def _run(
        self,
        wanted: list[Tensor],
        scale: Tensor,
        batch: DeviceBatch,
        looked_up: Groups,
        batch_rows: int,
    ) -> Passed:
        assert batch.candidates
        inputs = _TowerInputs(
            batch.dense_features, looked_up, batch.packing, batch.candidates, batch.weights
        )
        is_full = batch_rows == self._batch_size  # a short one may have a size of 1, and recompile
        return (self._fast_passes if is_full else self._passes)(wanted, scale, inputs)

    def _passes(self, wanted: list[Tensor], scale: Tensor, inputs: _TowerInputs) -> Passed:
        with torch.autocast(self._device.type, torch.bfloat16, self._bf16):
            users = self._towers.users(inputs.dense_features, inputs.looked_up, inputs.packing)
            items = self._towers.items(inputs.candidates.dense, inputs.looked_up)
        losses = sampled_softmax_losses(users, items / self._temperature, inputs.candidates)
        loss = (losses if inputs.weights is None else losses * inputs.weights).sum()
        total = loss.detach()
        return total, None, torch.autograd.grad(loss, wanted, scale, materialize_grads=True)
