"""One step of training, the same on CPU and CUDA and for any number of workers."""

import math
import socket
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ctrdist.base.clock import Clock
from ctrdist.config.job import Job
from ctrdist.features.layout import Layout
from ctrdist.loading.traffic import Traffic
from ctrdist.model import usual_offset
from ctrdist.model.network import Network
from ctrdist.model.towers import Towers, network_of
from ctrdist.tables.exchange import Groups
from ctrdist.tables.sharded import ShardedTables
from ctrdist.tables.slices import Part, TensorSlice, replicated_slice
from ctrdist.train import runtime
from ctrdist.train.bucket import Bucket
from ctrdist.train.feed import DeviceBatch
from ctrdist.train.gradients import HeadPasses
from ctrdist.train.optimizers import dense_optimizer, dense_step
from ctrdist.train.totals import Totals
from ctrdist.train.tower_passes import TowerPasses


class Trainer:
    """Holds a worker's state. Every worker must make the same calls, in the same order.

    `rows` is the number of rows that the whole run trains on. Workers with the same `node` share
    a machine. With `gpu_bytes`, the worker plans and steps as on a GPU with that much memory,
    whatever its `device`. Rank 0's `traffic` balances the tables.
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
        traffic: Traffic | None = None,
        epoch_steps: int | None = None,
    ) -> None:
        runtime.check_own_card(device, f"the node {node}")
        self.job = job
        self.device = device
        self.clock = Clock(device)
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        self.bf16 = _on_all_ranks(runtime.uses_bf16(job, device), device)
        self.compiled = runtime.compiles(job, rows, device)
        self.network = network_of(job, layout, label_mean, label_deviation).to(device)
        if epoch_steps is None:
            epoch_steps = max(math.ceil(rows / job.train.epochs / job.train.batch_size), 1)
        self.tables = ShardedTables(
            job, layout, self.network.widths, device, node, gpu_bytes, traffic, epoch_steps
        )
        self.optimizer = dense_optimizer(job, self.network, self.tables.replicated.values())
        how = (self.bf16, self.compiled, epoch_steps)
        self.passes = (
            TowerPasses(job, self.network, *how)
            if isinstance(self.network, Towers)
            else HeadPasses(job, layout, self.network, *how)
        )
        self.totals = Totals(device)
        self._bucket = Bucket(
            self.passes.parameters,
            _averaged_buffers(self.network),
            len(job.all_tasks),
            self.tables.codings.gradients,
        )
        self._largest_offset_changes = usual_offset.largest_changes(job.all_tasks).to(device)
        self._zero = torch.zeros((), device=device)
        self._generator = torch.default_generator
        if device.type == "cuda":
            self._generator = torch.cuda.default_generators[device.index]
        # To skip a non-finite batch, the host would have to wait for the GPU, so on CUDA the update
        # is masked instead. Fused Adam can't be masked: its momentum moves an embedding even when
        # the gradient is zero.
        self._masked = self.tables.machines.device == "cuda" and job.tables.optimizer != "adam"

    def step(self, batch: DeviceBatch, number: int, batch_rows: int, lr_scale: float = 1) -> None:
        """Runs step `number`, counted from 0. `batch_rows` is the global batch's row count, or
        with groups what so many of them have on average."""
        bucket, exchange = self._bucket, self.tables.exchange
        self.tables.start_step(number, lr_scale)
        self._generator.manual_seed(hash((self.job.train.seed, number, self.rank)))
        looked_up = exchange.look_up(batch.ids, self.clock)
        bucket.remember_buffers()
        gradients = self.passes.gradients(batch, looked_up, batch_rows)
        self.clock.lap("dense")

        share = 1 / self.world if batch.grouping else len(batch.labels) / batch_rows
        bucket.start_summing(gradients, share)
        exchange.send_gradients(gradients.sparse)
        is_finite = bucket.wait_for_sums()
        self.clock.lap("exchange")

        bucket.settle_buffers(is_finite)
        self._move_usual_offset(number, batch_rows, is_finite)
        self.totals.add(bucket.flat_sums, is_finite)
        if self._masked or is_finite:
            self._update(is_finite, lr_scale)
        else:
            exchange.apply_gradients(None, self.clock)
            bucket.wait_for_gradients()

    @torch.no_grad()
    def look_up(self, batch: DeviceBatch) -> Groups:
        """As in scoring. It is a collective, so a worker without rows calls it too."""
        return self.tables.exchange.look_up(batch.ids, self.clock)

    @torch.no_grad()
    def logits(self, batch: DeviceBatch) -> Tensor:
        """[rows, tasks]: a ranker's, in fp32, for this worker's rows."""
        assert isinstance(self.passes, HeadPasses)
        return self.passes.logits(batch, self.look_up(batch))

    def state(self) -> list[TensorSlice]:
        """This worker's slices of the training state. Loading a checkpoint writes into them."""
        return self._state(self.tables.slices())

    def state_to_save(self) -> list[TensorSlice]:
        """Like `state`, but read-only, so the GPU caches of host-memory tables stay filled."""
        return self._state(self.tables.slices(read_only=True))

    def _move_usual_offset(self, number: int, batch_rows: int, is_finite: Tensor) -> None:
        if self.network.usual_offset is None:
            return
        batch_share = batch_rows / self.job.train.batch_size
        change = usual_offset.change(
            self._bucket.offset_sums, self._largest_offset_changes, number, batch_share
        )
        self.network.usual_offset.add_(torch.where(is_finite, change, self._zero))

    def _update(self, is_finite: Tensor, lr_scale: float) -> None:
        """The tables are updated while the head's gradients travel, unless clipping needs those."""
        bucket = self._bucket
        clipping = None
        if limit := self.job.train.clip_norm:
            bucket.wait_for_gradients()
            squared_norm = torch.dot(bucket.gradients, bucket.gradients) + bucket.sums.sparse_square
            clipping = (limit / squared_norm.sqrt()).clamp(max=1)
            bucket.gradients.mul_(clipping)

        def adjust(gradient: Tensor) -> Tensor:
            if clipping is not None:
                gradient = gradient * clipping
            return torch.where(is_finite, gradient, self._zero) if self._masked else gradient

        self.tables.update(adjust, is_finite, self.clock)
        if clipping is None:
            bucket.wait_for_gradients()
        self.clock.lap("exchange")
        bucket.cast_gradients()
        dense_step(self.optimizer, lr_scale, is_finite if self._masked else None)
        self.clock.lap("dense")

    def _state(self, tables: list[TensorSlice]) -> list[TensorSlice]:
        weights = self.network.state_dict(keep_vars=True)
        network = {Part.NETWORK.tensor(name): tensor for name, tensor in weights.items()}
        replicated = {Part.TABLES.tensor(name): w for name, w in self.tables.replicated.items()}
        dense = dict(network)
        for name, parameter in (network | replicated).items():
            for key, tensor in self.optimizer.state.get(parameter, {}).items():
                dense[name.optimizer_state(self.job.train.optimizer, key)] = tensor
        return [
            *(replicated_slice(name, tensor) for name, tensor in dense.items()),
            *tables,
            replicated_slice(Part.TOTALS.tensor(), self.totals.tensor),
        ]


def _on_all_ranks(condition: bool, device: torch.device) -> bool:
    flag = torch.tensor(float(condition), device=device)
    dist.all_reduce(flag, dist.ReduceOp.MIN)
    return bool(flag)


def _averaged_buffers(network: Network | Towers) -> list[Tensor]:
    """Those that a rank's own rows may change, such as batch norm's statistics."""
    same_on_all_ranks = {id(network.usual_offset), id(network.label_moments)}
    return [
        buffer
        for buffer in network.buffers()
        if buffer.is_floating_point() and id(buffer) not in same_on_all_ranks
    ]
