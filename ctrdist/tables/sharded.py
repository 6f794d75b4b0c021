"""The sharded tables: TorchRec's collections, with FBGEMM's fused optimizers."""

import os
import socket
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor, nn
from torchrec.distributed.types import ShardingEnv

from ctrdist.base.clock import Clock
from ctrdist.config.job import Job
from ctrdist.features.layout import Layout
from ctrdist.tables import first_values, torchrec_internals
from ctrdist.tables.cpu_kernel import CpuKernel
from ctrdist.tables.decay import SMALLEST_SCALE, Decay, Scales
from ctrdist.tables.exchange import Exchange, Groups, Ids
from ctrdist.tables.fixed_exchange import FbgemmKernel, FixedExchange, SingleIds
from ctrdist.tables.jagged_exchange import JaggedExchange, bf16_codecs
from ctrdist.tables.machines import machines_of, this_worker
from ctrdist.tables.memory import padded
from ctrdist.tables.placement import collection, has_fixed_sizes, lr_factor, shared_plan
from ctrdist.tables.routing import Routing
from ctrdist.tables.shard import Part, Shard, replicated_shard
from ctrdist.tables.torchrec_internals import Kernel

_FUSED = {
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "sgd": EmbOptimType.EXACT_SGD,
    "adam": EmbOptimType.ADAM,
}
_MAX_INIT_THREADS = 32


