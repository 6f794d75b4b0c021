"""A rank's own part of a stack: its weights, its lookup and its update."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor, nn

from ctrdist.config.job import Job
from ctrdist.features.layout import Layout
from ctrdist.tables import torchrec_internals
from ctrdist.tables.decay import Decay, Scales
from ctrdist.tables.memory import padded
from ctrdist.tables.slices import Part, TensorSlice
from ctrdist.tables.stacks import Stack

_OPTIMIZERS = {
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "sgd": EmbOptimType.EXACT_SGD,
    "adam": EmbOptimType.ADAM,
}
_LOCATIONS = {
    "fused": EmbeddingLocation.DEVICE,
    "fused_uvm_caching": EmbeddingLocation.MANAGED_CACHING,
}


def lr_factor(job: Job, width: int) -> float:
    """FBGEMM's row-wise Adagrad averages the squared gradient over a row's padding too, which makes
    its steps larger. This undoes that."""
    corrects = job.tables.optimizer == "rowwise_adagrad" and "padded_rate" not in job.legacy
    return (width / padded(width)) ** 0.5 if corrects else 1.0


class FusedKernel:
    """Shards in FBGEMM's table, whose optimizer is fused into its backward pass.

    It adds up the gradients that several ranks send for a row before it updates that row.
    """

    def __init__(self, job: Job, stack: Stack, decay: Decay, device: torch.device) -> None:
        self._job = job
        self._stack = stack
        self._decay = decay
        self._rank = dist.get_rank()
        place = (EmbeddingLocation.HOST, ComputeDevice.CPU)
        if device.type == "cuda":
            place = (_LOCATIONS[stack.kernel], ComputeDevice.CUDA)
        precision = SparseType(job.tables.dtype)
        self.module = SplitTableBatchedEmbeddingBagsCodegen(
            [(max(stack.sizes[self._rank], 1), stack.width, *place)],
            weights_precision=precision,
            cache_precision=precision,
            optimizer=_OPTIMIZERS[job.tables.optimizer],
            eps=1e-8,
            device=device,
        )
        self._offsets = torch.arange(0, dtype=torch.int32, device=device)
        self._lr = 0.0
        self._rows = self._output = torch.empty(0)
        self._looked_up_with = Scales()

    def start_step(self, number: int, lr: float) -> None:
        self._lr = lr * lr_factor(self._job, self._stack.table_width)
        if self._job.tables.optimizer == "adam":  # FBGEMM would count evaluation's lookups too
            torchrec_internals.set_step(self.module, number)

    def look_up(self, rows: Tensor) -> Tensor:
        """[rows] → [rows, width]: their true values (see `Decay`)."""
        self._rows = rows
        if not len(rows):
            return torch.empty(0, self._stack.width, device=rows.device)
        self._forward(self._decay.expected_scales)
        return self._decay.true_values(self._output.detach())

    def update(self, gradients: Tensor) -> None:
        """Takes the gradients of the last lookup."""
        if not len(gradients):
            return
        scales = self._decay.scales
        if scales != self._looked_up_with:  # the step before was skipped
            self._forward(scales)
        if scales.sums != 1:
            gradients = gradients * scales.sums**-0.5
        self._output.backward(gradients)

    def slices(self, with_optimizer: bool, layout: Layout) -> Iterator[TensorSlice]:
        optimizer, scales = self._job.tables.optimizer, self._decay.scales
        (weights,) = self.module.split_embedding_weights()
        moments: Sequence[Tensor] = ()
        if with_optimizer and optimizer != "sgd":
            (moments,) = self.module.split_optimizer_states()
        for table, shard, rows in self._stack.shards:
            if shard.rank != self._rank:
                continue
            name = Part.TABLES.tensor(table)
            shape = (layout.tables[table], padded(self._stack.table_width))
            weight = weights[rows].view(shard.rows, -1)
            yield TensorSlice(name, shape, weight, shard.row, shard.column, scale=scales.weights)
            for number, moment in enumerate(moments, 1):
                yield TensorSlice(
                    name.optimizer_state(optimizer, f"moment{number}"),
                    shape[: moment.dim()],  # a row-wise moment has no columns
                    moment[rows].view(shard.rows, -1),
                    shard.row,
                    shard.column,
                    scale=scales.sums,
                )

    def _forward(self, scales: Scales) -> None:
        """FBGEMM reads the learning rate here, and not in the backward pass."""
        self._looked_up_with = scales
        self.module.set_learning_rate(self._lr / scales.weights)
        count = len(self._rows)
        if len(self._offsets) <= count:
            self._offsets = torch.arange(2 * count, dtype=torch.int32, device=self._rows.device)
        self._output = self.module(self._rows, self._offsets[: count + 1])


class ReplicatedKernel:
    """Tables that every rank has whole, and that the dense optimizer updates."""

    def __init__(self, stack: Stack, device: torch.device) -> None:
        rank = dist.get_rank()
        self._shards = [stacked for stacked in stack.shards if stacked.shard.rank == rank]
        self._weights = torch.zeros(stack.sizes[rank], stack.width, device=device)
        self._rows = torch.empty(0)
        self.parameters = {
            table: nn.Parameter(self._weights[rows].view(shard.rows, -1))
            for table, shard, rows in self._shards
        }

    def look_up(self, rows: Tensor) -> Tensor:
        self._rows = rows
        return self._weights.index_select(0, rows)

    def update(self, gradients: Tensor) -> None:
        """Sets each parameter's `grad` to the sum of all ranks' gradients."""
        total = torch.zeros_like(self._weights).index_add_(0, self._rows, gradients)
        dist.all_reduce(total)
        for table, _, rows in self._shards:
            self.parameters[table].grad = total[rows].view_as(self.parameters[table])


Kernel = FusedKernel | ReplicatedKernel
