"""Sums the head's gradients over the ranks, in steps between which other work can be done."""

import math
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ctrdist.tables.coding import BLOCK, Coding, Floats
from ctrdist.tables.exchange import Arriving


class AllReduce(Protocol):
    """Every rank gets the same bits."""

    flat: Tensor
    """This rank's floats, which `finish` replaces by the sums."""

    def start(self) -> None: ...

    def go_on(self) -> None:
        """Call this once the tables' gradients are on their way."""

    def finish(self) -> None: ...


def all_reduce_of(floats: int, coding: Coding, device: torch.device) -> AllReduce:
    if dist.get_world_size() == 1:
        return _Alone(floats, device)
    if isinstance(coding, Floats):
        return _OfFloats(floats, coding.dtype, device)
    return _OfBytes(floats, coding, device)


class _Alone:
    def __init__(self, floats: int, device: torch.device) -> None:
        self.flat = torch.zeros(floats, device=device)

    def start(self) -> None:
        pass

    go_on = finish = start


class _OfFloats:
    def __init__(self, floats: int, dtype: torch.dtype, device: torch.device) -> None:
        self.flat = torch.zeros(floats, device=device)
        self._dtype = dtype

    def start(self) -> None:
        """NCCL runs collectives in order, so starting now would hold up the tables' gradients."""

    def go_on(self) -> None:
        sent = self.flat.to(self._dtype)
        self._sums = Arriving(sent, dist.all_reduce(sent, async_op=True))

    def finish(self) -> None:
        self.flat.copy_(self._sums.wait())


class _OfBytes:
    """Bytes can't be added on their way. So each rank sums one part in fp32, and gives it to all.

    A float is thus rounded twice, however many ranks there are.
    """

    def __init__(self, floats: int, coding: Coding, device: torch.device) -> None:
        self._world = dist.get_world_size()
        part_blocks = math.ceil(floats / BLOCK / self._world)
        self._blocks = torch.zeros(self._world * part_blocks, BLOCK, device=device)
        self.flat = self._blocks.view(-1)[:floats]
        self._coding = coding

    def start(self) -> None:
        self._parts = _exchanged(self._coding.encode(self._blocks))

    def go_on(self) -> None:
        summed = self._coding.decode(self._parts.wait()).view(self._world, -1, BLOCK).sum(0)
        # As many bytes as in an all-gather, in one hop and not around a ring.
        self._sums = _exchanged(self._coding.encode(summed).repeat(self._world, 1))

    def finish(self) -> None:
        # The padding keeps its zeros. A skipped step's NaN would stay there, and spoil its block.
        self.flat.copy_(self._coding.decode(self._sums.wait()).view(-1)[: len(self.flat)])


def _exchanged(parts: Tensor) -> Arriving:
    """Sends each rank one of equally large parts."""
    received = torch.empty_like(parts)
    return Arriving(received, dist.all_to_all_single(received, parts, async_op=True))