class ShardedTables:
    """This rank's shards of the embedding tables. See `Trainer` for `node` and `gpu_bytes`."""

    def __init__(
        self,
        job: Job,
        layout: Layout,
        widths: dict[str, int],
        device: torch.device,
        bf16: bool,
        node: str = socket.gethostname(),
        gpu_bytes: int | None = None,
        compiled: bool = False,
    ) -> None:
        self.job, self.layout, self.widths, self.device = job, layout, widths, device
        workers: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(workers, this_worker(node, device, gpu_bytes))
        self.nodes: list[str] = [worker.node for worker in workers]
        """The node of each rank."""
        self.machines, self.plan = machines_of(workers), shared_plan(job, layout, widths, workers)
        self._cores = max(len(os.sched_getaffinity(0)) // self.nodes.count(node), 1)
        codecs = bf16_codecs() if bf16 and len(workers) > 1 else None
        self.routing = Routing(layout)
        self.collections = [
            torchrec_internals.sharded_collection(
                unsharded,
                {c.name: self.plan.by_name[c.name] for c in unsharded.embedding_bag_configs()},
                ShardingEnv.from_process_group(dist.group.WORLD),
                {
                    "optimizer": _FUSED[job.tables.optimizer],
                    "learning_rate": job.tables.lr,
                    "eps": 1e-8,
                },
                device,
                codecs,
                per_node=self.machines.per_node,
                # The watchdog fires first.
                timeout=timedelta(seconds=job.resources.timeout_seconds + 60),
            )
            for unsharded in (collection(job, layout, widths, k) for k in self.routing.collections)
        ]
        kernels = [k for own in self.collections for k in torchrec_internals.kernels_of(own)]
        self._fused = [kernel for kernel in kernels if kernel.fused]
        self._dense = [kernel for kernel in kernels if not kernel.fused]
        self._names = {f"t{number}": name for number, name in enumerate(layout.tables)}
        self.replicated = {
            self._names[table.name]: nn.Parameter(table.weight)
            for kernel in self._dense
            for table in kernel.tables
        }
        """The replicated tables, for the dense optimizer. They alias the kernels' weights."""
        self.decay = Decay(job.tables, layout, device)
        whole = all(t.sharding in ("table_wise", "data_parallel") for t in self.plan.tables)
        self.exchange: Exchange
        if whole and has_fixed_sizes(job, layout):
            floats = [padded(widths[lookup.table]) for lookup in layout.lookups]
            sharded = [self._single_ids(kernel, compiled) for kernel in self._fused]
            replicated = [FbgemmKernel(kernel, device) for kernel in self._dense]
            self.exchange = FixedExchange(layout, floats, sharded, replicated, device, bf16)
        else:
            self.exchange = JaggedExchange(self.routing, self.collections, codecs, device)

    def _single_ids(self, kernel: Kernel, compiled: bool) -> SingleIds:
        """`CpuKernel` takes seconds to compile, so only a run that compiles its head uses it."""
        settings = self.machines.device, self.job.tables.optimizer, self.job.tables.dtype
        if compiled and settings == ("cpu", "rowwise_adagrad", "fp32"):
            return CpuKernel(kernel)
        return FbgemmKernel(kernel, self.device)

    def initialise(
        self,
        on_progress: Callable[[], None] = lambda: None,
        only: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """Draws the initial weights of all rows, or `only` of these sorted rows of each table.

        Uses this worker's share of the node's cores, and calls `on_progress` after each block of
        rows, from any thread.
        """
        shards, threads = self.shards(with_optimizer=False), min(self._cores, _MAX_INIT_THREADS)
        shards = [shard for shard in shards if only is None or shard.name.path in only]
        widths = self.widths | dict.fromkeys(self.layout.added_tables, 0)
        first_values.fill(self.job, shards, widths, threads, on_progress, only)
        self.start_sums()

    def start_sums(self) -> None:
        """Sets each of Adagrad's sums that is 0 to `tables.initial_sum`."""
        if not (self.job.tables.is_adagrad and (initial := self.job.tables.initial_sum)):
            return
        for shard in self.shards():
            if shard.name.part is Part.OPTIMIZER:
                factor = lr_factor(self.job, self.widths[shard.name.owner.path])
                start = initial * (factor / self.job.train.batch_size) ** 2
                for block in shard.tensor.split(first_values.BLOCK_ROWS):
                    block.masked_fill_(block == 0, start)

    def look_up(self, ids: Ids, clock: Clock) -> Groups:
        """The true values (see `Decay`) of this rank's embeddings."""
        vectors = self.decay.true_values(self.exchange.look_up(ids, clock))
        clock.lap("exchange")
        return vectors

    def set_lr_scale(self, scale: float) -> None:
        """Call this before the lookup, because the fused kernels read their learning rate there."""
        if min(self.decay.scales) < SMALLEST_SCALE:
            for shard in self.shards():
                shard.tensor.mul_(shard.scale)
            self.decay.scales = Scales()
        self._lr = self.job.tables.lr * scale
        for kernel in self._fused:
            factor = lr_factor(self.job, self.widths[self._names[kernel.tables[0].name]])
            kernel.module.set_learning_rate(self._lr * factor / self.decay.scales.weights)

    def set_steps_taken(self, steps: int) -> None:
        """Sets Adam's step, for bias correction. FBGEMM would count evaluation's lookups too."""
        for kernel in self._fused if self.job.tables.optimizer == "adam" else ():
            kernel.set_step(steps)

    def send_gradients(self, gradients: Groups) -> None:
        """Starts the gradients of the last lookup on their way. They change nothing yet."""
        self.exchange.send_gradients(self.decay.kernel_gradients(gradients))

    def drop_gradients(self) -> None:
        self.exchange.apply_gradients(None)

    def update(self, adjust: Callable[[Tensor], Tensor], is_finite: Tensor) -> None:
        """Updates the sharded tables with `adjust(gradients)`, summed over the ranks, and
        all-reduces the replicated ones' `grad`."""
        self.exchange.apply_gradients(adjust)
        self.decay.after_step(self._lr, is_finite)
        for kernel in self._dense:
            dist.all_reduce(flat := kernel.take_gradient())
            weights = [self.replicated[self._names[table.name]] for table in kernel.tables]
            for weight, part in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
                weight.grad = part.view_as(weight)

    def shards(self, with_optimizer: bool = True, read_only: bool = False) -> list[Shard]:
        """Views of the weights and optimizer state.

        The GPU caches of host-memory tables are flushed first. Unless `read_only`, they are also
        emptied, so that stale cached rows can't hide a write to the views.
        """
        found = [
            replicated_shard(Part.TABLES.tensor(name), w) for name, w in self.replicated.items()
        ]
        optimizer, scales = self.job.tables.optimizer, self.decay.scales
        for kernel in self._fused:
            kernel.module.flush()
            if not read_only:
                kernel.module.reset_cache_states()
            stateful = with_optimizer and optimizer != "sgd"
            states = (
                kernel.module.split_optimizer_states() if stateful else [()] * len(kernel.tables)
            )
            for table, moments in zip(kernel.tables, states, strict=True):
                name, offset = (
                    Part.TABLES.tensor(self._names[table.name]),
                    (table.row, table.column),
                )
                found.append(Shard(name, table.shape, table.weight, *offset, scale=scales.weights))
                for number, moment in enumerate(moments, 1):
                    key = name.optimizer_state(optimizer, f"moment{number}")
                    matrix = moment.view(len(table.weight), -1)
                    found.append(
                        Shard(key, table.shape[: moment.dim()], matrix, *offset, scale=scales.sums)
                    )
        if self.device.type == "cuda":  # kernels may still be writing to tables in host memory
            torch.cuda.synchronize(self.device)
        return found
