"""The positions of a batch's histories: which row each belongs to, and how old it is.

A history's embeddings are one [positions, width] tensor, row after row and oldest first. Layers
move between that and [batch, width] only through these methods, so they run on either layout.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad


class Jagged:
    """Only real ids have a position. Training and the predictor use this."""

    def __init__(self, lengths: Tensor, count: int) -> None:
        """`count` is the sum of the [batch] `lengths`. Giving it saves a wait for the GPU."""
        self.lengths = lengths.long()
        self._rows = torch.repeat_interleave(self.lengths, output_size=count)
        last = self.spread(self.lengths.cumsum(0) - 1)
        self.ages = last - torch.arange(count, device=lengths.device)
        """[positions]: 0 for a row's newest id."""

    def spread(self, x: Tensor) -> Tensor:
        """[batch, width] → [positions, width]: each position gets its row's value."""
        if x.requires_grad:  # the backward pass sums over a row, which CUDA would do in bf16
            return x.float().index_select(0, self._rows).to(x.dtype)
        return x.index_select(0, self._rows)

    def sum(self, x: Tensor) -> Tensor:
        """[positions, width] → [batch, width]"""
        return x.new_zeros(len(self.lengths), x.shape[1]).index_add(0, self._rows, x)

    def max(self, x: Tensor, least: Tensor) -> Tensor:
        """[positions, width] → [batch, width]: each row's maximum, and at least `least`."""
        return least.scatter_reduce(0, self._rows[:, None].expand_as(x), x, "amax")

    def padded(self, x: Tensor, length: int) -> Tensor:
        """[positions, width] → [batch, length, width], with zeros after each row's ids."""
        places = self._rows * length + self.spread(self.lengths) - 1 - self.ages
        flat = x.new_zeros(len(self.lengths) * length, x.shape[1]).index_copy(0, places, x)
        return flat.unflatten(0, (-1, length))


class Shared:
    """Rows of a group share one history, and only the first of them has its positions."""

    def __init__(self, stored: Jagged, holders: Tensor, count: int) -> None:
        """`holders` is [rows]: the row that has this row's positions. With its own, they would
        number `count`."""
        self.stored = stored
        self.holders = holders
        self._count = count

    def copied(self, stored: Sequence[Tensor]) -> tuple[list[Tensor], Jagged]:
        """Each [stored positions, width] with a copy for every row, and the copies' positions."""
        each = Jagged(self.stored.lengths[self.holders], self._count)
        newest = self.stored.lengths.cumsum(0)[self.holders] - 1
        sources = each.spread(newest) - each.ages
        return [x.index_select(0, sources) for x in stored], each


class Padded:
    """Every row has equally many positions, and a mask. ONNX uses this."""

    def __init__(self, mask: Tensor) -> None:
        """[batch, length]: true for real ids, which come before the padding."""
        self.lengths, self._mask = mask.sum(1), mask[:, :, None]
        self.ages = (self.lengths[:, None] - mask.long().cumsum(1)).flatten()

    def spread(self, x: Tensor) -> Tensor:
        return x[:, None].expand(-1, self._mask.shape[1], -1).flatten(0, 1)

    def sum(self, x: Tensor) -> Tensor:
        return self._masked(x, 0).sum(1)

    def max(self, x: Tensor, least: Tensor) -> Tensor:
        return self._masked(x, -torch.inf).amax(1).maximum(least)

    def padded(self, x: Tensor, length: int) -> Tensor:
        return pad(self._masked(x, 0), (0, 0, 0, length))[:, :length]

    def _masked(self, x: Tensor, filler: float) -> Tensor:
        return torch.where(self._mask, x.reshape(*self._mask.shape[:2], x.shape[1]), filler)


Positions = Jagged | Padded
