"""A head that leaves in the tables a record of which rows it has trained on.

Each row has a *stamp*: a 1, and 30 bits of a hash of the row's number, as three small integers. The
head hands the stamp back as the gradient of spare columns of the row's embeddings. SGD adds
gradients up, and float32 adds small integers exactly. So each table ends with the sum of the stamps
of all trained rows, by the way that every gradient takes: readers, exchange, optimizer, checkpoint.
"""

from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ctrdist.config.model import DeepModel
from ctrdist.model.fields import Fields, Shape
from ctrdist.model.layers import MLP

STAMP_WIDTH = 4
_LOW_32_BITS = 2**32 - 1
_ROWS_AT_ONCE = 2**15
_Numbers = TypeVar("_Numbers", np.ndarray, Tensor)


def hash_parts(rows: _Numbers) -> list[_Numbers]:
    """Three integers for each int64 row number. They lie around 0, so their sums stay small."""
    bits = (rows ^ rows >> 32) & _LOW_32_BITS
    for _ in range(2):
        bits = (bits ^ bits >> 16) * 0x45D9F3B & _LOW_32_BITS
    bits = bits ^ bits >> 16
    return [(bits >> shift & 1023) - 512 for shift in (0, 10, 20)]


def sum_of_stamps(rows: int) -> list[int]:
    """Of the row numbers from 0 up to `rows`, each taken once."""
    sums = np.zeros(STAMP_WIDTH - 1, np.int64)
    for start in range(0, rows, _ROWS_AT_ONCE):
        numbers = np.arange(start, min(start + _ROWS_AT_ONCE, rows))
        sums += [part.sum() for part in hash_parts(numbers)]
    return [rows, *sums.tolist()]


def stamps_in(table: Tensor, lr: float) -> list[int]:
    """[table rows, dim] → the sum of its stamps. Rounding takes off the small initial values."""
    return (table[:, -STAMP_WIDTH:] / -lr).round().long().sum(0).tolist()


class _Stamp(torch.autograd.Function):
    """Passes the logits on, and gives the spare columns the stamps as their gradient."""

    @staticmethod
    def forward(context, logits: Tensor, spare: Tensor, stamps: Tensor) -> Tensor:
        context.save_for_backward(stamps.expand_as(spare))
        return logits.clone()

    @staticmethod
    def backward(context, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, context.saved_tensors[0], None


class StampingMLP(nn.Module):
    """An MLP over the ids' other columns. The job's two numbers are a row's file and line."""

    reads = ("vectors",)

    def __init__(self, model: DeepModel, shape: Shape) -> None:
        super().__init__()
        self.file_rows = model.options["file_rows"]
        self.learned_width = shape.dim - STAMP_WIDTH
        self.mlp = MLP((shape.fields - shape.numeric) * self.learned_width, model.mlp, 1)

    def forward(self, fields: Fields) -> Tensor:
        learned, spare = fields.looked_up.split([self.learned_width, STAMP_WIDTH], 2)
        file, line = fields.numbers.long().unbind(1)
        parts = hash_parts(file * self.file_rows + line)
        stamps = torch.stack([torch.ones_like(line), *parts], 1).float()
        return _Stamp.apply(self.mlp(learned.flatten(1)).squeeze(1), spare, stamps[:, None])
