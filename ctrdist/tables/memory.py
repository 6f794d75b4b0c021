"""How much memory a worker needs for its shards, and for everything beside them."""

import math
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ctrdist.config.job import Job
from ctrdist.features.layout import Layout, Lookup
from ctrdist.loading.packing import Packing
from ctrdist.model.network import Network
from ctrdist.model.positions import Jagged
from ctrdist.model.towers import Towers, network_of
from ctrdist.objectives.retrieval import Candidates, sampled_softmax_losses
from ctrdist.tables.machines import Machines

CUDA_BYTES = 2 * 10**9
"""An allowance for the CUDA context, NCCL's buffers and the libraries' workspaces."""
UNMEASURED_SHARE = 0.15
"""The fraction of device memory reserved for a head whose peak can't be measured."""
_DENSE_STATES = {"sgd": 0, "adagrad": 1, "rmsprop": 1, "adam": 2}
"""How many floats of state each dense optimizer keeps for a weight."""


@dataclass(frozen=True)
class Reserved:
    """The bytes that a worker needs beside its shards and their save buffers."""

    head: int
    """On the GPU, or for a CPU worker in host memory."""
    replicated_save: int
    """In rank 0's host memory: the save buffers of the head and of the replicated tables."""


def padded(width: int) -> int:
    """Rounds a table's width up to a multiple of 4, which FBGEMM needs."""
    return math.ceil(width / 4) * 4


def shard_bytes(job: Job, table_rows: int, rows: int, width: int) -> int:
    """The weights and optimizer state of a [rows, width] shard."""
    if table_rows <= job.tables.replicate_up_to:
        return 4 * rows * width * (1 + _DENSE_STATES[job.train.optimizer])
    row_states = {"rowwise_adagrad": 1, "adagrad": width, "sgd": 0, "adam": 2 * width}
    itemsize = 2 if job.tables.dtype == "fp16" else 4
    return rows * (width * itemsize + 4 * row_states[job.tables.optimizer])


def reserved_bytes(job: Job, layout: Layout, machines: Machines) -> Reserved:
    network = network_of(job, layout)
    cuda = machines.device == "cuda"
    weights = sum(parameter.nbytes for parameter in network.parameters())
    replicated = sum(
        4 * rows * padded(network.widths[table])
        for table, rows in layout.tables.items()
        if rows <= job.tables.replicate_up_to
    )
    copies = 1 + _DENSE_STATES[job.train.optimizer]
    saved = (weights + replicated) * copies
    bf16 = job.train.precision == "bf16" or (cuda and job.train.precision == "auto")
    rank_rows = math.ceil(job.train.batch_size / machines.world)
    if isinstance(network, Network):
        peak = head_peak(network, layout, rank_rows, bf16)
    else:
        peak = towers_peak(job, network, layout, rank_rows)
    if peak is None:
        peak = int(UNMEASURED_SHARE * (machines.device_bytes if cuda else machines.host_bytes))
    elif cuda and job.train.compile is not False:
        peak *= 2  # CUDA graphs keep their memory while evaluation or a short batch runs eagerly
    gradients = 2 * (weights + replicated)  # the last step's, and the all-reduce's buffer
    head = weights * copies + gradients + peak
    if cuda:
        head += CUDA_BYTES
        if job.train.optimizer != "adam":  # only Adam can skip a step without a backup
            head += saved
    return Reserved(head, saved)


def head_peak(network: Network, layout: Layout, rows: int, bf16: bool) -> int | None:
    """The most bytes alive at once in an eager forward and backward pass, inputs included.

    It runs on fake tensors, which take no memory. None for a head that needs real values.
    """
    shapes: dict[str, tuple[int, ...]] = {
        group: (rows, len(lookups), padded(network.group_widths[group]))
        for group, lookups in layout.groups.items()
    }
    counts = [int(rows * history.planned_length) for history in layout.histories]
    for history, count in zip(layout.histories, counts, strict=True):
        groups = (layout.lookups[i].group for i in history.lookups)
        shapes |= {group: (count, padded(network.group_widths[group])) for group in groups}
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), _LiveBytes() as live:
            vectors = {
                group: torch.empty(shape, requires_grad=True) for group, shape in shapes.items()
            }
            positions = [Jagged(torch.empty(rows, dtype=torch.long), count) for count in counts]
            with torch.autocast("cpu", torch.bfloat16, bf16):
                logits = network(torch.empty(rows, layout.dense_width), vectors, positions)
            torch.autograd.grad(logits.sum(), [*parameters, *vectors.values()], allow_unused=True)
    except Exception:  # a user's head may do anything; a real error shows again in the first step
        return None
    return live.peak


def towers_peak(job: Job, towers: Towers, layout: Layout, rows: int) -> int:
    """As `head_peak`, in fp32, and as if no candidate came twice."""
    assert job.retrieval
    negatives = job.retrieval.in_batch + job.retrieval.sampled
    positions = sum(int(rows * history.planned_length) for history in layout.histories)

    def shape_of(lookup: Lookup) -> tuple[int, ...]:
        width = padded(towers.group_widths[lookup.group])
        if lookup.is_sequence:
            return positions, width
        count = rows + negatives if lookup.field in layout.item_fields else rows
        return count, len(layout.groups[lookup.group]), width

    with FakeTensorMode(allow_non_fake_inputs=True), _LiveBytes() as live:
        vectors = {x.group: torch.empty(shape_of(x), requires_grad=True) for x in layout.lookups}
        of_rows = torch.empty(rows, dtype=torch.long)
        packing = None
        for history in layout.histories:
            cells = torch.empty(1 + positions // history.max_length, history.max_length).long()
            packing = Packing(cells, cells, of_rows)
        dense = torch.empty(rows + negatives, layout.dense_width)
        users, items = towers.users(dense[:rows], vectors, packing), towers.items(dense, vectors)
        candidates = Candidates(dense, of_rows, torch.empty(negatives))
        loss = sampled_softmax_losses(users, items, candidates).sum()
        torch.autograd.grad(loss, [*towers.parameters(), *vectors.values()], allow_unused=True)
    return live.peak


class _LiveBytes(TorchDispatchMode):
    """Tracks the bytes of the storages that operators have returned and that are still alive."""

    def __init__(self) -> None:
        super().__init__()
        self.now = 0
        self.peak = 0
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            for leaf in tree_leaves(result):
                if isinstance(leaf, Tensor):
                    self._track(leaf.untyped_storage())
        return result

    def _track(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._seen:
            self._seen.add(storage)
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)
