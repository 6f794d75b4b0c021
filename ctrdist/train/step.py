"""One step of training, the same on CPU and CUDA and for any number of workers."""

import functools
import math
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ctrdist.base.clock import Clock
from ctrdist.config.job import Job
from ctrdist.features.layout import Layout
from ctrdist.metrics.pending import with_expected_labels
from ctrdist.model import usual_offset
from ctrdist.model.inputs import Pooled
from ctrdist.model.network import Network
from ctrdist.model.positions import Jagged
from ctrdist.tables.exchange import Groups
from ctrdist.tables.shard import Part, Shard, replicated_shard
from ctrdist.tables.sharded import ShardedTables
from ctrdist.train import runtime
from ctrdist.train.bucket import Bucket
from ctrdist.train.feed import DeviceBatch
from ctrdist.train.optimizers import dense_optimizer, dense_step


class _Gradients(NamedTuple):
    """This rank's part of a batch."""

    sums: list[Tensor]
    """Those of `totals`, and the squared norm of `sparse`."""
    dense: list[Tensor]
    sparse: Groups
    offset_sums: Tensor | None


class Trainer:
    """Holds a worker's state. Every worker must make the same calls, in the same order.

    `rows` is the number of rows that the whole run trains on. Workers with the same `node` share
    a machine. With `gpu_bytes`, the worker plans and steps as on a GPU with that much memory,
    whatever its `device`.
    """

    def __init__(
        self,
        job: Job,
        layout: Layout,
        device: torch.device,
        label_mean: float | Sequence[float] = 0.5,
        rows: int = 0,
        node: str = socket.gethostname(),
        gpu_bytes: int | None = None,
        label_deviation: Sequence[float] = (),
    ) -> None:
        runtime.check_own_card(device, f"the node {node}")
        self.job, self.device, self.clock = job, device, Clock(device)
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        bf16 = torch.tensor(float(runtime.uses_bf16(job, device)), device=device)
        dist.all_reduce(bf16, dist.ReduceOp.MIN)
        self.bf16, self.compiled = bool(bf16), runtime.compiles(job, rows, device)
        self.network = Network(job, layout, label_mean, label_deviation).to(device)
        self.tables = ShardedTables(
            job, layout, self.network.widths, device, self.bf16, node, gpu_bytes, self.compiled
        )
        self.optimizer = dense_optimizer(job, self.network, self.tables.replicated.values())
        self.totals = torch.zeros(4, dtype=torch.float64, device=device)
        """[loss, weight] summed since the last log line, then the run's [trained, skipped] rows."""
        self.last_inputs: tuple[Tensor, Pooled] | None = None
        self._task_weights = torch.tensor([o.weight for o in job.all_tasks], device=device)
        is_funnel = any(objective.after is not None for objective in job.all_tasks)
        self._fills_pending = is_funnel and "dropped_pending" not in job.legacy
        self._parameters = [p for p in self.network.parameters() if p.requires_grad]
        the_same_on_all_ranks = self.network.usual_offset, self.network.label_moments
        buffers = [
            buffer
            for buffer in self.network.buffers()
            if buffer.is_floating_point() and all(buffer is not x for x in the_same_on_all_ranks)
        ]
        self._bucket = Bucket(self._parameters, buffers, len(job.all_tasks))
        self._largest_offset_changes = usual_offset.largest_changes(job.all_tasks).to(device)
        # Turning a Python number into a tensor on a GPU takes a kernel or a wait, so they are kept.
        self._constant = functools.cache(lambda x: torch.full((), float(x), device=device))
        self._zero, self._if_finite = self._constant(0), torch.arange(4, device=device) < 3
        cuda = device.type == "cuda"
        self._generator = (
            torch.cuda.default_generators[device.index] if cuda else torch.default_generator
        )
        # To skip a non-finite batch, the host would have to wait for the GPU, so on CUDA the update
        # is masked instead. Fused Adam can't be masked: its momentum moves an embedding even when
        # the gradient is zero.
        self._masked = self.tables.machines.device == "cuda" and job.tables.optimizer != "adam"
        self._fast_passes = (
            runtime.compiled(self._passes, device) if self.compiled else self._passes
        )

    def step(self, batch: DeviceBatch, number: int, batch_rows: int, lr_scale: float = 1) -> None:
        """Runs step `number`, counted from 0. `batch_rows` is the global batch's row count."""
        self.tables.set_lr_scale(lr_scale)
        self.tables.set_steps_taken(number)
        self._generator.manual_seed(hash((self.job.train.seed, number, self.rank)))
        looked_up = self.tables.look_up(batch.ids, self.clock)
        self._bucket.remember_buffers()
        sums, dense, sparse, offset_sums = self._gradients(batch, looked_up, batch_rows)
        self.clock.lap("dense")
        share = len(batch.labels) / batch_rows
        reducing = self._bucket.start_all_reduce(sums, dense, offset_sums, share)
        self.tables.send_gradients(sparse)
        if reducing:
            reducing.wait()
        self.clock.lap("exchange")
        loss, _, _, _, sparse_square, *_ = self._bucket.each_sum
        square = torch.dot(self._bucket.gradients, self._bucket.gradients) + sparse_square
        is_finite = square + loss.abs() < math.inf
        self._bucket.settle_buffers(is_finite)
        self._move_usual_offset(number, batch_rows, is_finite)
        self.totals += torch.where(is_finite == self._if_finite, self._bucket.sums[:4], self._zero)
        if self._masked or is_finite:
            self._update(square, is_finite, lr_scale)
        else:
            self.tables.drop_gradients()

    def _move_usual_offset(self, number: int, batch_rows: int, is_finite: Tensor) -> None:
        if self.network.usual_offset is None:
            return
        sums, largest = self._bucket.offset_sums, self._largest_offset_changes
        change = usual_offset.change(sums, largest, number, batch_rows / self.job.train.batch_size)
        self.network.usual_offset.add_(torch.where(is_finite, change, self._zero))

    def _update(self, square: Tensor, is_finite: Tensor, lr_scale: float) -> None:
        """`square` is the squared norm of all gradients."""
        if limit := self.job.train.clip_norm:
            self._bucket.gradients.mul_(factor := (limit / square.sqrt()).clamp(max=1))

        def adjust(gradient: Tensor) -> Tensor:
            gradient = gradient * factor if limit else gradient
            return torch.where(is_finite, gradient, self._zero) if self._masked else gradient

        self.tables.update(adjust, is_finite)
        self.clock.lap("lookup")
        self._bucket.cast_gradients()
        dense_step(self.optimizer, lr_scale, is_finite if self._masked else None)
        self.clock.lap("dense")

    @torch.no_grad()
    def logits(self, batch: DeviceBatch) -> Tensor:
        """[rows, tasks], in fp32, for this worker's rows without their padding."""
        looked_up, logits = self.tables.look_up(batch.ids, self.clock), batch.labels
        if len(batch.labels):
            self.network.eval()
            pooled = self._head_inputs(batch, looked_up)
            logits = self.network.joint(self.network.separate_logits(batch.dense_features, pooled))
        self.network.train()
        return logits

    def state(self) -> list[Shard]:
        """This worker's shards of the training state. Loading a checkpoint writes into them."""
        return self._state(self.tables.shards())

    def state_to_save(self) -> list[Shard]:
        """Like `state`, but read-only, so the GPU caches of host-memory tables stay filled."""
        return self._state(self.tables.shards(read_only=True))

    def _state(self, tables: list[Shard]) -> list[Shard]:
        weights = self.network.state_dict(keep_vars=True)
        named = {Part.NETWORK.tensor(name): value for name, value in weights.items()}
        found = [replicated_shard(name, tensor) for name, tensor in named.items()]
        named |= {
            Part.TABLES.tensor(name): weight for name, weight in self.tables.replicated.items()
        }
        for name, parameter in named.items():
            for key, tensor in self.optimizer.state.get(parameter, {}).items():
                found.append(
                    replicated_shard(name.optimizer_state(self.job.train.optimizer, key), tensor)
                )
        return [*found, *tables, replicated_shard(Part.TOTALS.tensor(), self.totals)]

    def _head_inputs(self, batch: DeviceBatch, looked_up: Groups) -> Pooled:
        """Drops the padding rows, and pools the histories.

        Their shapes change with every batch, so that is done here, outside the compiled loss.
        """
        layout, real = self.tables.layout, len(batch.labels)
        padded = [group for group in layout.groups if len(looked_up[group]) > real]
        groups = looked_up | {group: looked_up[group][:real] for group in padded}
        if not layout.histories:
            return Pooled(groups, {})
        each = zip(layout.histories, batch.history_lengths, strict=True)
        positions = [Jagged(lengths, batch.bag_counts[h.lookups[0]]) for h, lengths in each]
        with torch.autocast(self.device.type, torch.bfloat16, self.bf16 and self.network.training):
            return self.network.inputs.pool_histories(groups, positions)

    def _loss(
        self, labels: Tensor, weights: Tensor | None, dense_features: Tensor, pooled: Pooled
    ) -> tuple[Tensor, Tensor | None]:
        """The summed loss, and the network's `usual_offset_sums`."""
        with torch.autocast(self.device.type, torch.bfloat16, self.bf16):
            separate = self.network.separate_logits(dense_features, pooled)
        logits = self.network.joint(separate)
        if self._fills_pending:
            labels = with_expected_labels(self.network.tasks, labels, separate)
        is_missing = labels.isnan()
        losses = self.network.losses(logits, labels.masked_fill(is_missing, 0))
        losses = losses.masked_fill(is_missing, 0) * self._task_weights
        loss = (losses if weights is None else losses * weights[:, None]).sum()
        return loss, self.network.usual_offset_sums(separate, pooled, labels, weights)

    def _passes(
        self, wanted: list[Tensor], scale: Tensor, *inputs: Any
    ) -> tuple[Tensor, Tensor | None, Sequence[Tensor]]:
        """Forward and backward: what `_loss` gives, and the gradients of `scale` times the loss."""
        loss, offset_sums = self._loss(*inputs)
        # Nothing is computed after `grad`: where it breaks the graph, that would be another graph.
        total = loss.detach()
        return total, offset_sums, torch.autograd.grad(loss, wanted, scale, materialize_grads=True)

    def _gradients(self, batch: DeviceBatch, looked_up: Groups, batch_rows: int) -> _Gradients:
        """Returns sums, and the gradients of the head and of the embeddings, for this rank's part
        of the batch's mean loss.

        The backward pass stops at the embeddings, because a fused table is updated as soon as a
        gradient reaches it.
        """
        real, count = len(batch.labels), len(self._parameters)
        wanted = [*self._parameters, *(part.requires_grad_() for part in looked_up.values())]
        if real:
            inputs = self.last_inputs = batch.dense_features, self._head_inputs(batch, looked_up)
            # The passes are compiled for one shape: this rank's rows of a full batch, which may be
            # fewer than other ranks have. Only an epoch's short last batch runs eagerly.
            usual_shape = real == len(wanted[count]) or batch_rows == self.job.train.batch_size
            if self.compiled:
                torch.compiler.cudagraph_mark_step_begin()
            loss, offset_sums, gradients = (self._fast_passes if usual_shape else self._passes)(
                wanted, self._constant(1 / batch_rows), batch.labels, batch.weights, *inputs
            )
        else:
            loss, gradients = self._zero, [torch.zeros_like(tensor) for tensor in wanted]
            offset_sums = torch.zeros_like(self._bucket.offset_sums)
        rows = self._constant(real)
        sums = [loss.detach(), rows if batch.weights is None else batch.weights.sum(), rows, rows]
        sparse = [gradient.contiguous() for gradient in gradients[count:]]
        # An embedding's gradient can be NaN while the loss and the head's gradients are finite.
        sums.append(_squared_norm(sparse))
        by_group = dict(zip(looked_up, sparse, strict=True))
        return _Gradients(sums, list(gradients[:count]), by_group, offset_sums)


def _squared_norm(tensors: Sequence[Tensor]) -> Tensor:
    """A dot product reads each contiguous tensor once, and writes no copy of it."""
    first, *others = (torch.dot(tensor.view(-1), tensor.view(-1)) for tensor in tensors)
    return sum(others, first)
