"""One step of training, the same on CPU and CUDA and for any number of workers."""

import socket
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ctrdist.config.job import Job
from ctrdist.features.layout import Layout
from ctrdist.model.network import Network
from ctrdist.model.positions import Jagged
from ctrdist.train import runtime
from ctrdist.train.clock import Clock
from ctrdist.train.feed import DeviceBatch
from ctrdist.train.optimizers import dense_optimizer, masked_step
from ctrdist.train.shard import Part, Shard, replicated_shard
from ctrdist.train.tables import ShardedTables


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
    ) -> None:
        runtime.check_own_card(device, f"the node {node}")
        self.job, self.device, self.clock = job, device, Clock(device)
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        bf16 = torch.tensor(float(runtime.uses_bf16(job, device)), device=device)
        dist.all_reduce(bf16, dist.ReduceOp.MIN)
        self.bf16, self.compiled = bool(bf16), runtime.compiles(job, rows, device)
        self.network = Network(job, layout, label_mean).to(device)
        self.tables = ShardedTables(
            job, layout, self.network.widths, device, self.bf16, node, gpu_bytes
        )
        self.optimizer = dense_optimizer(job, self.network, self.tables.replicated.values())
        self.totals = torch.zeros(4, dtype=torch.float64, device=device)
        """[loss, weight] summed since the last log line, then the run's [trained, skipped] rows."""
        self.last_inputs: tuple[Tensor, dict[str, Tensor]] | None = None
        self._task_weights = torch.tensor([o.weight for o in job.objectives], device=device)
        self._parameters = [p for p in self.network.parameters() if p.requires_grad]
        self._running_stats = [b for b in self.network.buffers() if b.is_floating_point()]
        cuda = device.type == "cuda"
        self._generator = (
            torch.cuda.default_generators[device.index] if cuda else torch.default_generator
        )
        # To skip a non-finite batch, the host would have to wait for the GPU, so on CUDA the update
        # is masked instead. Fused Adam can't be masked: its momentum moves an embedding even when
        # the gradient is zero.
        self._masked = self.tables.machines.device == "cuda" and job.tables.optimizer != "adam"
        self._fast_loss = runtime.compiled(self._loss, device) if self.compiled else self._loss

    def step(self, batch: DeviceBatch, number: int, batch_rows: int, lr_scale: float = 1) -> None:
        """Runs step `number`, counted from 0. `batch_rows` is the global batch's row count."""
        self.tables.set_lr_scale(lr_scale)
        self.tables.set_steps_taken(number)
        self._generator.manual_seed(hash((self.job.train.seed, number, self.rank)))
        looked_up = self._look_up(batch)
        statistics = [statistic.clone() for statistic in self._running_stats]
        sums, dense, sparse = self._gradients(batch, looked_up, batch_rows)
        self.clock.lap("dense")
        sums, dense, averaged = self._all_reduce(sums, dense, len(batch.labels) / batch_rows)
        norm = (torch.nn.utils.get_total_norm(dense).square() + sums[3] / self.world**2).sqrt()
        is_finite = (norm + sums[0]).isfinite()
        for live, new, old in zip(self._running_stats, averaged, statistics, strict=True):
            live.copy_(torch.where(is_finite, new, old))
        self.totals[:3] += torch.where(is_finite, sums[:3], 0)
        self.totals[3] += ~is_finite * sums[2]
        self.clock.lap("exchange")
        if self._masked:
            sparse = [torch.where(is_finite, gradient, 0) for gradient in sparse]
        elif not is_finite:
            return
        if limit := self.job.train.clip_norm:
            torch._foreach_mul_(dense + sparse, torch.where(norm > limit, limit / norm, 1))
        self.tables.update(looked_up, dict(zip(looked_up, sparse, strict=True)), is_finite)
        self.clock.lap("lookup")
        for parameter, gradient in zip(self._parameters, dense, strict=True):
            parameter.grad = gradient.contiguous()
        for group in self.optimizer.param_groups:
            group["lr"] = group["full_lr"] * lr_scale
        if self._masked:
            masked_step(self.optimizer, is_finite)
        else:
            self.optimizer.step()
        self.clock.lap("dense")

    @torch.no_grad()
    def logits(self, batch: DeviceBatch) -> Tensor:
        """[rows, tasks], in fp32, for this worker's rows without their padding."""
        looked_up, logits = self.tables.decay.true_values(self._look_up(batch)), batch.labels
        if len(batch.labels):
            self.network.eval()
            logits = self.network(batch.dense_features, self._head_inputs(batch, looked_up))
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

    def _look_up(self, batch: DeviceBatch) -> dict[str, Tensor]:
        pending = self.tables.look_up(batch.contexts, batch.ids)
        self.clock.lap("lookup")
        looked_up = self.tables.in_groups(pending, batch.bag_counts)
        self.clock.lap("exchange")
        return looked_up

    def _head_inputs(self, batch: DeviceBatch, looked_up: dict[str, Tensor]) -> dict[str, Tensor]:
        """Drops the padding rows, and pools the histories.

        Their shapes change with every batch, so that is done here, outside the compiled loss.
        """
        layout, real = self.tables.layout, len(batch.labels)
        padded = [group for group in layout.groups if len(looked_up[group]) > real]
        groups = looked_up | {group: looked_up[group][:real] for group in padded}
        each = zip(layout.histories, batch.history_lengths, strict=True)
        positions = [Jagged(lengths, batch.bag_counts[h.lookups[0]]) for h, lengths in each]
        return self.network.inputs.pool_histories(groups, positions) if positions else groups

    def _loss(
        self,
        labels: Tensor,
        weights: Tensor | None,
        dense_features: Tensor,
        vectors: dict[str, Tensor],
    ) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, self.bf16):
            logits = self.network(dense_features, vectors)
        if self.job.tasks:  # a missing label is NaN
            losses = self.network.losses(logits, labels.nan_to_num())
            losses = torch.where(labels.isnan(), 0, losses) * self._task_weights
        else:
            losses = self.network.losses(logits, labels)
        return (losses if weights is None else losses * weights[:, None]).sum()

    def _gradients(
        self, batch: DeviceBatch, looked_up: dict[str, Tensor], batch_rows: int
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Returns four sums, the head's gradients and the looked-up embeddings' gradients.

        The backward pass stops at the embeddings, because a fused table is updated as soon as a
        gradient reaches it. The sums are the loss, the row weights, the row count and, for
        clipping, the squared norm of the embeddings' gradients.
        """
        real = len(batch.labels)
        values = self.tables.decay.true_values({g: x.detach() for g, x in looked_up.items()})
        leaves = [part.requires_grad_() for part in values.values()]
        wanted = [*self._parameters, *leaves]
        sums = torch.zeros(4, device=self.device)
        if real:
            padded = real < len(leaves[0])
            with torch.autocast(self.device.type, torch.bfloat16, self.bf16):
                vectors = self._head_inputs(batch, values)
            inputs = batch.dense_features, vectors
            # The loss is compiled for one shape: this rank's rows of a full batch, which may be
            # fewer than other ranks have. Only an epoch's short last batch runs eagerly.
            usual_shape = not padded or batch_rows == self.job.train.batch_size
            if self.compiled:
                torch.compiler.cudagraph_mark_step_begin()
            loss = (self._fast_loss if usual_shape else self._loss)(
                batch.labels, batch.weights, *inputs
            )
            sums[0] = loss.detach()
            sums[1:3].fill_(real)  # assigning a Python number to one element waits for the GPU
            if batch.weights is not None:
                sums[1] = batch.weights.sum()
            scaled = loss * (self.world / batch_rows)
            gradients = list(torch.autograd.grad(scaled, wanted, materialize_grads=True))
            self.last_inputs = inputs
        else:
            gradients = [torch.zeros_like(tensor) for tensor in wanted]
        dense = gradients[: -len(leaves)]
        sparse = [gradient.contiguous() for gradient in gradients[-len(leaves) :]]
        if self.job.train.clip_norm:
            sums[3] = torch.nn.utils.get_total_norm(sparse).square()
        return sums, dense, sparse

    def _all_reduce(
        self, sums: Tensor, dense: list[Tensor], share: float
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """One all-reduce adds up the sums, and averages the gradients and batch norm statistics.

        `share` is this rank's fraction of the batch's rows, which weights its statistics.
        """
        if self.world == 1:
            return sums, [gradient.contiguous() for gradient in dense], self._running_stats
        parts = [sums, *dense, *(statistic * share for statistic in self._running_stats)]
        flat = torch.cat([part.flatten() for part in parts])
        flat[len(sums) : len(sums) + sum(gradient.numel() for gradient in dense)] /= self.world
        dist.all_reduce(flat)
        pieces = flat.split([part.numel() for part in parts])
        sums, *rest = (piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True))
        return sums, rest[: len(dense)], rest[len(dense) :]
