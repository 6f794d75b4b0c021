"""The sharded tables: TorchRec's collections, with FBGEMM's fused optimizers."""

import os
import socket
from collections.abc import Callable, Container, Iterator, Mapping
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor, nn
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import QuantizedCommCodecs

from ctrdist.base.clock import Clock
from ctrdist.base.collectives import all_gathered
from ctrdist.config.job import Job
from ctrdist.features.layout import Layout
from ctrdist.tables import first_values, torchrec_internals
from ctrdist.tables.cpu_kernel import CpuKernel
from ctrdist.tables.decay import SMALLEST_SCALE, Decay, Scales
from ctrdist.tables.exchange import Adjust, Exchange, Groups, Ids
from ctrdist.tables.fixed_exchange import FbgemmKernel, FixedExchange, SingleIdKernel
from ctrdist.tables.jagged_exchange import JaggedExchange, bf16_codecs
from ctrdist.tables.machines import machines_of, this_worker
from ctrdist.tables.memory import padded
from ctrdist.tables.placement import collection, has_fixed_sizes, lr_factor, shared_plan
from ctrdist.tables.routing import Routing
from ctrdist.tables.slices import Part, TensorSlice, replicated_slice
from ctrdist.tables.torchrec_internals import Kernel
from ctrdist.tables.torchrec_names import table_key

_FUSED = {
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "sgd": EmbOptimType.EXACT_SGD,
    "adam": EmbOptimType.ADAM,
}
_MAX_INIT_THREADS = 32


