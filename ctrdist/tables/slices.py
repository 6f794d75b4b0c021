"""A worker's part of one tensor of the training state, and that tensor's name."""

import enum
from typing import NamedTuple

from torch import Tensor


class Part(enum.Enum):
    """The parts of a checkpoint."""

    NETWORK = "network"
    TABLES = "tables"
    OPTIMIZER = "optimizer"
    ENCODER = "encoder"
    TOTALS = "totals"

    def tensor(self, path: str = "") -> "TensorName":
        return TensorName(f"{self.value}/{path}" if path else self.value)


class TensorName(str):
    """A tensor's key in a checkpoint: its part, a slash, and its path within that part."""

    @property
    def part(self) -> Part:
        return Part(self.partition("/")[0])

    @property
    def path(self) -> str:
        return self.partition("/")[2]

    @property
    def owner(self) -> "TensorName":
        """For optimizer state, the tensor that it belongs to. Any other tensor is its own."""
        return TensorName(self.path.partition("/")[2]) if self.part is Part.OPTIMIZER else self

    def optimizer_state(self, optimizer: str, key: str) -> "TensorName":
        return Part.OPTIMIZER.tensor(f"{optimizer}.{key}/{self}")


class TensorSlice(NamedTuple):
    name: TensorName
    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    tensor: Tensor
    """[rows, columns], sharing its memory with the live state."""
    row: int = 0
    column: int = 0
    replicated: bool = False
    scale: float = 1
    """The true values are the tensor's times this (see `tables.decay`)."""


def replicated_slice(name: TensorName, tensor: Tensor) -> TensorSlice:
    """The whole of a tensor that is the same on every worker."""
    rows = len(tensor) if tensor.dim() else 1
    matrix = tensor.detach().view(rows, tensor.numel() // max(rows, 1))
    return TensorSlice(name, tuple(tensor.shape), matrix, replicated=True)
