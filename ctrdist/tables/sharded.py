"""The sharded tables: planned by TorchRec, and held by FBGEMM with its fused optimizers."""

import os
import socket
from collections.abc import Callable, Mapping
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ctrdist.base.clock import Clock
from ctrdist.base.collectives import all_gathered
from ctrdist.config.job import Job
from ctrdist.features.layout import Layout
from ctrdist.loading.traffic import Traffic
from ctrdist.tables import first_values
from ctrdist.tables.coding import codings_of
from ctrdist.tables.decay import Decay, Scales
from ctrdist.tables.exchange import Adjust, Exchange, Link
from ctrdist.tables.kernels import FusedKernel, ReplicatedKernel, lr_factor
from ctrdist.tables.machines import machines_of, this_worker
from ctrdist.tables.placement import shared_plan
from ctrdist.tables.slices import Part, TensorSlice, replicated_slice
from ctrdist.tables.stacks import Stack, stacked

_MAX_INIT_THREADS = 32


class ShardedTables:
    """This rank's slices of the embedding tables.

    `this_worker` takes `node` and `gpu_bytes`, and `plan_tables` takes rank 0's `traffic`.
    """

    def __init__(
        self,
        job: Job,
        layout: Layout,
        widths: dict[str, int],
        device: torch.device,
        node: str = socket.gethostname(),
        gpu_bytes: int | None = None,
        traffic: Traffic | None = None,
        epoch_steps: int = 1,
    ) -> None:
        self.job = job
        self.layout = layout
        self.widths = widths
        self.device = device
        workers = all_gathered(this_worker(node, device, gpu_bytes))
        self.nodes = [worker.node for worker in workers]
        """The node of each rank."""
        self.machines = machines_of(workers)
        self.plan = shared_plan(job, layout, widths, workers, traffic)
        self._cores = max(len(os.sched_getaffinity(0)) // self.nodes.count(node), 1)
        # This comes before the tables, whose allocation may take one rank longer than its timeout.
        timeout = timedelta(seconds=job.resources.timeout_seconds + 60)  # after the watchdog
        hosts = dist.new_group(backend="gloo", timeout=timeout) if len(workers) > 1 else None
        self.decay = Decay(job.tables, epoch_steps, device)
        self.routes, stacks = stacked(self.plan, layout, dist.get_rank())
        links = [self._link(stack) for stack in stacks]
        kernels = [link.kernel for link in links]
        self._fused = [kernel for kernel in kernels if isinstance(kernel, FusedKernel)]
        self.replicated = {
            table: parameter
            for kernel in kernels
            if isinstance(kernel, ReplicatedKernel)
            for table, parameter in kernel.parameters.items()
        }
        """The replicated tables, for the dense optimizer."""
        self.codings = codings_of(job, self.machines)
        self.exchange = Exchange(self.routes, links, self.codings, hosts)

    def _link(self, stack: Stack) -> Link:
        if stack.is_replicated:
            return Link(stack, ReplicatedKernel(stack, self.device))
        return Link(stack, FusedKernel(self.job, stack, self.decay, self.device))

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

    def start_step(self, number: int, lr_scale: float) -> None:
        """Call this before the lookup of step `number`, counted from 0."""
        if self.decay.is_nearly_out_of_range():
            for tensor_slice in self.slices():
                tensor_slice.tensor.mul_(tensor_slice.scale)
            self.decay.scales = Scales()
        self._lr_scale = lr_scale
        for kernel in self._fused:
            kernel.start_step(number, self.job.tables.lr * lr_scale)

    def update(self, adjust: Adjust, is_finite: Tensor, clock: Clock) -> None:
        """Updates the sharded tables with `adjust(gradients)`, summed over the ranks, and
        all-reduces the replicated ones' `grad`."""
        self.exchange.apply_gradients(adjust, clock)
        self.decay.after_step(self._lr_scale, is_finite)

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
            slices += kernel.slices(with_optimizer, self.layout)
        if self.device.type == "cuda":  # kernels may still be writing to tables in host memory
            torch.cuda.synchronize(self.device)
        return slices