class ShardedTables:
    """This rank's slices of the embedding tables. `this_worker` takes `node` and `gpu_bytes`."""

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
        self.job = job
        self.layout = layout
        self.widths = widths
        self.device = device
        workers = all_gathered(this_worker(node, device, gpu_bytes))
        self.nodes = [worker.node for worker in workers]
        """The node of each rank."""
        self.machines = machines_of(workers)
        self.plan = shared_plan(job, layout, widths, workers)
        self._cores = max(len(os.sched_getaffinity(0)) // self.nodes.count(node), 1)
        codecs = bf16_codecs() if bf16 and len(workers) > 1 else None
        self.routing = Routing(layout)
        self.collections = [self._collection(keys, codecs) for keys in self.routing.collections]
        kernels = [
            kernel
            for sharded in self.collections
            for kernel in torchrec_internals.kernels_of(sharded)
        ]
        self._fused = [kernel for kernel in kernels if kernel.fused]
        self._dense = [kernel for kernel in kernels if not kernel.fused]
        self._names = {table_key(number): name for number, name in enumerate(layout.tables)}
        self.replicated = {
            self._names[table.name]: nn.Parameter(table.weight)
            for kernel in self._dense
            for table in kernel.tables
        }
        """The replicated tables, for the dense optimizer. They alias the kernels' weights."""
        self.decay = Decay(job.tables, layout, device)
        self.exchange: Exchange[Any]
        all_whole = all(
            table.sharding in ("table_wise", "data_parallel") for table in self.plan.tables
        )
        if all_whole and has_fixed_sizes(job, layout):
            self.exchange = self._fixed_exchange(bf16, compiled)
        else:
            self.exchange = JaggedExchange(self.routing, self.collections, codecs, device)

    def _collection(
        self, keys: Container[str], codecs: dict[str, QuantizedCommCodecs] | None
    ) -> ShardedEmbeddingBagCollection:
        job = self.job
        tables = collection(job, self.layout, self.widths, keys)
        names = [config.name for config in tables.embedding_bag_configs()]
        return torchrec_internals.sharded_collection(
            tables,
            {name: self.plan.by_name[name] for name in names},
            {
                "optimizer": _FUSED[job.tables.optimizer],
                "learning_rate": job.tables.lr,
                "eps": 1e-8,
            },
            self.device,
            codecs,
            per_node=self.machines.per_node,
            timeout=timedelta(seconds=job.resources.timeout_seconds + 60),  # after the watchdog
        )

    def _fixed_exchange(self, bf16: bool, compiled: bool) -> FixedExchange:
        settings = self.job.tables
        # `CpuKernel` takes seconds to compile, so only a run that compiles its head uses it.
        use_cpu_kernel = (
            compiled
            and self.machines.device == "cpu"
            and settings.optimizer == "rowwise_adagrad"
            and settings.dtype == "fp32"
        )
        sharded: list[SingleIdKernel] = [
            CpuKernel(kernel) if use_cpu_kernel else FbgemmKernel(kernel, self.device)
            for kernel in self._fused
        ]
        replicated = [FbgemmKernel(kernel, self.device) for kernel in self._dense]
        widths = [padded(self.widths[lookup.table]) for lookup in self.layout.lookups]
        return FixedExchange(self.layout, widths, sharded, replicated, self.device, bf16)

    def initialise(
        self,
        on_progress: Callable[[], None] = lambda: None,
        only: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """Draws the initial weights of all rows, or `only` of these sorted rows of each table.

        Uses this worker's share of the node's cores, and calls `on_progress` after each block of
        rows, from any thread.
        """
        slices = self.slices(with_optimizer=False)
        if only is not None:
            slices = [tensor_slice for tensor_slice in slices if tensor_slice.name.path in only]
        threads = min(self._cores, _MAX_INIT_THREADS)
        # An update's added tables start at zero, so that they change no score at first.
        widths = self.widths | dict.fromkeys(self.layout.added_tables, 0)
        first_values.fill(self.job, slices, widths, threads, on_progress, only)
        self.start_sums()

    def start_sums(self) -> None:
        """Sets each of Adagrad's sums that is 0 to `tables.initial_sum`."""
        initial = self.job.tables.initial_sum
        if not (initial and self.job.tables.is_adagrad):
            return
        for tensor_slice in self.slices():
            if tensor_slice.name.part is Part.OPTIMIZER:
                factor = lr_factor(self.job, self.widths[tensor_slice.name.owner.path])
                start = initial * (factor / self.job.train.batch_size) ** 2
                for block in tensor_slice.tensor.split(first_values.BLOCK_ROWS):
                    block.masked_fill_(block == 0, start)

    def look_up(self, ids: Ids, clock: Clock) -> Groups:
        """The true values (see `Decay`) of this rank's embeddings."""
        vectors = self.decay.true_values(self.exchange.look_up(ids, clock))
        clock.lap("exchange")
        return vectors

    def set_lr_scale(self, scale: float) -> None:
        """Call this before the lookup, because the fused kernels read their learning rate there."""
        if min(self.decay.scales) < SMALLEST_SCALE:
            for tensor_slice in self.slices():
                tensor_slice.tensor.mul_(tensor_slice.scale)
            self.decay.scales = Scales()
        self._lr = self.job.tables.lr * scale
        for kernel in self._fused:
            factor = lr_factor(self.job, self.widths[self._names[kernel.tables[0].name]])
            kernel.module.set_learning_rate(self._lr * factor / self.decay.scales.weights)

    def set_steps_taken(self, steps: int) -> None:
        """Sets Adam's step, for bias correction. FBGEMM would count evaluation's lookups too."""
        if self.job.tables.optimizer == "adam":
            for kernel in self._fused:
                kernel.set_step(steps)

    def send_gradients(self, gradients: Groups) -> None:
        """Starts the gradients of the last lookup on their way. They change nothing yet."""
        self.exchange.send_gradients(self.decay.kernel_gradients(gradients))

    def drop_gradients(self) -> None:
        self.exchange.apply_gradients(None)

    def update(self, adjust: Adjust, is_finite: Tensor) -> None:
        """Updates the sharded tables with `adjust(gradients)`, summed over the ranks, and
        all-reduces the replicated ones' `grad`."""
        self.exchange.apply_gradients(adjust)
        self.decay.after_step(self._lr, is_finite)
        for kernel in self._dense:
            flat = kernel.take_gradient()
            dist.all_reduce(flat)
            weights = [self.replicated[self._names[table.name]] for table in kernel.tables]
            parts = flat.split([weight.numel() for weight in weights])
            for weight, part in zip(weights, parts, strict=True):
                weight.grad = part.view_as(weight)

    def slices(self, with_optimizer: bool = True, read_only: bool = False) -> list[TensorSlice]:
        """Views of the weights and optimizer state.

        The GPU caches of host-memory tables are flushed first. Unless `read_only`, they are also
        emptied, so that stale cached rows can't hide a write to the views.
        """
        slices = [
            replicated_slice(Part.TABLES.tensor(name), weight)
            for name, weight in self.replicated.items()
        ]
        for kernel in self._fused:
            kernel.module.flush()
            if not read_only:
                kernel.module.reset_cache_states()
            slices += self._kernel_shards(kernel, with_optimizer)
        if self.device.type == "cuda":  # kernels may still be writing to tables in host memory
            torch.cuda.synchronize(self.device)
        return slices

    def _kernel_shards(self, kernel: Kernel, with_optimizer: bool) -> Iterator[TensorSlice]:
        optimizer = self.job.tables.optimizer
        scales = self.decay.scales
        if with_optimizer and optimizer != "sgd":
            moments_by_table = kernel.module.split_optimizer_states()
        else:
            moments_by_table = [() for _ in kernel.tables]
        for table, moments in zip(kernel.tables, moments_by_table, strict=True):
            name = Part.TABLES.tensor(self._names[table.name])
            yield TensorSlice(
                name, table.shape, table.weight, table.row, table.column, scale=scales.weights
            )
            for number, moment in enumerate(moments, 1):
                yield TensorSlice(
                    name.optimizer_state(optimizer, f"moment{number}"),
                    table.shape[: moment.dim()],  # a row-wise moment has no columns
                    moment.view(len(table.weight), -1),
                    table.row,
                    table.column,
                    scale=scales.sums,
                )
