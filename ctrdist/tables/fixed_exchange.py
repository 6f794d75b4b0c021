"""The exchange for whole tables and one id per lookup, where all sizes follow from the batch's.

It takes one all-to-all each for ids, vectors and gradients, and calls the kernels directly.
TorchRec would first exchange the ids' counts and lengths, and make the host wait for the counts.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ctrdist.base.clock import Clock
from ctrdist.base.collectives import all_gathered
from ctrdist.features.layout import Layout
from ctrdist.loading.batch import Batch
from ctrdist.tables.exchange import Adjust, Copy, Groups
from ctrdist.tables.torchrec_internals import Kernel


class SingleIdKernel(Protocol):
    """A kernel that looks up one id per row in each of its `lookups`."""

    lookups: list[int]

    def look_up(self, ids: Tensor) -> Tensor:
        """[lookups, rows] → [rows, floats]"""

    def update(self, gradients: Tensor) -> None:
        """The backward pass of the last lookup."""


class FbgemmKernel:
    """A `SingleIdKernel` for any device, data type and optimizer."""

    def __init__(self, kernel: Kernel, device: torch.device) -> None:
        self.lookups = kernel.lookups
        self._module = kernel.module
        self._output = torch.empty(0)
        # On CUDA, the backward pass adds each table's first row to its ids, in the ids' own type.
        rows = sum(len(table.weight) for table in kernel.tables)
        self._id_type = torch.int32 if rows < 2**31 else torch.int64
        self._offsets = functools.lru_cache(4)(
            lambda bags: torch.arange(bags + 1, dtype=self._id_type, device=device)
        )

    def look_up(self, ids: Tensor) -> Tensor:
        self._output = self._module(ids.reshape(-1).to(self._id_type), self._offsets(ids.numel()))
        return self._output.detach()

    def update(self, gradients: Tensor) -> None:
        self._output.backward(gradients)


class FixedIds(NamedTuple):
    sharded: Tensor
    """[this rank's lookups, all ranks' rows]. While `arriving`, [ranks · those lookups, rows]."""
    replicated: Tensor
    """[replicated lookups, rows]"""
    arriving: dist.Work | None = None

    @property
    def parts(self) -> tuple[Tensor, Tensor]:
        return self.sharded, self.replicated


class _Permutation(NamedTuple):
    """Between the flat vectors as they arrive, and the flat groups. None if the orders agree.

    An index counts in runs of floats, as long as the greatest divisor of all widths.
    """

    to_groups: Tensor | None
    to_owners: Tensor | None


class FixedExchange:
    """An `Exchange`. A short batch is padded with the id 0, whose gradient is then 0."""

    def __init__(
        self,
        layout: Layout,
        widths: Sequence[int],
        sharded: Sequence[SingleIdKernel],
        replicated: Sequence[SingleIdKernel],
        device: torch.device,
        bf16: bool,
    ) -> None:
        """`widths` has the padded width of each lookup."""
        self._widths = widths
        self._groups = layout.groups
        self._sharded = sharded
        self._replicated = replicated
        self._device = device
        self._world = dist.get_world_size()
        self._sent_as = torch.bfloat16 if bf16 and self._world > 1 else torch.float32
        self._run_floats = math.gcd(*widths)

        local_lookups = [lookup for kernel in sharded for lookup in kernel.lookups]
        lookups_by_rank = all_gathered(local_lookups)
        self._crosses_ranks = self._world > 1 and any(lookups_by_rank)
        self._lookups_by_owner = [*lookups_by_rank, *(kernel.lookups for kernel in replicated)]
        """An owner is a rank, or after the ranks a kernel of replicated tables."""
        self._lookup_order = np.array(list(itertools.chain(*self._lookups_by_owner)))
        self._lookup_counts = [len(lookups) for lookups in lookups_by_rank]
        self._row_floats = [sum(widths[i] for i in lookups) for lookups in lookups_by_rank]
        """For each rank, the floats that its lookups give for one row."""
        self._local_lookup_count = len(local_lookups)
        self._local_row_floats = sum(widths[i] for i in local_lookups)
        self._permutation = functools.lru_cache(4)(self._new_permutation)

        # What a step keeps between its lookup and its update.
        self._sharded_outputs: list[Tensor] = []
        self._replicated_outputs: list[Tensor] = []
        self._gradients: list[Tensor] = []
        """One for all sharded kernels together, and then one for each replicated kernel."""
        self._gradients_arriving: dist.Work | None = None

    def send_ids(self, batch: Batch, copy: Copy) -> FixedIds:
        ids = batch.ids.reshape(len(self._widths), -1)[self._lookup_order]
        if batch.lengths is not None:
            padded_rows = len(batch.lengths) // len(ids)
            ids = np.pad(ids, [(0, 0), (0, padded_rows - ids.shape[1])])
        on_device = copy(ids)
        sharded_count = sum(self._lookup_counts)
        sharded = on_device[:sharded_count]
        replicated = on_device[sharded_count:]
        if not self._crosses_ranks:
            return FixedIds(sharded, replicated)
        received = on_device.new_empty(self._world * self._local_lookup_count, ids.shape[1])
        received_sizes = [self._local_lookup_count] * self._world
        arriving = dist.all_to_all_single(
            received, sharded, received_sizes, self._lookup_counts, async_op=True
        )
        return FixedIds(received, replicated, arriving)

    def wait_for_sizes(self, ids: FixedIds) -> FixedIds:
        return ids

    def wait_for_ids(self, ids: FixedIds) -> FixedIds:
        if ids.arriving is None:
            return ids
        ids.arriving.wait()
        by_rank = ids.sharded.view(self._world, self._local_lookup_count, ids.sharded.shape[1])
        return FixedIds(by_rank.transpose(0, 1).flatten(1), ids.replicated)

    def look_up(self, ids: FixedIds, clock: Clock) -> Groups:
        rows = ids.replicated.shape[1]
        self._sharded_outputs = _look_up(self._sharded, ids.sharded)
        sharded = _joined(self._sharded_outputs, 1, self._device).view(-1)
        if self._crosses_ranks:
            sent = sharded.to(self._sent_as if torch.is_grad_enabled() else torch.float32)
            received = sent.new_empty(rows * sum(self._row_floats))
            arriving = dist.all_to_all_single(
                received, sent, self._floats_by_owner(rows), self._local_floats(rows), async_op=True
            )
        self._replicated_outputs = _look_up(self._replicated, ids.replicated)
        clock.lap("lookup")
        if self._crosses_ranks:
            arriving.wait()
            sharded = received.float()
        replicated = [output.view(-1) for output in self._replicated_outputs]
        by_owner = _joined([sharded, *replicated], 0, self._device)
        return self._as_groups(self._permuted(by_owner, self._permutation(rows).to_groups), rows)

    def send_gradients(self, gradients: Groups) -> None:
        rows = len(next(iter(gradients.values())))
        by_group = _joined([gradients[group].view(-1) for group in self._groups], 0, self._device)
        by_owner = self._permuted(by_group, self._permutation(rows).to_owners)
        replicated_sizes = [output.numel() for output in self._replicated_outputs]
        sharded, *replicated = _split(
            by_owner, [rows * sum(self._row_floats), *replicated_sizes], 0
        )
        if self._crosses_ranks:
            sent = sharded.to(self._sent_as)
            sharded = sent.new_empty(self._world * rows * self._local_row_floats)
            self._gradients_arriving = dist.all_to_all_single(
                sharded, sent, self._local_floats(rows), self._floats_by_owner(rows), async_op=True
            )
        self._gradients = [sharded, *replicated]

    def apply_gradients(self, adjust: Adjust | None) -> None:
        if self._gradients_arriving:
            self._gradients_arriving.wait()
        if adjust and (self._sharded_outputs or self._replicated_outputs):
            sharded, *replicated = (adjust(part.float()) for part in self._gradients)
            if self._sharded:
                kernel_floats = [output.shape[1] for output in self._sharded_outputs]
                by_kernel = _split(sharded.view(-1, self._local_row_floats), kernel_floats, 1)
                _update(self._sharded, by_kernel, self._sharded_outputs)
            _update(self._replicated, replicated, self._replicated_outputs)
        self._sharded_outputs = []
        self._replicated_outputs = []
        self._gradients = []
        self._gradients_arriving = None

    def _floats_by_owner(self, rows: int) -> list[int]:
        """For each rank, the floats that its tables give for this rank's rows."""
        return [rows * floats for floats in self._row_floats]

    def _local_floats(self, rows: int) -> list[int]:
        """For each rank, the floats that this rank's tables give for its rows."""
        return [rows * self._local_row_floats] * self._world

    def _as_groups(self, flat: Tensor, rows: int) -> Groups:
        shapes = [
            (rows, len(lookups), self._widths[lookups[0]]) for lookups in self._groups.values()
        ]
        parts = _split(flat, [math.prod(shape) for shape in shapes], 0)
        return {
            group: part.view(shape)
            for group, part, shape in zip(self._groups, parts, shapes, strict=True)
        }

    def _permuted(self, flat: Tensor, index: Tensor | None) -> Tensor:
        if index is None:
            return flat
        return flat.view(-1, self._run_floats).index_select(0, index).view(-1)

    def _new_permutation(self, rows: int) -> _Permutation:
        """Vectors arrive as one [rows, floats] block from each owner."""
        blocks = [lookups for lookups in self._lookups_by_owner if lookups]
        if blocks == list(self._groups.values()):
            return _Permutation(None, None)
        places: dict[int, Tensor] = {}  # [rows, runs] for each lookup: where its vectors arrive
        start = 0
        for lookups in blocks:
            runs = [self._widths[i] // self._run_floats for i in lookups]
            stop = start + rows * sum(runs)
            block = torch.arange(start, stop, device=self._device).view(rows, -1)
            places.update(zip(lookups, block.split(runs, 1), strict=True))
            start = stop
        by_group = [
            torch.cat([places[i] for i in lookups], 1).view(-1) for lookups in self._groups.values()
        ]
        to_groups = torch.cat(by_group)
        return _Permutation(to_groups.int(), to_groups.argsort().int())


def _look_up(kernels: Sequence[SingleIdKernel], ids: Tensor) -> list[Tensor]:
    """[lookups, rows] → [rows, floats] for each kernel."""
    if not kernels:
        return []
    parts = _split(ids, [len(kernel.lookups) for kernel in kernels], 0)
    return [kernel.look_up(part) for kernel, part in zip(kernels, parts, strict=True)]


def _update(
    kernels: Sequence[SingleIdKernel], gradients: list[Tensor], outputs: list[Tensor]
) -> None:
    for kernel, gradient, output in zip(kernels, gradients, outputs, strict=True):
        kernel.update(gradient.contiguous().view_as(output))


def _joined(parts: list[Tensor], dim: int, device: torch.device) -> Tensor:
    """`torch.cat` would copy even a single part, and refuse an empty list."""
    if len(parts) > 1:
        return torch.cat(parts, dim)
    return parts[0] if parts else torch.empty(0, device=device)


def _split(tensor: Tensor, sizes: list[int], dim: int) -> list[Tensor]:
    return list(tensor.split_with_sizes(sizes, dim)) if len(sizes) > 1 else [tensor]
