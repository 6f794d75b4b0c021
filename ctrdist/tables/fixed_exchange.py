"""The exchange for whole tables and one id per lookup, where all sizes follow from the batch's.

It takes one all-to-all each for ids, vectors and gradients, and calls the kernels directly.
TorchRec would first exchange the ids' counts and lengths, and make the host wait for the counts.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ctrdist.base.clock import Clock
from ctrdist.features.layout import Layout
from ctrdist.loading.batch import Batch
from ctrdist.tables.exchange import Copy, Groups, Ids
from ctrdist.tables.torchrec_internals import Kernel


class SingleIds(Protocol):
    """A kernel that looks up one id per row in each of its `lookups`."""

    lookups: list[int]

    def look_up(self, ids: Tensor) -> Tensor:
        """[lookups, rows] → [rows, floats]"""

    def update(self, gradients: Tensor) -> None:
        """The backward pass of the last lookup."""


class FbgemmKernel:
    """A `SingleIds` for any device, data type and optimizer."""

    def __init__(self, kernel: Kernel, device: torch.device) -> None:
        self.lookups, self._module, self._output = kernel.lookups, kernel.module, torch.empty(0)
        self._offsets = functools.lru_cache(4)(
            lambda bags: torch.arange(bags + 1, dtype=torch.int32, device=device)
        )

    def look_up(self, ids: Tensor) -> Tensor:
        self._output = self._module(ids.reshape(-1), self._offsets(ids.numel()))
        return self._output.detach()

    def update(self, gradients: Tensor) -> None:
        self._output.backward(gradients)


class _Shuffle(NamedTuple):
    """For one number of rows: how the flat vectors, as they arrive, become the flat groups."""

    to_groups: Tensor | None
    """An index of runs of `_unit` floats. None if they arrive in order."""
    to_owners: Tensor | None


class FixedExchange:
    """An `Exchange`. A short batch is padded with the id 0, whose gradient is then 0."""

    def __init__(
        self,
        layout: Layout,
        widths: Sequence[int],
        sharded: Sequence[SingleIds],
        replicated: Sequence[SingleIds],
        device: torch.device,
        bf16: bool,
    ) -> None:
        """`widths` has the padded width of each lookup."""
        self._widths, self._groups, self._device = widths, layout.groups, device
        self._world, self._unit = dist.get_world_size(), math.gcd(*widths)
        self._sent_as = torch.bfloat16 if bf16 and self._world > 1 else torch.float32
        self._sharded, self._replicated = sharded, replicated
        own = [i for kernel in self._sharded for i in kernel.lookups]
        owned: list[Any] = [None] * self._world
        dist.all_gather_object(owned, own)
        self._travels = self._world > 1 and any(owned)
        self._blocks = [*owned, *(kernel.lookups for kernel in self._replicated)]
        """The lookups of each rank, and then of each kernel of replicated tables."""
        self._order = np.array(list(itertools.chain(*self._blocks)))
        self._counts = [len(lookups) for lookups in owned]
        self._floats = [sum(widths[i] for i in lookups) for lookups in owned]
        self._own_count, self._own_floats = len(own), sum(widths[i] for i in own)
        self._shuffle = functools.lru_cache(4)(self._new_shuffle)
        self._outputs: list[Tensor] = []
        self._gradients: list[Tensor] = []
        self._sending: Any = None

    def send_ids(self, batch: Batch, copy: Copy) -> Ids:
        ids = batch.ids.reshape(len(self._widths), -1)[self._order]
        if batch.lengths is not None:
            ids = np.pad(ids, [(0, 0), (0, len(batch.lengths) // len(ids) - ids.shape[1])])
        on_device, rows, sharded = copy(ids), ids.shape[1], sum(self._counts)
        received, sending = on_device[:sharded], None
        if self._travels:
            sent, received = received, on_device.new_empty(self._world * self._own_count, rows)
            sizes = [self._own_count] * self._world, self._counts
            sending = dist.all_to_all_single(received, sent, *sizes, async_op=True)
        return Ids([received, on_device[sharded:]], sending)

    def wait_for_sizes(self, ids: Ids) -> Ids:
        return ids

    def wait_for_ids(self, ids: Ids) -> Ids:
        """Gives [own lookups, all ranks' rows] and [replicated lookups, rows]."""
        if ids.details is None:
            return ids
        ids.details.wait()
        received, local = ids.parts
        by_rank = received.view(self._world, self._own_count, received.shape[1])
        return Ids([by_rank.transpose(0, 1).flatten(1), local], None)

    def look_up(self, ids: Ids, clock: Clock) -> Groups:
        rows = ids.parts[1].shape[1]
        sharded = _look_up(self._sharded, ids.parts[0])
        flat = [_joined(sharded, 1, self._device).view(-1)]
        if self._travels:
            sent = flat[0].to(self._sent_as if torch.is_grad_enabled() else torch.float32)
            received = sent.new_empty(rows * sum(self._floats))
            sending = dist.all_to_all_single(received, sent, *self._sizes(rows), async_op=True)
        replicated = _look_up(self._replicated, ids.parts[1])
        clock.lap("lookup")
        if self._travels:
            sending.wait()
            flat = [received.float()]
        self._outputs = [*sharded, *replicated]
        flat += [output.view(-1) for output in replicated]
        vectors = self._shuffled(_joined(flat, 0, self._device), self._shuffle(rows).to_groups)
        shapes = {g: (rows, len(own), self._widths[own[0]]) for g, own in self._groups.items()}
        parts = _split(vectors, [math.prod(shape) for shape in shapes.values()], 0)
        return {g: part.view(shape) for (g, shape), part in zip(shapes.items(), parts, strict=True)}

    def send_gradients(self, gradients: Groups) -> None:
        rows = len(next(iter(gradients.values())))
        flat = _joined([gradients[group].view(-1) for group in self._groups], 0, self._device)
        local = [output.numel() for output in self._outputs[len(self._sharded) :]]
        flat = self._shuffled(flat, self._shuffle(rows).to_owners)
        self._gradients = _split(flat, [rows * sum(self._floats), *local], 0)
        if self._travels:
            sent = self._gradients[0].to(self._sent_as)
            received = self._gradients[0] = sent.new_empty(self._world * rows * self._own_floats)
            sizes = self._sizes(rows)[::-1]
            self._sending = dist.all_to_all_single(received, sent, *sizes, async_op=True)

    def apply_gradients(self, adjust: Callable[[Tensor], Tensor] | None) -> None:
        if self._sending:
            self._sending.wait()
        if adjust and self._outputs:
            received, *gradients = (adjust(part.float()) for part in self._gradients)
            if floats := [output.shape[1] for output in self._outputs[: len(self._sharded)]]:
                gradients[:0] = _split(received.view(-1, self._own_floats), floats, 1)
            kernels = *self._sharded, *self._replicated
            for kernel, gradient, output in zip(kernels, gradients, self._outputs, strict=True):
                kernel.update(gradient.contiguous().view_as(output))
        self._outputs, self._gradients, self._sending = [], [], None

    def _sizes(self, rows: int) -> tuple[list[int], list[int]]:
        """The floats of the vectors that this rank gets from each rank, and that it sends."""
        return [rows * floats for floats in self._floats], [rows * self._own_floats] * self._world

    def _shuffled(self, flat: Tensor, index: Tensor | None) -> Tensor:
        return flat if index is None else flat.view(-1, self._unit).index_select(0, index).view(-1)

    def _new_shuffle(self, rows: int) -> _Shuffle:
        if [block for block in self._blocks if block] == list(self._groups.values()):
            return _Shuffle(None, None)
        places, start = dict[int, Tensor](), 0
        for block in filter(None, self._blocks):
            units = [self._widths[i] // self._unit for i in block]
            grid = torch.arange(start, start := start + rows * sum(units), device=self._device)
            places |= zip(block, grid.view(rows, -1).split(units, 1), strict=True)
        groups = [torch.cat([places[i] for i in own], 1).view(-1) for own in self._groups.values()]
        index = torch.cat(groups)
        return _Shuffle(index.int(), index.argsort().int())


def _look_up(kernels: Sequence[SingleIds], ids: Tensor) -> list[Tensor]:
    """[lookups, rows] → [rows, floats] for each kernel."""
    parts = _split(ids, [len(kernel.lookups) for kernel in kernels], 0) if kernels else []
    return [kernel.look_up(own) for kernel, own in zip(kernels, parts, strict=True)]


def _joined(parts: list[Tensor], dim: int, device: torch.device) -> Tensor:
    """`torch.cat`, which copies even a single part, and refuses none."""
    if len(parts) > 1:
        return torch.cat(parts, dim)
    return parts[0] if parts else torch.empty(0, device=device)


def _split(tensor: Tensor, sizes: list[int], dim: int) -> list[Tensor]:
    return list(tensor.split_with_sizes(sizes, dim)) if len(sizes) > 1 else [tensor]
